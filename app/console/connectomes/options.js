// The options of a run. The target, its groups and the covariates are offered from the table's own columns.

import { upload } from "../api.js";
import { byId, element, say } from "../dom.js";
import { count } from "../format.js";
import { formOf, hasScans } from "./files.js";

// A folder's files and its table usually arrive together.
const SETTLE_MS = 300;
const READ_FILES = ["files", "phenotype", "atlas_image"];

let [columns, suggested] = [[], []];
let [reading, read] = [null, null];

const control = (name) => byId("cohort").elements[name];

export function offerOptions() {
  const reread = () => (read = readColumns());
  byId("cohort").addEventListener("files", reread);
  byId("reading").addEventListener("change", reread);
  control("target").onchange = () => showGroups();
}

function withFields(form, ...fieldsets) {
  for (const { name, value, type, checked } of fieldsets.flatMap((id) => [...byId(id).elements]))
    if (name && value && (type !== "checkbox" || checked)) form.append(name, value);
  return form;
}

/** All that a report needs. Throws if it could not be sent. */
export async function reportForm() {
  // The target that is shown must be that of these files.
  await read;
  const form = withFields(await formOf(...READ_FILES, "exclude"), "reading", "analysis");
  if (!byId("motion").checked) form.append("covariates", "none");
  return form;
}

async function readColumns() {
  reading?.abort();
  const { signal } = (reading = new AbortController());
  if (!hasScans()) return showColumns({ variables: [], targets: [] }, "");
  say("columns-note", "Reading the table…");
  try {
    await new Promise((resolve) => setTimeout(resolve, SETTLE_MS));
    const form = withFields(await formOf(...READ_FILES), "reading");
    const answer = await upload("abide/variables", form, { signal });
    showColumns(answer, answer.variables.length ? "" : "Add a table to choose what to predict.");
  } catch {
    // Making the report meets the same fault, and shows it.
    if (!signal.aborted) showColumns({ variables: [], targets: [] }, "The files could not be read yet.");
  }
}

function showColumns(answer, note) {
  const [target, ticked] = [control("target").value, new FormData(byId("cohort")).getAll("covariates")];
  const groups = [byId("case").value, byId("control").value];
  [columns, suggested] = [answer.variables, answer.targets];
  const names = columns.map(({ name }) => name);
  fill(control("target"), [["", "Autism, if the table has it"], ...names.map((name) => [name])]);
  control("target").value = names.includes(target) ? target : (suggested[0]?.name ?? "");
  const box = (value) =>
    element(
      "label",
      { className: "tick" },
      element("input", { type: "checkbox", name: "covariates", value, checked: ticked.includes(value) }),
      value,
    );
  byId("covariates").replaceChildren(...names.map(box));
  byId("column-names").replaceChildren(...names.map((name) => new Option(name)));
  say("columns-note", note);
  showGroups(control("target").value === target ? groups : undefined);
}

/** A column of a few values gives two groups to choose. A column of numbers may also be a measure. */
function showGroups(earlier) {
  const name = control("target").value;
  const { kind, values = {} } = columns.find((column) => column.name === name) ?? {};
  const words = Object.keys(values);
  const usual = suggested.find((target) => target.name === name)?.groups;
  const pair = earlier?.every((word) => word in values) ? earlier : (usual ?? (kind === "text" ? words : []));
  const choices = words.map((word) => [word, `${word} (${count(values[word], "scan")})`]);
  ["case", "control"].forEach((id, place) => {
    fill(byId(id), kind === "number" ? [["", "None: it is a measure"], ...choices] : choices);
    byId(id).value = pair[place] ?? "";
  });
  byId("groups").hidden = words.length < 2;
  for (const box of byId("covariates").elements ?? []) {
    box.parentElement.hidden = box.value === name;
    box.checked &&= box.value !== name;
  }
}

function fill(select, choices) {
  select.replaceChildren(...choices.map(([value, text = value]) => new Option(text, value)));
}

/** An error in the page's words. If an option settles it, that is opened and marked. */
export function explained({ message, text, option, value }, form) {
  for (const marked of document.querySelectorAll(".asked")) marked.classList.remove("asked");
  const label = document.querySelector(`[data-option="${CSS.escape(option ?? "")}"]`);
  if (label) {
    label.classList.add("asked");
    label.closest("details")?.setAttribute("open", "");
    const choices = [...label.querySelectorAll("option")].filter((choice) =>
      [value].flat().map(String).includes(choice.value),
    );
    const setting = choices.map((choice) => `“${choice.text}”`).join(" or ");
    message = `${text} “${label.firstChild.textContent.trim()}”${setting && ` as ${setting}`}.`;
  }
  // The service's errors never repeat the input, so they count the files instead of naming them.
  const [place, ...rest] = message.split(": ");
  const file = form?.getAll("files").find((_, index) => place === `File ${index + 1}`);
  return file ? [file.name, ...rest].join(": ") : message;
}
