// Asking for the cohort report, and showing it in a frame that may run nothing.

import { call } from "./api.js";
import { cohortForm } from "./cohort-form.js";
import { byId, element, say } from "./dom.js";

let request = null;

export function offerReport() {
  byId("cohort").addEventListener("reset", clear);
  byId("cohort").onsubmit = async (event) => {
    event.preventDefault();
    clear();
    const { signal } = (request = new AbortController());
    let body;
    try {
      body = cohortForm();
      setWaiting(true);
      show(await call("abide/report", { method: "POST", body, signal, as: "blob" }));
    } catch (error) {
      if (signal.aborted) return;
      say("report-error", explained(error, body));
    }
    setWaiting(false);
  };
}

function explained({ code, message }, body) {
  if (code === "unreachable") return `${message} If a file has changed since you chose it, choose it again.`;
  // The service's errors never repeat the input, so they count the files instead of naming them.
  return message.replace(/^File (\d+)/, (label, number) => body.getAll("files")[number - 1]?.name ?? label);
}

function setWaiting(waiting) {
  byId("make-report").textContent = waiting ? "Working…" : "Make the report";
  byId("cohort-fields").disabled = waiting;
  byId("report-wait").hidden = !waiting;
  byId("no-report-hint").hidden = waiting;
  say("no-report-title", waiting ? "Reading and scoring…" : "No report yet");
}

/** An earlier report must not pass for the answer to a later request. */
function clear() {
  request?.abort();
  setWaiting(false);
  say("report-error", "");
  URL.revokeObjectURL(byId("download").href);
  byId("report").hidden = true;
  byId("no-report").hidden = false;
  byId("report-frame").replaceChildren();
}

function show(html) {
  const src = (byId("download").href = URL.createObjectURL(html));
  // Without its origin a frame cannot follow links within the report. Never add allow-scripts beside this.
  const sandbox = "allow-same-origin";
  byId("report-frame").replaceChildren(element("iframe", { sandbox, title: "Cohort report", src }));
  byId("report").hidden = false;
  byId("no-report").hidden = true;
  byId("report").scrollIntoView({ block: "nearest" });
}
