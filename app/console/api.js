// Calls to the service. Paths are relative, so that the console also works under a proxy's prefix.

import { authorization, replaceKey, storedKey } from "./key.js";

const POLL_TIMEOUT_MS = 8000;
const PASSING = ["unreachable", "proxy", "unavailable", "store_unavailable", "worker_lost", "overloaded"];

// The viewer's clock may be wrong, so ages go by the date on the service's answers.
let clockOffsetMs = 0;

export const secondsSince = (time) => (Date.now() + clockOffsetMs - Date.parse(time)) / 1000;

/** The service's refusal: its `detail` is the message, and its other fields, such as `code`, are kept. */
class ServiceError extends Error {
  constructor({ detail, ...fields }) {
    super(detail);
    Object.assign(this, fields);
  }

  /** Whether the same call may work in a moment. */
  get passing() {
    return PASSING.includes(this.code);
  }
}

/** The body of a successful answer, as JSON or, with `as: "arrayBuffer"`, as it came. */
export async function call(path, { as = "json", timeoutMs, headers, send = fetch, ...options } = {}) {
  for (;;) {
    const key = storedKey();
    const signals = [options.signal, timeoutMs && AbortSignal.timeout(timeoutMs)].filter(Boolean);
    let response;
    try {
      response = await send(path, {
        ...options,
        headers: { ...headers, ...authorization(key) },
        signal: AbortSignal.any(signals),
        cache: "no-store",
      });
      clockOffsetMs = Date.parse(response.headers.get("date")) - Date.now() || clockOffsetMs;
      if (response.ok) return await response[as]();
    } catch {
      options.signal?.throwIfAborted();
      throw new ServiceError({ code: "unreachable", detail: "The service does not answer." });
    }
    // A proxy's refusal is not in our format.
    const stranger = { code: "proxy", detail: `The service answered with HTTP ${response.status}.` };
    const refusal = { ...stranger, ...(await response.json().catch(() => ({}))) };
    if (refusal.code !== "unauthorized") throw new ServiceError(refusal);
    await replaceKey(key);
  }
}

export const look = (path, signal) => call(path, { signal, timeoutMs: POLL_TIMEOUT_MS });

export const post = (path, body) =>
  call(path, { method: "POST", body: JSON.stringify(body), headers: { "content-type": "application/json" } });

/** Post a form, and tell `onProgress` the share that has gone, which fetch cannot. */
export function upload(path, form, { onProgress, ...options }) {
  const send = (_, { headers, signal }) =>
    new Promise((resolve, reject) => {
      signal.throwIfAborted();
      const request = Object.assign(new XMLHttpRequest(), { responseType: "blob" });
      request.open("POST", path);
      for (const header of Object.entries(headers)) request.setRequestHeader(...header);
      request.upload.onprogress = ({ loaded, total }) => onProgress?.(loaded / total);
      request.onload = () => resolve(new Response(request.response, { status: request.status }));
      request.onerror = request.onabort = reject;
      signal.addEventListener("abort", () => request.abort());
      request.send(form);
    });
  return call(path, { ...options, send });
}
