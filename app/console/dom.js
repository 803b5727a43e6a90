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
  if (node.textContent !== (text ?? "")) node.textContent = text ?? "";
}

/** `tone` is good, warn, bad or nothing. */
export function showState(node, text, tone = "") {
  node.textContent = text;
  node.className = `state ${tone}`;
}
