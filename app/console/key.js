// The API key: asked for when the service wants one, and kept in this tab alone.

import { byId } from "./dom.js";

const ITEM = "cortexserve-api-key";
let asking = null;

export const storedKey = () => sessionStorage.getItem(ITEM);

export const storeKey = (key) =>
  key ? sessionStorage.setItem(ITEM, key.trim()) : sessionStorage.removeItem(ITEM);

export function authorization(key) {
  // A header holds bytes, and the service compares them with the key's UTF-8.
  return key ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
}

/** Wait for a key to try in place of the one refused. Calls that are refused together share one dialog. */
export async function replaceKey(refused) {
  if (!asking && storedKey() !== refused) return;
  asking ??= ask(refused !== null).finally(() => (asking = null));
  await asking;
}

function ask(wasWrong) {
  const dialog = byId("key-dialog");
  storeKey(null);
  byId("key-error").hidden = !wasWrong;
  dialog.showModal();
  // Nothing works without the key, so Escape does not dismiss the question.
  dialog.onclose = () => asking && !dialog.open && dialog.showModal();
  return new Promise((resolve) => {
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      storeKey(byId("key").value);
      event.target.reset();
      dialog.close();
      resolve();
    };
  });
}
