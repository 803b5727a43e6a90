"""The console's connectomes tab, against a real server."""

import json
import os
import re
import zipfile

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from scipy.io import savemat

from app.cli import dispatch
from cortexserve.atlas import to_matrices
from cortexserve.simulate.cohorts import simulate_cohort
from tests.support.browser import MARKUP, console, eventually, is_no_wider_than_a_phone
from tests.support.connectome_files import (
    r_matrix,
    series_of,
    true_z,
    write_atlas_image,
    write_bold,
    write_table,
    write_xcpd_run,
)
from tests.support.processes import forked


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with forked(tmp_path_factory.mktemp("console")) as server:
        yield server


@pytest.fixture
def page(browser, server):
    with console(browser, server.url, "/#connectomes") as page:
        yield page


def drop(page, *paths):
    """Drop files or folders as a file manager does."""
    tools, box = page.context.new_cdp_session(page), page.locator("#drop").bounding_box()
    data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        tools.send(
            "Input.dispatchDragEvent", {"type": kind, "x": box["x"] + 9, "y": box["y"] + 9, "data": data}
        )


def report_of(page):
    page.click("#make-report")
    expect(page.locator("#report")).to_be_visible(timeout=120_000)
    return page.frame_locator("iframe").locator("body")


def downloaded(page, link):
    with page.expect_download() as download:
        page.get_by_role("link", name=link, exact=True).click()
    return download.value.path()


def test_files_give_a_report_that_can_be_downloaded(page, tmp_path):
    names = [MARKUP, *(f"sub-{number}" for number in range(1, 6))]
    files = [write_table(tmp_path / f"{name}.csv", r_matrix(number)) for number, name in enumerate(names)]
    table = tmp_path / "people.csv"
    table.write_text("id,site\n" + "".join(f"{name},Utrecht\n" for name in names))
    page.set_input_files("#files", [*files, table])
    page.set_input_files("#phenotype", table)
    expect(page.locator("#chosen-names")).to_contain_text(MARKUP)
    report = report_of(page)
    for text in (*names, "Utrecht"):
        expect(report).to_contain_text(text)
    assert page.get_attribute("iframe", "sandbox") == "allow-same-origin"
    report.get_by_role("link", name="All scans").click()
    expect(report.locator("#scans")).to_be_in_viewport()
    assert "sub-5" in downloaded(page, "report.html").read_text("utf-8")
    assert is_no_wider_than_a_phone(page)
    page.click("#clear")
    expect(page.locator("#outdated")).to_be_visible()
    expect(page.locator("#make-report")).to_be_disabled()


@pytest.mark.parametrize("how", ["drop", "pick"])
def test_a_pipeline_folder_gives_the_commands_report(page, tmp_path, how):
    folder = tmp_path / "xcp_d"
    for number in range(3):
        write_xcpd_run(folder / f"sub-{number}" / "func", f"sub-{number}_task-rest", series_of(number))
    for name in ("sub-0/anat/volumes.csv", "sub-0.html", ".hidden.csv"):
        write_table(folder / name, np.ones(3))
    for number in range(120):  # A browser lists a folder a hundred entries at a time.
        (folder / f"note{number}.md").touch()
    if how == "drop":
        drop(page, folder)
    else:
        page.set_input_files("#folder", folder)
    expect(page.locator("#chosen-count")).to_contain_text("33 files")
    expect(page.locator("#files-note")).to_contain_text("126 files")
    expect(report_of(page)).to_contain_text("sub-2")
    dispatch(["cohort", str(folder), "--out", str(tmp_path / "out"), "--device", "cpu"])
    assert downloaded(page, "subjects.tsv").read_bytes().count(b"\n") == 4
    for name in ("embeddings.tsv", "exclude.tsv"):
        assert downloaded(page, name).read_bytes() == (tmp_path / "out" / name).read_bytes()


def test_a_refusal_is_shown_and_an_option_mends_it(page, tmp_path):
    file = write_table(tmp_path / "hollow.csv", r_matrix() - np.eye(100))
    drop(page, file)
    with page.expect_response("**/abide/report") as refusal:
        page.click("#make-report")
    expect(page.locator("#report-error")).to_contain_text(refusal.value.json()["text"].removeprefix("File 1"))
    page.select_option("[name=values]", "r")
    expect(report_of(page)).to_contain_text("hollow")
    expect(page.locator("#report-error")).to_be_hidden()


def test_an_upload_past_the_limit_is_never_sent(page, tmp_path):
    file = write_table(tmp_path / "huge.csv", true_z())
    os.truncate(file, 257 * 2**20)
    drop(page, file)
    page.click("#make-report")
    expect(page.locator("#report-error")).to_contain_text("256 MiB")
    assert {request.method for request in page.asked} == {"GET"}


def write_study(folder, subjects, **columns):
    cohort = simulate_cohort(subjects, sites=1)
    folder.mkdir()
    for name, vector in zip(cohort.ids, cohort.vectors, strict=True):
        np.save(folder / f"{name}.npy", to_matrices(np.tanh(vector), 1))
    table = pd.DataFrame({"participant_id": cohort.ids, "age": cohort.phenotype["age"], **columns})
    table.to_csv(folder / "participants.tsv", sep="\t", index=False)
    return sorted(folder.iterdir())


def test_the_simulated_study_gives_every_table_and_a_report_that_opens_from_disk(page, browser, tmp_path):
    expect(page.locator("#no-report")).to_contain_text("A connectome says")
    page.click("#try-study")
    expect(page.locator("#report")).to_be_visible(timeout=120_000)
    assert [page.input_value(part) for part in ("[name=target]", "#case", "#control")] == [
        "group",
        "patient",
        "control",
    ]
    with zipfile.ZipFile(downloaded(page, "Download all")) as archive:
        archive.extractall(tmp_path)
    for name in ("subjects.tsv", "embeddings.tsv", "exclude.tsv"):
        assert downloaded(page, name).read_bytes() == (tmp_path / name).read_bytes()
    assert json.loads((tmp_path / "summary.json").read_bytes())["result"]["p"] < 0.05

    assert is_no_wider_than_a_phone(page)
    frame = page.frame_locator("iframe").locator("html")
    assert frame.evaluate("page => page.scrollWidth <= page.clientWidth")
    with console(browser, (tmp_path / "report.html").as_uri()) as saved:
        expect(saved.locator("body")).to_contain_text("patient")
        assert saved.evaluate(
            "document.images.length > 3 && [...document.images].every(one => one.naturalWidth)"
        )


def test_a_confounded_cohort_is_no_dead_end_even_on_a_phone(page, tmp_path):
    groups, sites = np.repeat(["PD", "control"], 12), np.repeat(["clinic", "campus"], 12)
    page.set_input_files("#files", write_study(tmp_path / "study", 24, group=groups, site=sites))
    assert is_no_wider_than_a_phone(page)
    page.click("#make-report")
    expect(page.locator("#report-error")).to_contain_text("“Site offsets” as “From the controls” or “None”")
    expect(page.locator("#report-error")).to_be_in_viewport()
    page.select_option(".asked select", "none")
    expect(report_of(page)).to_contain_text("PD")

    page.select_option("[name=target]", "age")
    page.get_by_label("group", exact=True).check()
    expect(page.locator("#outdated")).to_be_visible()
    page.click("#make-report")
    expect(page.locator("#outdated")).to_be_hidden(timeout=120_000)
    summary = json.loads(downloaded(page, "summary.json").read_bytes())
    assert (summary["target"]["name"], summary["result"]["measure"]) == ("age", "r")


def test_files_can_be_removed_repaired_and_left_out(page, tmp_path):
    files = [write_table(tmp_path / f"sub-{number}.csv", r_matrix(number)) for number in range(4)]
    page.set_input_files("#files", files)
    page.get_by_label("Remove sub-3.csv").click()
    expect(page.locator("#chosen-names span")).to_have_text([file.name for file in files[:3]])
    write_table(files[2], r_matrix(0))
    os.utime(files[2], (2e9, 2e9))
    page.click("#make-report")
    expect(page.locator("#report-error")).to_contain_text("sub-2.csv has changed")
    page.set_input_files("#files", files[2])
    expect(page.locator("#chosen-names li")).to_have_count(3)
    report_of(page)
    page.click("#leave-out")
    expect(page.locator("#leave-out")).to_be_hidden(timeout=120_000)
    page.reload()
    assert page.questions == ["beforeunload"]


def test_cancel_stops_the_run_and_keeps_the_files(page, tmp_path):
    held = []
    page.route("**/abide/report", lambda route: held.append(route))
    page.set_input_files("#files", write_table(tmp_path / "one.csv", r_matrix()))
    page.click("#make-report")
    expect(page.locator("#progress-text")).to_have_text(re.compile("Uploading|Analysing"))
    eventually(lambda: page.wait_for_timeout(20) or held)
    with page.expect_event("requestfailed"):
        page.click("#cancel")
    expect(page.locator("#make-report")).to_be_enabled()
    expect(page.locator("#chosen-names span")).to_have_text(["one.csv"])
    expect(page.locator("#report-error")).to_be_hidden()


def test_time_series_matlab_excel_and_an_image_with_its_atlas(page, tmp_path):
    atlas = write_atlas_image(tmp_path / "atlas.nii.gz")
    files = [tmp_path / name for name in ("series.1D", "matlab.mat", "excel.xlsx", "image.nii.gz")]
    write_table(files[0], series_of(0), separator="\t")
    savemat(files[1], {"fc": r_matrix(1)})
    pd.DataFrame(r_matrix(2)).to_excel(files[2], header=False, index=False)
    write_bold(files[3], atlas, series_of(3))
    page.set_input_files("#atlas_image", atlas)
    page.set_input_files("#files", files)
    report_of(page)
    account = pd.read_csv(downloaded(page, "files.tsv"), sep="\t").set_index("file")
    assert [account.status[file.name] for file in files] == ["used"] * 4
    scans = pd.read_csv(downloaded(page, "subjects.tsv"), sep="\t").set_index("id")
    assert scans.n_timepoints.dropna().to_dict() == {"series": 150, "image": 150}
