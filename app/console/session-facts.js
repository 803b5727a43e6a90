// What a session's view says in words and figures: its state, latency, drift and calibration.

import { byId, element, say, showState } from "./dom.js";
import { count, duration, listed, milliseconds, score, sentences } from "./format.js";

export const IDLE_AFTER_S = 3;

/** The text and the tone of a session's state. */
export function stateOf({ drift, next, idle_s }) {
  if (drift.recalibrate) return ["Recalibrate", "warn"];
  if (next === 0) return ["No bins yet"];
  return idle_s < IDLE_AFTER_S ? ["Live", "good"] : [`Idle ${duration(idle_s)}`];
}

export function showFacts(view) {
  const binMs = view.bin_size_s * 1000;
  const layout = [
    count(view.units, "unit"),
    count(view.muscles.length, "muscle"),
    `${count(view.next, "bin")} of ${milliseconds(binMs)}`,
  ];
  showState(byId("session-state"), ...stateOf(view));
  say("session-layout", layout.join(" · "));
  say("latency", view.latency_ms === null ? "–" : milliseconds(view.latency_ms));
  showDrift(view.drift);
  showCalibration(view);
}

function showDrift({ shift, reason, silent_units, noisy_units }) {
  const meaning =
    shift === null
      ? "Without a calibration, only a dropout is noticed."
      : "Share of units whose rate has moved since the calibration.";
  say("drift", shift === null ? "–" : `${Math.round(100 * shift)}%`);
  say("drift-note", sentences(meaning, listed("Silent", silent_units, 6), listed("Noisy", noisy_units, 6)));
  say("advice", reason);
}

function showCalibration({ calibration, calibrated_at }) {
  if (!calibration) {
    say("r2", "None");
    say("r2-note", "The decoder uses its training days’ scaling. POST /calibrate fits it to this day.");
    return;
  }
  const { r2_after, r2_before, bins } = calibration;
  const made = `${count(bins, "bin")}, ${duration((Date.now() - Date.parse(calibrated_at)) / 1000)} ago.`;
  say("r2", r2_after === null ? "Spikes only" : `R² ${score(r2_after)}`);
  say(
    "r2-note",
    sentences(
      `${r2_after === null ? "Input scaling fitted" : "Cross-validated"} on ${made}`,
      r2_before !== null && `Uncalibrated: ${score(r2_before)}.`,
    ),
  );
}

export function showMuscles({ calibration }) {
  const scores = calibration?.r2_per_muscle ?? [];
  const row = (r2, muscle) =>
    element(
      "tr",
      {},
      element("th", { scope: "row" }, calibration.muscles[muscle]),
      element("td", {}, element("progress", { value: Math.max(0, r2 ?? 0), ariaHidden: "true" })),
      element("td", {}, score(r2)),
    );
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
