// What a session's view says in words and figures: its states, latency, drift and scores.

import { secondsSince } from "../api.js";
import { byId, element, say, showStates } from "../dom.js";
import { count, duration, listed, milliseconds, score, sentences } from "../format.js";

export const IDLE_AFTER_S = 3;

/** Whether bins come, and then what is wrong. Each is a text and a tone. */
export function statesOf({ drift, next, idle_s, in_memory, refusal, stale }) {
  let flow = idle_s < IDLE_AFTER_S ? ["Live", "good"] : [`Stopped ${duration(idle_s)} ago`];
  if (next === 0) flow = [in_memory ? "No bins yet" : "Stored"];
  if (refusal) flow = ["Bins refused", "bad"];
  if (drift.signal_lost) return [flow, ["Signal lost", "bad"]];
  return drift.recalibrate || (stale && next === 0) ? [flow, ["Recalibrate", "warn"]] : [flow];
}

export function showFacts(view) {
  const layout = [
    view.decoder,
    count(view.units, "unit"),
    count(view.muscles.length, "muscle"),
    `${count(view.next, "bin")} of ${milliseconds(view.bin_size_s * 1000)}`,
    view.record ? "recording" : "not recorded",
  ];
  showStates(byId("session-state"), statesOf(view));
  say("session-layout", layout.join(" · "));
  say("latency", view.latency_ms === null ? "–" : milliseconds(view.latency_ms));
  showAlerts(view);
  showDrift(view.drift);
  showCalibration(view);
  showFeedback(view.feedback);
}

export const whyRefused = ({ at, detail }) =>
  `Bins were refused ${duration(secondsSince(at))} ago. ${detail}`;

function showAlerts({ refusal, stale, next, drift, record }) {
  const tooOld = stale && next === 0 && !refusal;
  say("refusal", refusal && whyRefused(refusal));
  say(
    "advice",
    sentences(tooOld && "This calibration is too old to begin on: calibrate again.", drift.reason),
  );
  say("record-problem", record?.problem);
}

function showDrift({ shift, signal_lost, silent_units, noisy_units }) {
  if (signal_lost) {
    say("drift", "No signal");
    return say("drift-note", "The array is silent, so the output is held at rest.");
  }
  const meaning =
    shift === null
      ? "Without a calibration, only a dropout is noticed."
      : "Share of units whose rate has moved since the calibration.";
  say("drift", shift === null ? "–" : `${Math.round(100 * shift)}%`);
  say("drift-note", sentences(meaning, listed("Silent", silent_units, 6), listed("Noisy", noisy_units, 6)));
}

function showCalibration({ calibration, calibrated_at }) {
  if (!calibration) {
    say("r2", "None");
    return say(
      "r2-note",
      "The decoder uses its training days’ scaling. POST /calibrate fits it to this day.",
    );
  }
  const { r2_after, bins, action } = calibration;
  const made = `${count(bins, "bin")}, ${duration(secondsSince(calibrated_at))} ago.`;
  say("r2", r2_after === null ? "Spikes only" : `R² ${score(r2_after)}`);
  if (action === "learned")
    say("r2-note", `It follows the feedback, and has learned from ${count(bins, "bin")}.`);
  else say("r2-note", `${r2_after === null ? "Input scaling fitted" : "Cross-validated"} on ${made}`);
}

function showFeedback(feedback) {
  say("r2-live", feedback?.r2_live == null ? "–" : `R² ${score(feedback.r2_live)}`);
  if (!feedback) return say("r2-live-note", "It needs the true EMG, which a rig sends to POST /feedback.");
  const { scored_bins, learned_bins, problems } = feedback;
  say(
    "r2-live-note",
    sentences(
      `Over the last ${count(scored_bins, "bin")} with feedback.`,
      learned_bins && `It has learned from ${learned_bins.toLocaleString("en")}.`,
      ...problems.map(({ detail }) => detail),
    ),
  );
}

/** The live scores if there are any, or else the calibration's. */
export function showMuscles({ calibration, feedback }) {
  const { muscles, r2_per_muscle } = (feedback?.r2_live == null ? calibration : feedback) ?? {};
  const scores = r2_per_muscle ?? [];
  const row = (r2, muscle) =>
    element(
      "tr",
      {},
      element("th", { scope: "row" }, muscles[muscle]),
      element("td", {}, element("progress", { value: Math.max(0, r2 ?? 0), ariaHidden: "true" })),
      element("td", {}, score(r2)),
    );
  say("muscles-title", `${feedback?.r2_live == null ? "Calibration" : "Live"} R² by muscle`);
  byId("muscles").replaceChildren(...scores.map(row));
  say(
    "muscles-note",
    sentences(
      scores.length
        ? "1 is a perfect fit; 0 is no better than the muscle’s mean."
        : "These scores need a calibration with EMG.",
      scores.includes(null) && "A dash marks a muscle with too little EMG to score.",
      listed("Units that never fired", calibration?.silent_units ?? []),
      listed("Units that the rig lacks", calibration?.absent_units ?? []),
    ),
  );
}
