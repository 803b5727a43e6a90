"""The console's decoding tab, against a real server."""

import re
import time

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

from models.emg import load_decoder
from models.emg.calibration.files import dump_calibration, load_calibration
from tests.support.browser import KEY, MARKUP, console, eventually, is_no_wider_than_a_phone
from tests.support.decoders import day, tiny_checkpoint
from tests.support.processes import forked
from tests.support.service import calibration_body


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with forked(tmp_path_factory.mktemp("console")) as server:
        yield server


@pytest.fixture
def api(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client:
        # An earlier page's last bin may have come after its DELETE, and the console lists that refusal.
        for view in client.get("/sessions?refused=true").json()["sessions"]:
            client.delete(f"/sessions/{view['session_id']}")
        yield client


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


def shows_bins(page, bins):
    expect(page.locator("#session-layout")).to_contain_text(f" {bins} bins")


def plotted(page, plot):
    return np.array(page.evaluate(f"plots.{plot}.data"), float)


def test_an_empty_service_shows_its_models(page):
    expect(page.locator("#empty")).to_contain_text("No sessions yet")
    expect(page.locator("#empty")).to_contain_text("Muscle activity from spikes")
    expect(page.locator("#empty").get_by_role("link", name="API")).to_have_attribute("href", "docs")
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
    times, _, _, _, *traces = plotted(page, "traces")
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
    assert np.isnan(plotted(page, "traces")[-1]).tolist() == [True] * 32 + [False] * 128
    assert {request.method for request in page.asked} == {"GET"}
    calibrate(api, "unwatched")
    np.testing.assert_allclose(emg, decode(api, "unwatched", spikes), atol=1e-4)

    api.post("/sessions/rig/reset")
    decode(api, "rig", spikes[:10])
    shows_bins(page, 10)
    assert np.isfinite(plotted(page, "traces")[-1]).sum() == 10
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
    page.dblclick("#try")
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
    expect(page.locator("#r2-live-note")).to_contain_text("It has learned from")
    assert float(page.inner_text("#r2-live").removeprefix("R² ")) > 0.5
    page.check("#unplug")
    expect(page.locator("#advice")).to_contain_text("check the connection")
    view = api.get(f"/sessions/{name}").json()
    assert 100 <= view["next"] <= (time.monotonic() - began) / 0.02

    page.click("#stop")
    expect(page.locator("#try")).to_be_enabled()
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
    page.click("#stop")
    held[0].continue_()
    expect(page.locator("#try")).to_be_enabled()
    assert [request.method for request in page.asked if request.method != "GET"] == ["POST", "DELETE"]
    assert session_ids(api) == []


def test_a_decoder_that_cannot_keep_up_is_announced(page, api):
    models = api.get("/models").json()
    models["decoders"]["linear"]["warning"] = "It cannot keep up."
    page.route("**/models", lambda route: route.fulfill(json=models))
    expect(page.locator("#too-slow")).to_have_text("It cannot keep up.")


def test_two_decoders_behind_a_key_and_through_a_restart(browser, tmp_path):
    flags = ("--decoder", "linear", "--decoder", "new=" + tiny_checkpoint(tmp_path / "model", "stream"))
    with (
        forked(tmp_path, *flags, "--record", tmp_path, key=KEY) as server,
        console(browser, server.url) as page,
    ):
        api = server.client
        page.fill("#key", "wrong ключ")
        page.press("#key", "Enter")
        expect(page.locator("#key-error")).to_be_visible()
        page.press("#key", "Escape")
        page.fill("#key", KEY)
        page.press("#key", "Enter")
        expect(page.locator("#connection")).to_have_text("Connected")

        api.post("/decode?session_id=rig&decoder=new&uncalibrated=true", json={"spikes": [1] * 24})
        expect(page.locator("#r2")).to_have_text("None")
        api.post("/calibrate?session_id=rig", json=calibration_body(day(), emg=False))
        expect(page.locator("#r2")).to_have_text("Spikes only")
        page.select_option("#decoder-name", "new")
        name = try_it(page)
        layout = re.compile("new · 24 units · 3 muscles .* of 50 ms · recording")
        expect(page.locator("#session-layout")).to_have_text(layout)
        page.reload()
        expect(page.locator("#connection")).to_have_text("Connected")
        eventually(lambda: api.get(f"/sessions/{name}").status_code == 404)
        assert page.evaluate("localStorage.length + document.cookie.length") == 0
        assert not any(KEY in request.url for request in page.asked)

        name = try_it(page)
        server.process.kill()
        expect(page.locator("#service-error")).to_contain_text("does not answer")
        expect(page.locator("#session-state")).to_have_text("Out of date")
        with forked(tmp_path, *flags, key=KEY, port=server.port):
            expect(page.locator("#session-state")).to_have_text("Live")
            expect(page.locator("#sessions a[title=rig]")).to_have_text(re.compile("rig.*new.*Stored"))
            expect(page.locator("#try-error")).to_be_hidden()


def test_the_page_recovers_when_the_service_is_back(page):
    page.context.set_offline(True)
    expect(page.locator("#empty")).to_contain_text("Waiting for the service")
    expect(page.locator("#connection")).to_have_text("Not connected")
    page.context.set_offline(False)
    expect(page.locator("#empty")).to_contain_text("No sessions yet")
    expect(page.locator("#service-error")).to_be_hidden()


def test_feedback_is_scored_and_drawn_and_calibrations_can_be_undone_and_deleted(page, api):
    calibrate(api, "rig")
    flat = day().emg.copy()
    flat[:, 0] = 0
    windows = [{"spikes": day().spikes.tolist(), "emg": flat.tolist()}]
    second = calibrate(api, "rig", windows=windows, force=True)
    decode(api, "rig", day().spikes[:100])
    truth = day().emg[:80]
    live = api.post("/feedback?session_id=rig", json={"start": 0, "emg": truth.tolist()}).json()
    expect(page.locator("#r2-live")).to_have_text(f"R² {live['r2_live']:.2f}".replace("-", "−"))
    expect(page.locator("#session-layout")).to_have_text(re.compile("^linear .* not recorded$"))
    for trace, muscle in zip(plotted(page, "traces")[1:4], truth.T, strict=True):
        assert np.corrcoef(trace[:80], muscle)[0, 1] == pytest.approx(1) and np.isnan(trace[80:]).all()

    expect(page.locator("#calibrations li")).to_have_count(2)
    expect(page.locator("#calibrations .problem").first).to_have_text(second["problems"][0]["detail"])
    page.click("#undo")
    expect(page.locator("#calibrations li")).to_have_count(1)
    expect(page.locator("#undo")).to_be_disabled()
    assert not api.get("/sessions/rig").json()["calibration"]["problems"]
    page.click("#delete")
    expect(page.locator("#empty")).to_contain_text("No sessions yet")
    assert session_ids(api) == [] and page.questions == ["confirm", "confirm"]


def test_refused_bins_say_why_and_ages_go_by_the_services_clock(page, api):
    page.clock.set_system_time(time.time() + 40 * 3600)
    api.post("/decode?session_id=rgi", json={"spikes": [0] * 24})
    expect(page.locator("#empty")).to_contain_text(
        re.compile(r"Bins were refused \d+ s ago.*calibrate first")
    )
    api.delete("/sessions/rgi")
    calibrate(api, "rig")
    decoder = load_decoder("linear")
    fit = load_calibration(decoder, api.get("/sessions/rig/calibration").content)
    old = dump_calibration(decoder, fit._replace(made_at=fit.made_at - 13 * 3600))
    api.put("/sessions/rig/calibration", content=old)
    page.click("#sessions a[title=rig]")
    expect(page.locator("#advice")).to_contain_text("too old to begin on")
    expect(page.locator("#r2-note")).to_contain_text("13 h ago")
    refusal = api.post("/decode?session_id=rig", json={"spikes": [0] * 24}).json()
    expect(page.locator("#refusal")).to_contain_text(refusal["detail"])
    expect(page.locator("#sessions a[title=rig]")).to_contain_text("Bins refused")
    api.post("/decode?session_id=rig&reuse=true", json={"spikes": day().spikes[0].tolist()})
    expect(page.locator("#refusal")).to_be_hidden()


def test_a_silent_array_and_a_stopped_rig_both_show_beside_the_plots_on_a_phone(page, api):
    calibrate(api, "rig")
    decode(api, "rig", np.zeros((100, 24), int))
    expect(page.locator("#drift")).to_have_text("No signal")
    expect(page.locator("#session-state")).to_have_text(re.compile("Stopped .* ago.*Signal lost"))
    eventually(lambda: is_no_wider_than_a_phone(page))
    page.locator("#traces").evaluate("plot => plot.scrollIntoView({block: 'center'})")
    for part in ("#traces", "#advice"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.9)


def test_links_focus_and_a_new_rig_after_a_dead_one(page, api, server):
    for name in ("a", "c"):
        calibrate(api, name)
    page.goto(f"{server.url}/#decoding/c/")
    expect(page.locator("#session-id")).to_have_text("c")
    page.focus("#sessions a[title=c]")
    calibrate(api, "b")
    api.delete("/sessions/a")
    expect(page.locator("#sessions a > :first-child")).to_have_text(["b", "c"])
    expect(page.locator("#sessions a[title=c]")).to_be_focused()
    api.delete("/sessions/c")
    expect(page.locator("#session-id")).to_have_text("b")
    page.goto(f"{server.url}/#decoding/b/c")
    expect(page.locator("#empty")).to_contain_text("Cannot show b/c")


def test_an_outage_pauses_the_simulation_and_one_stopped_meanwhile_is_deleted_later(page, api):
    name = try_it(page)
    for stop in (False, True):
        page.context.set_offline(True)
        expect(page.locator("#try-note")).to_contain_text("waiting for the service")
        reached = api.get(f"/sessions/{name}").json()["next"]
        if stop:
            page.click("#stop")
            expect(page.locator("#try")).to_be_enabled()
        page.context.set_offline(False)
        if not stop:
            eventually(lambda bins=reached: api.get(f"/sessions/{name}").json()["next"] > bins + 50)
    eventually(lambda: session_ids(api) == [])
    expect(page.locator("#try-error")).to_be_hidden()


def test_an_error_of_the_simulation_can_be_dismissed(page):
    page.route("**/calibrate?*", lambda route: route.fulfill(status=422, json={"code": "x", "detail": "No."}))
    page.click("#try")
    expect(page.locator("#try-error")).to_contain_text("The simulation stopped. No.")
    page.click("#dismiss")
    expect(page.locator("#try-error")).to_be_hidden()
