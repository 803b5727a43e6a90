// Watching one session. It only ever reads: a look changes nothing in the service, not even the idle time.

import { look } from "./api.js";
import { byId, say, showState } from "./dom.js";
import { History } from "./history.js";
import { rasterPlot, tracesPlot, trendPlot } from "./plots.js";
import { poll } from "./poll.js";
import { IDLE_AFTER_S, showFacts, showMuscles } from "./session-facts.js";

const [LIVE_MS, IDLE_MS] = [200, 1000];

export function showEmpty(title, text) {
  byId("session").hidden = true;
  byId("empty").hidden = false;
  say("empty-title", title);
  say("empty-text", text);
}

/** `truth` is the simulated EMG, if this page simulates the session. Returns a function that stops. */
export function watchSession(id, truth) {
  let panel;
  showEmpty("Loading…");
  const stop = poll(async (signal) => {
    const view = await look(`sessions/${encodeURIComponent(id)}?recent=128`, signal).catch((error) => error);
    if (signal.aborted) return 0;
    byId("session").classList.toggle("stale", view instanceof Error);
    if (view instanceof Error) {
      if (panel) showState(byId("session-state"), view.code === "no_session" ? "Ended" : "Out of date");
      else showEmpty(`Cannot show ${id}`, view.message);
      return IDLE_MS;
    }
    // Another calibration may have other units and muscles, in other units of EMG.
    const shape = JSON.stringify([view.calibrated_at, view.units, view.muscles, view.bin_size_s]);
    if (panel?.shape !== shape) {
      panel?.close();
      panel = { shape, ...openPanel(view, truth) };
    }
    panel.show(view);
    return view.idle_s < IDLE_AFTER_S ? LIVE_MS : IDLE_MS;
  });
  return () => {
    stop();
    panel?.close();
  };
}

function openPanel(first, truth) {
  byId("empty").hidden = true;
  byId("session").hidden = false;
  byId("simulated").hidden = byId("truth-key").hidden = !truth;
  say("session-id", first.session_id);
  showMuscles(first);
  const history = new History(first.bin_size_s);
  const plots = {
    raster: rasterPlot(byId("raster"), first, history),
    traces: tracesPlot(byId("traces"), first, history, truth),
    latency: trendPlot(byId("latency-plot"), 1),
    drift: trendPlot(byId("drift-plot"), 0.4),
  };
  let drawn;
  return {
    show(view) {
      showFacts(view);
      if (view.next === drawn) return;
      drawn = view.next;
      history.add(view.recent);
      plots.raster.draw();
      plots.traces.draw();
      plots.latency.draw(view.latency_ms);
      plots.drift.draw(view.drift.shift);
    },
    close: () => Object.values(plots).forEach((plot) => plot.destroy()),
  };
}
