// Calls to the service. Paths are relative, so that the console also works under a proxy's prefix.

import { authorization, replaceKey, storedKey } from "./key.js";

const POLL_TIMEOUT_MS = 8000;

/** The service's stable `code`, with its `detail` as the message. */
class ServiceError extends Error {
  constructor(code, detail) {
    super(detail);
    this.code = code;
  }
}

/** The body of a successful answer, as JSON or, with `as: "blob"`, as it came. */
export async function call(path, { as = "json", timeoutMs, headers, ...options } = {}) {
  for (;;) {
    const key = storedKey();
    const signals = [options.signal, timeoutMs && AbortSignal.timeout(timeoutMs)].filter(Boolean);
    let response;
    try {
      response = await fetch(path, {
        ...options,
        headers: { ...headers, ...authorization(key) },
        signal: AbortSignal.any(signals),
        cache: "no-store",
      });
      if (response.ok) return await response[as]();
    } catch {
      options.signal?.throwIfAborted();
      throw new ServiceError("unreachable", "The service does not answer.");
    }
    // A proxy's refusal is not in our format.
    const { code = "proxy", detail = `The service answered ${response.status} ${response.statusText}.` } =
      await response.json().catch(() => ({}));
    if (code !== "unauthorized") throw new ServiceError(code, detail);
    await replaceKey(key);
  }
}

export const look = (path, signal) => call(path, { signal, timeoutMs: POLL_TIMEOUT_MS });

export const post = (path, body) =>
  call(path, { method: "POST", body: JSON.stringify(body), headers: { "content-type": "application/json" } });
