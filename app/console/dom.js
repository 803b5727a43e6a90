// Everything that the service or a user named enters the page through here, as text and never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Set an element's text, and hide it if there is none. Unchanged text keeps its selection. */
export function say(id, text) {
  const node = byId(id);
  node.hidden = !text;
  if (node.textContent !== (text || "")) node.textContent = text || "";
}

/** Each state is a text, and a tone that is good, warn, bad or nothing. */
export function showStates(node, states) {
  node.replaceChildren(
    ...states.map(([text, tone = ""]) => element("span", { className: `state ${tone}` }, text)),
  );
}
