// The decoding tab: the sessions, and the chosen one.

import { look } from "../api.js";
import { say } from "../dom.js";
import { poll } from "../poll.js";
import { whyRefused } from "./facts.js";
import { inOrder, linkTo, showSessions } from "./list.js";
import { showEmpty, watchSession } from "./session.js";

const EVERY_MS = 2000;
// A long list costs the service more, so it is asked for less often.
const MS_PER_SESSION = 10;

/** With no session `chosen`, or once that has ended, it moves to one that a rig uses. Returns a stop. */
export function openDecoding(chosen) {
  const watch = chosen ? watchSession(chosen) : showEmpty("Loading…");
  const stopListing = poll(async (signal) => {
    const answer = await look("sessions?refused=true", signal).catch((error) => error);
    if (signal.aborted) return 0;
    if (answer instanceof Error) {
      say("sessions-note", "Out of date until the service answers.");
      if (!chosen) showEmpty("Waiting for the service", "The sessions appear here as soon as it answers.");
      return EVERY_MS;
    }
    const sessions = inOrder(answer.sessions);
    showSessions(sessions, chosen);
    const own = sessions.find((view) => view.session_id === chosen);
    const used = sessions.find((view) => view.in_memory || view.refusal);
    if (used && (!chosen || (watch.began() && !own))) location.replace(linkTo(used.session_id));
    else if (!chosen && sessions.length)
      showEmpty("No rig is connected", "Choose a stored session to see it.");
    else if (!chosen) showEmpty("No sessions yet", "One appears here when a rig calibrates or sends a bin.");
    else if (own?.refusal && !own.calibrated && !own.in_memory) watch.explain(whyRefused(own.refusal));
    return EVERY_MS + MS_PER_SESSION * sessions.length;
  });
  return () => {
    stopListing();
    watch?.stop();
  };
}
