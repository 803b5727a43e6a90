// A session's calibrations, and the two things that the page can change: undoing one, and deleting it all.

import { call, look, secondsSince } from "../api.js";
import { byId, element, say } from "../dom.js";
import { count, duration, score, sentences } from "../format.js";

const ACTIONS = { replaced: "Calibrated", added: "Topped up", learned: "Learned from feedback" };
const REFRESH_MS = 30_000;

/** Returns a function that takes each view of the session, and asks for the list when that has changed. */
export function watchCalibrations(id) {
  const path = `sessions/${encodeURIComponent(id)}`;
  let [shown, shownAt] = [null, 0];
  byId("calibrations").replaceChildren();
  say("change-error", "");
  byId("undo").onclick = () =>
    change(
      `Go back to the calibration before this one? ${id} will decode with that.`,
      `${path}/undo`,
      "POST",
    );
  byId("delete").onclick = async () => {
    if (await change(`Delete ${id} and all its calibrations?`, path, "DELETE")) location.hash = "#decoding";
  };
  return async (view, signal) => {
    const state = JSON.stringify([view.calibrated_at, view.calibration]);
    if (state === shown && performance.now() < shownAt + REFRESH_MS) return;
    const answer = await look(`${path}/calibrations`, signal).catch(() => null);
    if (!answer || signal.aborted) return;
    [shown, shownAt] = [state, performance.now()];
    byId("calibrations").replaceChildren(...answer.calibrations.map(row));
    byId("undo").disabled = answer.calibrations.length < 2;
  };
}

/** A rig may be running on it, and neither change can be taken back. Returns whether it was made. */
async function change(question, path, method) {
  say("change-error", "");
  return confirm(question) && call(path, { method }).catch((error) => say("change-error", error.message));
}

function row({ action, made_at, bins, r2_after, reason, problems }, place) {
  const title = `${ACTIONS[action]} ${duration(secondsSince(made_at))} ago${place ? "" : ", in force"}`;
  const facts = sentences(
    `${count(bins, "bin")}${r2_after === null ? "." : `, R² ${score(r2_after)}.`}`,
    reason,
  );
  return element(
    "li",
    {},
    element("b", {}, title),
    element("p", { className: "muted" }, facts),
    ...problems.map(({ detail }) => element("p", { className: "problem" }, detail)),
  );
}
