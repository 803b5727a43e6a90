// "Try it": this page plays a rig. It calibrates, sends simulated bins at real speed, and gives feedback.

import { call, post } from "../api.js";
import { byId, say } from "../dom.js";
import { sleep } from "../poll.js";

// A rig that is behind sends what is due in requests that still count as live.
const MOST_BINS = 32;
const FEEDBACK_MS = 500;
const [RETRY_MS, PATIENCE_MS] = [500, 60_000];
// The session that this tab has yet to delete. It is kept through a reload.
const LEFT = "cortexserve-simulation";

let running = null;
let last = null;

export const isSimulated = (id) => id === last;

/** `onStart(id)` is called once the session exists. */
export function offerSimulation(onStart) {
  const [start, stop] = [byId("try"), byId("stop")];
  // Two buttons, so that the second click of a double click does not stop what the first began.
  start.onclick = async () => {
    running = new AbortController();
    [start.disabled, stop.hidden, stop.disabled] = [true, false, false];
    stop.focus();
    showError("");
    await tidyUp();
    await simulate(running.signal, onStart).catch(
      (error) => running.signal.aborted || showError(`The simulation stopped. ${error.message}`),
    );
    byId("unplug-label").hidden = true;
    say("try-note", "");
    await tidyUp();
    running = null;
    [start.disabled, stop.hidden] = [false, true];
    if (document.activeElement === document.body || document.activeElement === stop) start.focus();
  };
  stop.onclick = () => {
    stop.disabled = true;
    running.abort();
  };
  byId("dismiss").onclick = () => showError("");
  addEventListener("pagehide", () => {
    running?.abort();
    tidyUp();
  });
  // Whenever the service is seen, since it may have been away when the simulation ended.
  addEventListener("connected", () => running || tidyUp());
}

function showError(text) {
  say("try-error-text", text);
  byId("try-error").hidden = !text;
}

async function tidyUp() {
  const id = sessionStorage.getItem(LEFT);
  if (!id) return;
  // keepalive lets the request outlive the page.
  const failure = await call(`sessions/${id}`, { method: "DELETE", keepalive: true }).catch((error) => error);
  if (!failure.passing && sessionStorage.getItem(LEFT) === id) sessionStorage.removeItem(LEFT);
}

/** Make a call, and go on trying through a short outage. */
async function patiently(signal, attempt) {
  for (const began = performance.now(); ; await sleep(RETRY_MS)) {
    signal.throwIfAborted();
    try {
      const answer = await attempt();
      say("try-note", "");
      return answer;
    } catch (error) {
      if (!error.passing || performance.now() - began > PATIENCE_MS) throw error;
      say("try-note", "The simulation is waiting for the service.");
    }
  }
}

async function simulate(signal, onStart) {
  const decoder = new URLSearchParams({ decoder: byId("decoder-name").value });
  const query = byId("decoder-name").value ? decoder : "";
  const day = await patiently(signal, () => call(`simulation?${query}`, { signal }));
  const { session_id: id, muscles, bin_size_s } = day;
  sessionStorage.setItem(LEFT, id);
  // Requests that change the session are awaited, never aborted: one could land after the deletion.
  await patiently(signal, () => {
    say("try-note", "Calibrating…");
    const body = { windows: [day.calibration], muscles, bin_size_s, force: true };
    return post(`calibrate?session_id=${id}&${query}`, body);
  });
  signal.throwIfAborted();
  last = id;
  byId("unplug").checked = byId("unplug-label").hidden = false;
  onStart(id);
  await play(day, signal);
}

async function play({ session_id, bin_size_s, stream: { spikes, emg } }, signal) {
  const [began, binMs] = [performance.now(), bin_size_s * 1000];
  const silence = spikes[0].map(() => 0);
  let [start, told] = [0, 0];
  while (!signal.aborted) {
    const now = Math.min(spikes.length, Math.floor((performance.now() - began) / binMs));
    if (start === spikes.length) return;
    if (now === start) {
      await sleep(Math.ceil(began + (start + 1) * binMs - performance.now()));
      continue;
    }
    const due = spikes.slice(start, Math.min(start + MOST_BINS, now));
    const body = { spikes: byId("unplug").checked ? due.fill(silence) : due, start };
    // A service that has restarted is at bin 0, and takes these as coming after a gap.
    const answer = await patiently(signal, () =>
      post(`decode?session_id=${session_id}&on_gap=continue`, body),
    );
    if (answer.missed) told = start;
    start += due.length;
    if ((start - told) * binMs >= FEEDBACK_MS) {
      const feedback = { start: told, emg: emg.slice(told, start) };
      told = start;
      // Feedback that an outage or a restart has overtaken is of no more use.
      await post(`feedback?session_id=${session_id}&learn=true`, feedback).catch(() => {});
    }
  }
}
