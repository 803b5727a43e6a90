// The list of sessions, with a filter once it is long.

import { byId, element, say, showState } from "./dom.js";
import { byName, count } from "./format.js";
import { stateOf } from "./session-facts.js";

const [FILTER_FROM, MOST_ROWS] = [9, 100];

export const linkTo = (id) => `#decoding/${id}`;

export const inOrder = (sessions) => sessions.toSorted((a, b) => byName(a.session_id, b.session_id));

export function showSessions(sessions, chosen) {
  const [list, filter] = [byId("sessions"), byId("filter")];
  const matching = sessions.filter((view) =>
    view.session_id.toLowerCase().includes(filter.value.trim().toLowerCase()),
  );
  const shown = matching.slice(0, MOST_ROWS);
  const ids = shown.map((view) => view.session_id);
  // Rows that are rebuilt lose the keyboard's focus, and a click that is under way.
  if (ids.join() !== [...list.children].map((link) => link.title).join()) {
    const row = (id) =>
      element("a", { href: linkTo(id), title: id }, element("span", {}, id), element("span", {}));
    list.replaceChildren(...ids.map(row));
  }
  shown.forEach((view, index) => {
    list.children[index].ariaCurrent = String(view.session_id === chosen);
    showState(list.children[index].lastChild, ...stateOf(view));
  });
  filter.hidden = sessions.length < FILTER_FROM && !filter.value;
  filter.oninput = () => showSessions(sessions, chosen);
  const partial =
    shown.length < sessions.length && `Showing ${shown.length} of ${count(sessions.length, "session")}.`;
  say("sessions-note", sessions.length ? partial || "" : "None on this replica.");
}
