// Asking for the report: progress, cancelling, and errors beside the button that caused them.

import { call, upload } from "../api.js";
import { byId, say } from "../dom.js";
import { duration } from "../format.js";
import { choose, hasScans } from "./files.js";
import { explained, reportForm } from "./options.js";
import { markOutdated, showReport } from "./report.js";

let running = null;
// Counts changes to the inputs, since one may come while a report is being made.
let edits = 0;

export function offerRun() {
  const form = byId("cohort");
  for (const type of ["files", "change"]) {
    form.addEventListener(type, () => {
      edits++;
      markOutdated();
      showButtons();
    });
  }
  form.addEventListener("reset", () => {
    running?.abort();
    say("report-error", "");
  });
  form.onsubmit = (event) => {
    event.preventDefault();
    makeReport();
  };
  byId("cancel").onclick = () => running?.abort();
  byId("try-study").onclick = () => run(tryStudy);
}

export const makeReport = () => run(report);

async function run(work) {
  if (running) return;
  running = new AbortController();
  const sent = {};
  say("report-error", "");
  showButtons();
  try {
    await work(running.signal, sent);
  } catch (error) {
    if (!running.signal.aborted) {
      say("report-error", explained(error, sent.form));
      byId("report-error").scrollIntoView({ block: "nearest" });
    }
  }
  const wasCancelling = document.activeElement === byId("cancel");
  running = null;
  showButtons();
  if (wasCancelling) byId("make-report").focus({ preventScroll: true });
}

async function report(signal, sent) {
  const [began, before] = [performance.now(), edits];
  let share = 0;
  const showProgress = () => {
    const seconds = duration((performance.now() - began) / 1000);
    if (share < 1) byId("progress").value = share;
    else byId("progress").removeAttribute("value");
    say("progress-text", share < 1 ? `Uploading: ${Math.floor(100 * share)}%` : `Analysing: ${seconds}`);
  };
  const ticking = setInterval(showProgress, 250);
  try {
    showProgress();
    sent.form = await reportForm();
    sent.form.set("format", "zip");
    const onProgress = (done) => (share = done);
    showReport(await upload("abide/report", sent.form, { signal, onProgress, as: "arrayBuffer" }));
    if (edits !== before) markOutdated();
  } finally {
    clearInterval(ticking);
  }
}

async function tryStudy(signal, sent) {
  byId("progress").removeAttribute("value");
  say("progress-text", "Simulating a study…");
  const { files } = await call("simulation/study", { signal });
  await choose(Object.entries(files).map(([path, text]) => ({ path, file: new File([text], path) })));
  await report(signal, sent);
}

function showButtons() {
  byId("make-report").disabled = Boolean(running) || !hasScans();
  // Simulated scans must not join a user's own.
  byId("try-study").disabled = Boolean(running) || !byId("chosen").hidden;
  byId("working").hidden = !running;
}
