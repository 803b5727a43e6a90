// Asking again and again: one request at a time, and none while the page is hidden.

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Run `step(signal)`, which returns the milliseconds until its next run. Returns a function that stops it. */
export function poll(step) {
  const control = new AbortController();
  (async () => {
    while (!control.signal.aborted) {
      if (document.hidden)
        await new Promise((resolve) =>
          document.addEventListener("visibilitychange", resolve, { once: true }),
        );
      else await sleep(await step(control.signal));
    }
  })();
  return () => control.abort();
}
