// "Try it": this page plays a rig, and sends simulated bins through /calibrate and /decode at real speed.

import { call, post } from "./api.js";
import { byId, say } from "./dom.js";
import { sleep } from "./poll.js";

// A rig that is behind sends what is due in requests that still count as live.
const MOST_BINS = 32;

let running = null;
let last = null;

/** The true EMG by bin, if this page simulated the session. */
export const truthOf = (id) => (last?.session_id === id ? last.stream.emg : null);

/** `onStart(id)` is called once the session exists. */
export function offerSimulation(onStart) {
  const button = byId("try");
  button.onclick = async () => {
    if (running) {
      Object.assign(button, { textContent: "Stopping…", disabled: true });
      return running.abort();
    }
    running = new AbortController();
    say("try-error", "");
    try {
      await simulate(running.signal, onStart);
    } catch (error) {
      if (!running.signal.aborted || error.code === "not_deleted")
        say("try-error", `The simulation stopped. ${error.message}`);
    }
    running = null;
    byId("unplug-label").hidden = true;
    Object.assign(button, { textContent: "Try it", disabled: false });
  };
}

async function simulate(signal, onStart) {
  byId("try").textContent = "Calibrating…";
  const day = await call("simulation", { signal });
  const { session_id: id, muscles, bin_size_s } = day;
  // keepalive lets the request outlive the page.
  const remove = () => call(`sessions/${id}`, { method: "DELETE", keepalive: true });
  const leave = () => {
    running.abort();
    remove().catch(() => {});
  };
  addEventListener("pagehide", leave);
  try {
    // Requests that change the session are awaited, never aborted: one could land after the deletion.
    await post(`calibrate?session_id=${id}`, {
      windows: [day.calibration],
      muscles,
      bin_size_s,
      force: true,
    });
    if (signal.aborted) return;
    last = day;
    byId("try").textContent = "Stop";
    byId("unplug").checked = byId("unplug-label").hidden = false;
    onStart(id);
    await stream(day, signal);
  } finally {
    await remove()
      .catch((error) => {
        if (error.code === "no_session") return;
        error.message += ` Its calibration is still stored: DELETE /sessions/${id} removes it.`;
        throw Object.assign(error, { code: "not_deleted" });
      })
      .finally(() => removeEventListener("pagehide", leave));
  }
}

async function stream({ session_id, bin_size_s, stream: { spikes } }, signal) {
  const [began, binMs] = [performance.now(), bin_size_s * 1000];
  const silence = spikes[0].map(() => 0);
  let start = 0;
  while (start < spikes.length && !signal.aborted) {
    const elapsedMs = performance.now() - began;
    const due = spikes.slice(start, Math.min(start + MOST_BINS, Math.floor(elapsedMs / binMs)));
    if (!due.length) {
      await sleep(Math.ceil((start + 1) * binMs - elapsedMs));
      continue;
    }
    await post(`decode?session_id=${session_id}`, {
      spikes: byId("unplug").checked ? due.fill(silence) : due,
      start,
    });
    start += due.length;
  }
}
