// The decoding tab: the sessions, and the chosen one.

import { look } from "./api.js";
import { say } from "./dom.js";
import { poll } from "./poll.js";
import { showEmpty, watchSession } from "./session.js";
import { inOrder, linkTo, showSessions } from "./session-list.js";
import { truthOf } from "./simulation.js";

const EVERY_MS = 2000;
// A long list costs the service more, so it is asked for less often.
const MS_PER_SESSION = 10;

/** With no session `chosen`, it moves to the first that there is. Returns a function that stops. */
export function openDecoding(chosen) {
  const stopWatching = chosen ? watchSession(chosen, truthOf(chosen)) : showEmpty("Loading…");
  const stopListing = poll(async (signal) => {
    const answer = await look("sessions", signal).catch((error) => error);
    if (signal.aborted) return 0;
    if (answer instanceof Error) {
      showSessions([]);
      say("sessions-note", "Unknown until the service answers.");
      if (!chosen) showEmpty("Waiting for the service", "The sessions appear here as soon as it answers.");
      return EVERY_MS;
    }
    const sessions = inOrder(answer.sessions);
    showSessions(sessions, chosen);
    if (!chosen && sessions.length) location.replace(linkTo(sessions[0].session_id));
    else if (!chosen) {
      showEmpty(
        "No sessions yet",
        "A session appears here when a rig calibrates or sends its first bin. “Try it” runs a simulated one through this decoder.",
      );
    }
    return EVERY_MS + MS_PER_SESSION * sessions.length;
  });
  return () => {
    stopListing();
    stopWatching?.();
  };
}
