import base64
import csv
import io
import json
import zipfile
from contextlib import redirect_stdout
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread
from sklearn.metrics import roc_auc_score

from app.cli import dispatch
from app.report import outputs
from cortexserve import commandline
from cortexserve.atlas import schaefer100
from cortexserve.cohort import read_files, write_cohort
from cortexserve.errors import InputError, as_flag
from cortexserve.simulate.cohorts import planted_edges, simulate_cohort
from cortexserve.wire import limits
from cortexserve.wire.frames import pack_npy
from models.connectome import analyse
from models.connectome.analysis.tables import TABLES
from models.connectome.out_of_fold import out_of_fold
from models.connectome.qc import assess
from tests.support.abide import answer, as_csv, as_npz, post, r_matrix, refusal, upload

FORMULA, MARKUP = "=1+1", "<b onclick=x>$\\bad{&"


def run(*arguments):
    with redirect_stdout(io.StringIO()) as printed:
        dispatch(["cohort", *map(str, arguments)])
    return printed.getvalue()


def run_on(cohort, folder, *flags):
    write_cohort(folder / "cohort.npz", cohort)
    return json.loads(run(folder / "cohort.npz", "--out", folder / "out", "--json", *flags))


def table(folder, name):
    return pd.read_csv(folder / "out" / f"{name}.tsv", sep="\t")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.text, self.tags = "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def picture(self, description):
        source = next(tag["src"] for _, tag in self.tags if tag.get("alt") == description)
        return imread(io.BytesIO(base64.b64decode(source.partition(",")[2])))


@pytest.fixture(scope="module")
def study(tmp_path_factory, everyone):
    """The command on a folder of 24 matrices, one with a flat parcel, beside a damaged file and the table."""
    folder, people = tmp_path_factory.mktemp("study"), everyone.take([r for r in range(48) if r % 4 < 2])
    people.ids[:2] = FORMULA, "a&<i>b"
    people.sites = [{"site-1": MARKUP, "site-2": "@home"}[site] for site in people.sites]
    for name, vector in zip(people.ids, people.vectors, strict=True):
        matrix = r_matrix(vector)
        if name == "a&<i>b":
            matrix[30] = matrix[:, 30] = 0
        np.save(folder / f"{name}.npy", matrix)
    (folder / "damaged.npy").write_bytes(b"junk")
    rows = {"id": people.ids, "site": people.sites, "asd": people.labels, "mean_fd": people.mean_fd}
    frame = pd.DataFrame(rows)
    frame.loc[len(frame)] = "sub-9999", "@home", 1, 0.1
    frame.to_csv(folder / "people.csv", index=False)
    printed = run(folder, "--phenotype", folder / "people.csv", "--out", folder / "out")
    return folder, people, printed


def test_the_tables_agree_with_the_truth_and_with_each_other(study):
    folder, people, _ = study
    subjects, edges = table(folder, "subjects").set_index("id"), table(folder, "edges")
    assert subjects.loc[people.ids[2:], "mean_fd"].tolist() == pytest.approx(people.mean_fd[2:], rel=1e-5)
    assert subjects.loc["a&<i>b", "faulty_parcels"] == schaefer100().parcels[30]
    assert subjects["flags"].dropna().to_dict() == {"a&<i>b": "flat_parcel"}
    auc = roc_auc_score(subjects.diagnosis == "ASD", subjects.asd_score)
    assert table(folder, "accuracy").auc[0] == pytest.approx(auc, abs=1e-5)
    assert len(set(edges.edge[:20]) & set(planted_edges())) >= 10 and edges.motion_r.notna().all()
    assert table(folder, "sites")[["scans", "asd", "controls"]].to_numpy().tolist() == [[12, 6, 6]] * 2
    assert table(folder, "embeddings").shape == (24, 258)


def test_what_was_left_out_is_listed_everywhere(study):
    folder, _, printed = study
    problems = table(folder, "problems")
    assert problems.name.tolist() == [str(folder / "damaged.npy"), "sub-9999"]
    for text in (printed, *((folder / "out" / name).read_text() for name in ("report.html", "summary.json"))):
        assert "damaged.npy" in text and "sub-9999" in text and "not a diagnosis" in text
    assert all(set(table(folder, name).notice) <= {outputs.SHORT_NOTICE} for name in TABLES)


def test_the_report_is_self_contained_and_keeps_names_as_text(study):
    folder, _, _ = study
    page = Page((folder / "out" / "report.html").read_text())
    assert MARKUP in page.text and "a&<i>b" in page.text
    for tag, attributes in page.tags:
        assert tag not in ("script", "link") and "onclick" not in attributes
        assert attributes.get("src", "data:").startswith("data:") and attributes.get("href", "#")[0] == "#"
    dark = page.picture("The matrix of a&<i>b")[..., :3].max(axis=2) < 0.2
    assert np.flatnonzero(dark.sum(axis=1) == 99).tolist() == [58]  # Its place, by network.
    for description in (
        "The top edges on a glass brain",
        "The embedding by site",
        "The embedding by group",
        "The ROC curve",
        "The permutation distribution",
        "The t of each edge",
    ):
        assert np.ptp(page.picture(description)[..., :3], axis=2).max() > 0.3  # Something is drawn in colour.
    subjects = table(folder, "subjects")
    assert f"'{FORMULA}" in set(subjects.id) and "'@home" in set(subjects.site)


@given(st.text('=+-@ \t\r\n"a', max_size=6))
def test_any_name_stays_one_cell_of_text(name):
    file = io.StringIO()
    outputs.write_tsv(file, pd.DataFrame([{"id": name, "z": -1.5}]))
    _, (cell, number, _) = csv.reader(file.getvalue().splitlines(), "excel-tab")
    assert not cell.lstrip().startswith(("=", "+", "-", "@")) and number == "-1.5"
    assert cell.removeprefix("'").split() == name.split()


def test_scores_are_out_of_fold(tmp_path):
    people = simulate_cohort(24, sites=2, parcels=12, effect=0)
    found = run_on(people, tmp_path, "--covariates", "none")
    assessments, folds, everyones = out_of_fold(people)
    scores = table(tmp_path, "subjects").asd_score
    np.testing.assert_allclose(scores, [one.asd_score for one in assessments], atol=1e-4)
    assert not np.allclose(scores, [one.asd_score for one in assess(everyones, people)], atol=1e-3)
    assert table(tmp_path, "subjects").fold.tolist() == (folds + 1).tolist()
    assert "no clear sign that the connectomes tell ASD from control" in found["findings"][0]


def test_the_library_gives_the_commands_tables(tmp_path, checkpoint, unseen):
    found = run_on(unseen, tmp_path, "--checkpoint", checkpoint)
    results = analyse(read_files(tmp_path / "cohort.npz"), checkpoint, device="cpu")
    assert results.summary["accuracy"] == found["accuracy"] and found["accuracy"]["pooled"]["scans"] == 30
    for name, frame in results.tables.items():
        written = table(tmp_path, name)
        assert list(written) == [*frame, "notice"] and len(written) == len(frame)
        for column in frame.select_dtypes("number"):
            np.testing.assert_allclose(written[column].astype(float), frame[column], rtol=1e-5)


def test_without_labels_there_are_subtypes_but_no_scores(tmp_path):
    people = simulate_cohort(60, sites=1, parcels=12, subtypes=2, subtype_effect=1.5)
    found = run_on(replace(people, labels=np.empty(0), sites=[]), tmp_path)
    assert (found["accuracy"], found["explanation"], found["clusters"]["sizes"]) == (None, None, [30, 30])
    assert table(tmp_path, "cluster_associations").variable[0] == "subtype"
    assert table(tmp_path, "subjects").asd_score.isna().all() and table(tmp_path, "accuracy").empty


def test_sites_confounded_with_diagnosis_refuse_the_default_offset(tmp_path):
    people = simulate_cohort(30, sites=2, parcels=12)
    people.labels = np.array([site == "site-1" for site in people.sites], float)
    with pytest.raises(InputError, match=r"confounded with diagnosis.*site-1 has 15 of 15") as refused:
        run_on(people, tmp_path)
    assert refused.value.worded(as_flag).endswith("Use --offsets controls or --offsets none.")
    assert not (tmp_path / "out").exists()
    assert "tell the scanners apart" in run_on(people, tmp_path, "--offsets", "none")["findings"][0]


def test_a_checkpoint_flags_a_new_site_once_or_estimates_it(tmp_path, checkpoint, model, new_site):
    people = new_site.take(slice(12))
    found = run_on(people, tmp_path, "--checkpoint", checkpoint)
    assert "unknown_site" in [one["flag"] for one in found["site_findings"]]
    assert "unknown_site" not in found["flags"]
    errors = [one.reconstruction_mse for one in assess(model, people)]
    np.testing.assert_allclose(table(tmp_path, "subjects").reconstruction_mse, errors, rtol=1e-4)
    found = run_on(people, tmp_path, "--checkpoint", checkpoint, "--offsets", "all", "--overwrite")
    assert not found["site_findings"] and table(tmp_path, "subjects").reconstruction_mse.mean() < np.mean(
        errors
    )
    with pytest.raises(InputError, match="one diagnosis"):
        run_on(
            new_site.take(new_site.labels == 1),
            tmp_path,
            "--checkpoint",
            checkpoint,
            "--offsets",
            "all",
            "--overwrite",
        )


def test_one_subject_and_earlier_results(tmp_path, unseen, monkeypatch):
    (tmp_path / "a.csv").write_bytes(as_csv(r_matrix(unseen.vectors[0]) - np.eye(100)))
    out = tmp_path / "out"
    with pytest.raises(InputError, match="csv: The diagonal") as refused:
        run(tmp_path, "--out", out)
    assert refused.value.worded(as_flag).endswith("--values r or --values z.")
    assert json.loads(run(tmp_path, "--out", out, "--values", "r", "--json"))["model"] == "networks"
    before = {path: path.read_bytes() for path in out.iterdir()}
    for arguments, cause in {
        ("--out", out): "--overwrite",
        ("--out", out, "--overwrite", "--phenotype", out / "subjects.tsv"): "name of an output",
        ("--out", tmp_path / "a.csv" / "out"): "must be a folder",
    }.items():
        with pytest.raises(InputError, match=cause):
            run(tmp_path, *arguments)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(outputs, "write_tsv", lambda file, table: 1 / 0)
        run(tmp_path, "--out", out, "--values", "z", "--overwrite")
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    found = json.loads(run(tmp_path, "--out", out, "--values", "z", "--overwrite", "--json"))
    assert (found["scans"], found["unreadable"]) == (1, [])  # Its own tables are not taken for data.


def test_the_route_gives_the_commands_report(built_in, tmp_path, unseen):
    (tmp_path / "few.npy").write_bytes(pack_npy(unseen.vectors[:4]))
    run(tmp_path / "few.npy", "--out", tmp_path / "out")
    response = upload(built_in, "report", {"few.npy": pack_npy(unseen.vectors[:4])})
    assert response.headers["content-type"] == "text/html; charset=utf-8"
    assert "few#4" in response.text
    assert Page(response.text).text == Page((tmp_path / "out" / "report.html").read_text()).text


def test_the_route_fits_unless_a_checkpoint_is_served(built_in, client, unseen):
    people = as_npz(X=unseen.vectors, y=np.arange(30) % 2, site=["a", "b"] * 15)
    for service, fields in ((built_in, {}), (client, {"fit": "true"})):
        response = upload(service, "report", {"people.npz": people}, **fields)
        assert refusal(response) == (422, "sites_confounded") and "offsets=none" in response.text


def test_the_route_uses_a_served_checkpoint_and_its_sites(client, model, new_site, monkeypatch):
    answer(post(client, "sites", vectors=new_site.vectors[5:], site="lab"))
    files = {f"s{row}.npy": pack_npy(new_site.vectors[row]) for row in range(5)} | {"bad.csv": b"?"}
    people = b"id\tsite\n" + b"".join(b"s%d\tlab\n" % row for row in range(5))
    text = Page(upload(client, "report", files, people).text).text
    assert model.fingerprint[:12] in text and "bad.csv" in text
    assert "unknown_site" not in text and "cortexserve-" not in text
    assert "offsets=all" in upload(client, "report", files, people, offsets="controls").json()["detail"]
    monkeypatch.setattr(limits, "REPORT_SUBJECTS", 4)
    assert refusal(upload(client, "report", files)) == (413, "too_large")
    monkeypatch.setattr(limits, "REPORTS_AT_ONCE", 0)
    assert refusal(upload(client, "report", files)) == (429, "overloaded")


def test_names_that_a_terminal_cannot_show_are_printed_safely(tmp_path, unseen):
    np.save(tmp_path / "a.npy", unseen.vectors[0])
    np.save(tmp_path / "b.npy", unseen.vectors[1])
    (tmp_path / "people.csv").write_text("id,dx\na,ASD\nb,ADHD\n赶沟痹璃\x1b[2J,ASD\n", "utf-8")
    arguments = [str(tmp_path), "--phenotype", str(tmp_path / "people.csv"), "--out", str(tmp_path / "out")]
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)) as pipe:
        commandline.run(lambda: dispatch(["cohort", *arguments]))
    printed = pipe.buffer.getvalue().decode("cp1252")
    assert "?????[2J" in printed and "Neither ASD nor control: 1 of 2" in printed


def test_real_files_of_other_tools(real_data, tmp_path):
    found = json.loads(run(real_data / "connectomes", "--out", tmp_path / "out", "--json"))
    assert found["scans"] == 5 and "Labels" in found["unreadable"][0]["file"]
    assert all("7-network order" in text for text in table(tmp_path, "subjects").read_as)


def test_the_route_takes_a_target_and_gives_all_outputs_as_a_zip(client):
    people = simulate_cohort(24, sites=2, effect=0.3)
    files = {"study.npz": as_npz(X=people.vectors, subject=people.ids, site=people.sites)}
    rows = {
        "id": people.ids,
        "arm": np.where(people.labels, MARKUP, "control"),
        "age": people.phenotype["age"],
    }
    phenotype = pd.DataFrame(rows).to_csv(sep="\t", index=False).encode()
    offered = answer(upload(client, "read", files, phenotype))
    assert offered["targets"] == [{"name": "arm", "kind": "groups", "groups": [MARKUP, "control"]}]
    assert {"name": "arm", "kind": "text", "values": {MARKUP: 12, "control": 12}} in offered["variables"]
    parts = [
        ("files", *files.items()),
        ("phenotype", ("p.tsv", phenotype)),
        ("exclude", ("x.txt", b"sub-0001")),
    ]
    fields = {"target": "arm", "groups": [MARKUP, "control"], "covariates": ["age"], "format": "zip"}
    archive = zipfile.ZipFile(io.BytesIO(client.post("/abide/report", files=parts, data=fields).content))
    summary = json.loads(archive.read("summary.json"))
    assert archive.namelist() == outputs.NAMES and b"<b onclick" not in archive.read("report.html")
    assert (summary["result"]["people"], summary["options"]["covariates"]) == (23, ["age"])
