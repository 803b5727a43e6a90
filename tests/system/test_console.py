"""The console in headless Chromium, against a real server."""

import os
import re
import shutil
import time
from contextlib import contextmanager

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from app.cli import dispatch
from tests.support.connectome_files import r_matrix, series_of, true_z, write_table, write_xcpd_run
from tests.support.decoders import day, tiny_checkpoint
from tests.support.service import calibration_body, served

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
MARKUP = "<img src=x onerror=alert(1)>"
KEY = "a-long-secret"
expect.set_options(timeout=30_000)

# uPlot's constructor is wrapped, so that a test can read the data of the plots that the page makes.
KEEP_PLOTS = """
window.plots = {};
window.uPlot = new Proxy(uPlot, {construct: (Plot, given) => (plots[given[2].id] = new Plot(...given))});
"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with served(tmp_path_factory.mktemp("console")) as server:
        yield server


@pytest.fixture
def api(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client:
        yield client
        for name in session_ids(client):
            client.delete(f"/sessions/{name}")


@contextmanager
def console(browser, url):
    """A page that must raise no error, break no policy and ask nothing of another host. `asked` lists
    its requests."""
    with browser.new_context(viewport={"width": 1360, "height": 900}) as context:
        page, faults = context.new_page(), []
        page.asked = []
        page.on("request", lambda request: page.asked.append(request))
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.route(
            "**/uPlot.iife.min.js",
            lambda route: route.fulfill(
                content_type="text/javascript", body=route.fetch().text() + KEEP_PLOTS
            ),
        )
        page.goto(url)
        yield page
        assert not faults
        assert all(request.url.removeprefix("blob:").startswith(url) for request in page.asked)


@pytest.fixture
def page(browser, server, api):
    with console(browser, server.url) as page:
        yield page


def session_ids(api):
    return [view["session_id"] for view in api.get("/sessions").json()["sessions"]]


def calibrate(api, name, **changes):
    return api.post(f"/calibrate?session_id={name}", json=calibration_body(day()) | changes).json()


def decode(api, name, spikes):
    return api.post(f"/decode?session_id={name}&uncalibrated=true", json={"spikes": spikes.tolist()}).json()[
        "emg"
    ]


def eventually(check):
    deadline = time.monotonic() + 30
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def shows_bins(page, bins):
    expect(page.locator("#session-layout")).to_contain_text(f" {bins} bins")


def plotted(page, plot):
    return np.array(page.evaluate(f"plots.{plot}.data"), float)


def is_no_wider_than_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    return page.evaluate("document.documentElement.scrollWidth") <= 360


def test_an_empty_service_shows_its_models(page):
    expect(page.locator("#empty")).to_contain_text("No sessions yet")
    expect(page.locator("#decoder")).to_contain_text("linear")
    expect(page.locator("#too-slow")).to_be_hidden()
    page.goto(page.url + "#decoding/absent")
    expect(page.locator("#empty")).to_contain_text("There is no such session")
    page.click("#to-connectomes")
    expect(page.locator("#connectome")).to_contain_text("networks")
    expect(page.locator("#connectomes")).to_contain_text("For research, not diagnosis")


def test_watching_shows_the_stream_and_leaves_it_alone(page, api):
    muscles = [MARKUP, "FCU", "EDC"]
    report = calibrate(api, "rig", muscles=muscles)
    spikes, emg = day().spikes[:400], []
    for end in (100, 200):
        emg += decode(api, "rig", spikes[end - 100 : end])
        shows_bins(page, end)
    expect(page.locator("#muscles th")).to_have_text(muscles)
    expect(page.locator("#muscles td:last-child")).to_have_text(
        [f"{r2:.2f}" for r2 in report["r2_per_muscle"]]
    )
    expect(page.locator("#r2")).to_have_text(f"R² {report['r2_after']:.2f}")
    expect(page.locator("#latency")).to_have_text(re.compile(r"[\d.]+ ms"))
    expect(page.locator("#simulated")).to_be_hidden()

    # Eight seconds are 160 bins, which is more than one look holds.
    times, *traces = plotted(page, "traces")
    np.testing.assert_allclose(times, np.arange(40, 200) * 0.05)
    for trace, muscle in zip(traces, np.array(emg)[40:].T, strict=True):
        assert np.corrcoef(trace, muscle)[0, 1] == pytest.approx(1)
    darkness = page.evaluate("""() => {
        const {ctx, bbox} = plots.raster, middle = (index, size, cells) => (index + 0.5) * size / cells;
        return Array.from({length: 160}, (_, bin) => Array.from({length: 24}, (_, unit) => ctx.getImageData(
            bbox.left + middle(bin, bbox.width, 160), bbox.top + middle(23 - unit, bbox.height, 24), 1, 1
        ).data[3]));
    }""")
    off_the_grid = np.arange(40, 200) % 10 % 9 > 0
    assert np.array_equal(
        np.round(np.array(darkness) / 85)[off_the_grid], spikes[40:200].clip(max=3)[off_the_grid]
    )

    emg += decode(api, "rig", spikes[200:])
    shows_bins(page, 400)
    assert np.isnan(plotted(page, "traces")[1]).tolist() == [True] * 32 + [False] * 128
    assert {request.method for request in page.asked} == {"GET"}
    calibrate(api, "unwatched")
    np.testing.assert_allclose(emg, decode(api, "unwatched", spikes), atol=1e-4)

    api.post("/sessions/rig/reset")
    decode(api, "rig", spikes[:10])
    shows_bins(page, 10)
    assert np.isfinite(plotted(page, "traces")[1]).sum() == 10
    eventually(lambda: is_no_wider_than_a_phone(page))
    api.delete("/sessions/rig")
    expect(page.locator("#session-state")).to_have_text("Ended")


def test_drift_gives_its_advice_and_a_new_calibration_clears_it(page, api):
    calibrate(api, "rig")
    decode(api, "rig", day().spikes[:1000, ::-1] * 2)
    drift = api.get("/sessions/rig").json()["drift"]
    expect(page.locator("#advice")).to_have_text(drift["reason"])
    expect(page.locator("#drift")).to_have_text(f"{drift['shift']:.0%}")
    expect(page.locator("#sessions")).to_contain_text("Recalibrate")
    calibrate(api, "rig", muscles=["a", "b", "c"])
    expect(page.locator("#muscles th")).to_have_text(["a", "b", "c"])
    expect(page.locator("#advice")).to_be_hidden()


def test_a_long_list_is_filtered_and_a_hidden_page_asks_nothing(page, api):
    for number in range(11):
        calibrate(api, f"rig-{number}")
    page.fill("#filter", "RIG-1")
    expect(page.locator("#sessions a > :first-child")).to_have_text(["rig-1", "rig-10"])
    page.click("#sessions a[title=rig-10]")
    expect(page.locator("#session-id")).to_have_text("rig-10")

    page.evaluate("Object.defineProperty(document, 'hidden', {value: true, configurable: true})")
    page.wait_for_timeout(300)
    page.asked.clear()
    decode(api, "rig-10", day().spikes[:7])
    page.wait_for_timeout(2500)
    assert not page.asked
    page.evaluate("delete document.hidden; document.dispatchEvent(new Event('visibilitychange'))")
    shows_bins(page, 7)


def try_it(page):
    """Start a simulation, and return its session's id once bins flow."""
    page.click("#try")
    expect(page.locator("#simulated")).to_contain_text("Simulated data", use_inner_text=True)
    expect(page.locator("#session-id")).to_contain_text("simulated-")
    expect(page.locator("#session-state")).to_have_text("Live")
    return page.inner_text("#session-id")


def test_try_it_runs_at_real_speed_beside_a_rig_and_leaves_nothing(page, api):
    calibrate(api, "rig")
    stored = api.get("/sessions/rig/calibration").content
    expect(page.locator("#session-id")).to_have_text("rig")
    began = time.monotonic()
    name = try_it(page)
    page.check("#unplug")
    expect(page.locator("#advice")).to_contain_text("check the connection")
    view = api.get(f"/sessions/{name}").json()
    assert 100 <= view["next"] <= (time.monotonic() - began) / 0.02
    assert view["calibration"]["r2_after"] > 0.7

    page.click("#try")
    expect(page.locator("#try")).to_have_text("Try it")
    assert api.get(f"/sessions/{name}").status_code == 404
    assert all(name in request.url for request in page.asked if request.method != "GET")
    assert api.get("/sessions/rig/calibration").content == stored


@pytest.mark.parametrize("leave", ["close", "reload"])
def test_leaving_the_page_deletes_the_simulation(page, api, leave):
    name = try_it(page)
    getattr(page, leave)()
    eventually(lambda: api.get(f"/sessions/{name}").status_code == 404)


def test_stopping_during_the_calibration_leaves_nothing(page, api):
    held = []
    page.route("**/calibrate?*", lambda route: held.append(route))
    page.click("#try")
    eventually(lambda: page.wait_for_timeout(20) or held)
    page.click("#try")
    held[0].continue_()
    expect(page.locator("#try")).to_have_text("Try it")
    assert [request.method for request in page.asked if request.method != "GET"] == ["POST", "DELETE"]
    assert session_ids(api) == []


def test_a_decoder_that_cannot_keep_up_is_announced(page, api):
    models = api.get("/models").json()
    models["decoder"]["warning"] = "It cannot keep up."
    page.route("**/models", lambda route: route.fulfill(json=models))
    expect(page.locator("#too-slow")).to_have_text("It cannot keep up.")


def test_a_checkpoint_behind_a_key_and_then_no_service(browser, tmp_path):
    flags = ("--decoder", tiny_checkpoint(tmp_path / "model", "stream"))
    with (
        served(tmp_path, *flags, env={"CORTEXSERVE_API_KEY": KEY}) as server,
        console(browser, server.url) as page,
        httpx.Client(base_url=server.url, headers={"authorization": f"Bearer {KEY}"}, trust_env=False) as api,
    ):
        page.fill("#key", "wrong ключ")
        page.press("#key", "Enter")
        expect(page.locator("#key-error")).to_be_visible()
        page.press("#key", "Escape")
        page.fill("#key", KEY)
        page.press("#key", "Enter")
        expect(page.locator("#connection")).to_have_text("Connected")

        decode(api, "uncalibrated", day().spikes[:5])
        expect(page.locator("#r2")).to_have_text("None")
        api.post("/calibrate?session_id=uncalibrated", json=calibration_body(day(), emg=False))
        expect(page.locator("#r2")).to_have_text("Spikes only")
        name = try_it(page)
        expect(page.locator("#session-layout")).to_have_text(re.compile("24 units · 3 muscles .* of 50 ms"))
        page.reload()
        expect(page.locator("#connection")).to_have_text("Connected")
        eventually(lambda: api.get(f"/sessions/{name}").status_code == 404)
        assert page.evaluate("localStorage.length + document.cookie.length") == 0
        assert not any(KEY in request.url for request in page.asked)

        name = try_it(page)
        server.process.kill()
        expect(page.locator("#service-error")).to_contain_text("does not answer")
        expect(page.locator("#session-state")).to_have_text("Out of date")
        expect(page.locator("#try-error")).to_contain_text(f"DELETE /sessions/{name}")


def test_the_page_recovers_when_the_service_is_back(page):
    page.context.set_offline(True)
    expect(page.locator("#empty")).to_contain_text("Waiting for the service")
    expect(page.locator("#connection")).to_have_text("Not connected")
    page.context.set_offline(False)
    expect(page.locator("#empty")).to_contain_text("No sessions yet")
    expect(page.locator("#service-error")).to_be_hidden()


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
    expect(page.locator("#report")).to_be_visible()
    return page.frame_locator("iframe").locator("body")


def downloaded(page):
    with page.expect_download() as download:
        page.click("#download")
    return download.value.path().read_text("utf-8")


def test_files_give_a_report_that_can_be_downloaded(page, api, tmp_path):
    names = [MARKUP, *(f"sub-{number}" for number in range(1, 6))]
    files = [write_table(tmp_path / f"{name}.csv", r_matrix(number)) for number, name in enumerate(names)]
    table = tmp_path / "people.csv"
    table.write_text("id,site\n" + "".join(f"{name},Utrecht\n" for name in names))
    page.click("#to-connectomes")
    page.set_input_files("#files", [*files, table])
    page.set_input_files("#phenotype", table)
    expect(page.locator("#chosen-names")).to_contain_text(MARKUP)
    report = report_of(page)
    for text in (*names, "Utrecht"):
        expect(report).to_contain_text(text)
    expect(report).not_to_contain_text("people.csv")
    assert page.get_attribute("iframe", "sandbox") == "allow-same-origin"
    report.get_by_role("link", name="All scans").click()
    expect(report.locator("#scans")).to_be_in_viewport()
    assert "sub-5" in downloaded(page)
    assert is_no_wider_than_a_phone(page)
    page.click("#clear")
    expect(page.locator("#report")).to_be_hidden()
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
    page.click("#to-connectomes")
    if how == "drop":
        drop(page, folder)
    else:
        page.set_input_files("#folder", folder)
    expect(page.locator("#chosen-count")).to_contain_text("33 files")
    expect(page.locator("#passed-over")).to_contain_text("126 files")
    expect(report_of(page)).to_contain_text("sub-2")
    dispatch(["cohort", str(folder), "--out", str(tmp_path / "out"), "--device", "cpu"])
    assert downloaded(page) == (tmp_path / "out" / "report.html").read_text("utf-8")


def test_a_refusal_is_shown_and_an_option_mends_it(page, tmp_path):
    file = write_table(tmp_path / "hollow.csv", r_matrix() - np.eye(100))
    page.click("#to-connectomes")
    drop(page, file)
    with page.expect_response("**/abide/report") as refusal:
        page.click("#make-report")
    expect(page.locator("#report-error")).to_contain_text(
        refusal.value.json()["detail"].removeprefix("File 1")
    )
    page.select_option("[name=values]", "r")
    expect(report_of(page)).to_contain_text("hollow")
    expect(page.locator("#report-error")).to_be_hidden()


def test_an_upload_past_the_limit_is_never_sent(page, tmp_path):
    file = write_table(tmp_path / "huge.csv", true_z())
    os.truncate(file, 257 * 2**20)
    page.click("#to-connectomes")
    drop(page, file)
    page.click("#make-report")
    expect(page.locator("#report-error")).to_contain_text("256 MiB")
    assert {request.method for request in page.asked} == {"GET"}
