// Watching one session. A look changes nothing in the service, not even the idle time.

import { look } from "../api.js";
import { byId, say, showStates } from "../dom.js";
import { poll } from "../poll.js";
import { Bins } from "./bins.js";
import { watchCalibrations } from "./calibrations.js";
import { IDLE_AFTER_S, showFacts, showMuscles } from "./facts.js";
import { rasterPlot, tracesPlot, trendPlot } from "./plots.js";
import { isSimulated } from "./simulation.js";

const [LIVE_MS, IDLE_MS] = [200, 1000];
// A browser would take a path of dots for a step up.
const NAME = /^(?!\.\.?$)[\w.-]{1,64}$/;

export function showEmpty(title, text) {
  byId("session").hidden = true;
  byId("empty").hidden = false;
  say("empty-title", title);
  say("empty-text", text);
}

/** Returns `stop`, `began`, which says whether it has been seen, and `explain`, for why it cannot begin. */
export function watchSession(id) {
  let panel, reason;
  const showCalibrations = watchCalibrations(id);
  showEmpty("Loading…");
  const stop = poll(async (signal) => {
    const view = NAME.test(id)
      ? await look(`sessions/${id}?recent=128`, signal).catch((error) => error)
      : new Error("There is no such session: check the link.");
    if (signal.aborted) return 0;
    byId("session").classList.toggle("stale", view instanceof Error);
    if (view instanceof Error) {
      if (panel) showStates(byId("session-state"), [[view.code === "no_session" ? "Ended" : "Out of date"]]);
      else showEmpty(`Cannot show ${id}`, reason ?? view.message);
      return IDLE_MS;
    }
    // A new calibration may have other units and muscles, in other units of EMG. Learning keeps them.
    const learned = panel && view.calibration?.action === "learned";
    const since = learned ? panel.since : view.calibrated_at;
    const shape = JSON.stringify([since, view.units, view.muscles, view.bin_size_s]);
    if (panel?.shape !== shape) {
      panel?.close();
      panel = { shape, since, ...openPanel(view) };
    }
    panel.show(view);
    await showCalibrations(view, signal);
    return view.in_memory && view.idle_s < IDLE_AFTER_S ? LIVE_MS : IDLE_MS;
  });
  return {
    began: () => Boolean(panel || reason),
    explain: (text) => (reason = text),
    stop() {
      stop();
      panel?.close();
    },
  };
}

function openPanel(first) {
  byId("empty").hidden = true;
  byId("session").hidden = false;
  byId("simulated").hidden = !isSimulated(first.session_id);
  say("session-id", first.session_id);
  const bins = new Bins(first.bin_size_s);
  const plots = {
    raster: rasterPlot(byId("raster"), first, bins),
    traces: tracesPlot(byId("traces"), first, bins),
    latency: trendPlot(byId("latency-plot"), 1),
    drift: trendPlot(byId("drift-plot"), 0.4),
    live: trendPlot(byId("r2-live-plot"), 1),
  };
  let drawn;
  return {
    show(view) {
      showFacts(view);
      const state = JSON.stringify([view.next, view.calibration, view.feedback]);
      if (state === drawn) return;
      drawn = state;
      showMuscles(view);
      bins.add(view.recent);
      byId("truth-key").hidden = !view.feedback;
      plots.raster.draw();
      plots.traces.draw();
      plots.latency.draw(view.latency_ms);
      plots.drift.draw(view.drift.signal_lost ? null : view.drift.shift);
      plots.live.draw(view.r2_live === null ? null : Math.max(0, view.r2_live));
    },
    close: () => Object.values(plots).forEach((plot) => plot.destroy()),
  };
}
