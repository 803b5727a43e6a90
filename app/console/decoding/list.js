// The list of sessions, with a filter once it is long.

import { byId, element, say, showStates } from "../dom.js";
import { byName, count } from "../format.js";
import { statesOf } from "./facts.js";

const [FILTER_FROM, MOST_ROWS] = [9, 100];

export const linkTo = (id) => `#decoding/${id}`;

/** Those that a rig has used come first, since stored ones pile up over the months. */
export function inOrder(sessions) {
  const rank = (view) => (view.in_memory || view.refusal ? 0 : 1);
  return sessions.toSorted((a, b) => rank(a) - rank(b) || byName(a.session_id, b.session_id));
}

export function showSessions(sessions, chosen) {
  const filter = byId("filter");
  const matching = sessions.filter((view) =>
    view.session_id.toLowerCase().includes(filter.value.trim().toLowerCase()),
  );
  const shown = matching.slice(0, MOST_ROWS);
  const rows = arrange(shown.map((view) => view.session_id));
  shown.forEach((view, index) => {
    const [, decoder, states] = rows[index].children;
    rows[index].ariaCurrent = String(view.session_id === chosen);
    decoder.textContent = view.decoder ?? "";
    showStates(states, statesOf(view));
  });
  filter.hidden = sessions.length < FILTER_FROM && !filter.value;
  filter.oninput = () => showSessions(sessions, chosen);
  const partial =
    shown.length < sessions.length && `Showing ${shown.length} of ${count(sessions.length, "session")}.`;
  say("sessions-note", sessions.length ? partial || "" : "None yet.");
}

/** A row for each id. Rows are kept, since one that is rebuilt loses the keyboard's focus, or a click. */
function arrange(ids) {
  const list = byId("sessions");
  const focused = [...list.children].find((row) => row === document.activeElement);
  const place = [...list.children].indexOf(focused);
  const rows = ids.map(
    (id) =>
      [...list.children].find((row) => row.title === id) ??
      element(
        "a",
        { href: linkTo(id), title: id },
        element("span", {}, id),
        element("small"),
        element("span"),
      ),
  );
  for (const row of [...list.children]) if (!rows.includes(row)) row.remove();
  rows.forEach((row, index) => list.children[index] === row || list.insertBefore(row, list.children[index]));
  if (focused)
    (focused.isConnected ? focused : (rows[place] ?? rows.at(-1) ?? byId("try"))).focus({
      preventScroll: true,
    });
  return rows;
}
