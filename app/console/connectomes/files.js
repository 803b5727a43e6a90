// The files that a user has chosen: scans, and at most one each of a table, an atlas and a list to exclude.

import { byId, element, say } from "../dom.js";
import { byName, count, size } from "../format.js";
import { dropped, picked, worthSending } from "./folders.js";

// The service's limits. It refuses in mid-upload, which a browser may report as a lost connection.
const MOST_FILES = 5000;
const MOST_BYTES = 268435456;
const ROLES = { phenotype: "table", atlas_image: "atlas", exclude: "to exclude" };

/** Each is `{ field, path, file }`, where `field` is its place in the form. */
let chosen = [];

export const hasScans = () => chosen.some(({ field }) => field === "files");

/** Every change is announced to the form as the event `files`. */
export function offerFiles() {
  for (const input of byId("cohort").querySelectorAll("input[type=file]")) {
    byId(`pick-${input.id}`).onclick = () => input.click();
    input.onchange = () => {
      choose(picked(input), input.id in ROLES ? input.id : "files");
      // Or the same file, once repaired, could not be chosen again.
      input.value = "";
    };
  }
  byId("cohort").addEventListener("reset", () => keep([]));
  // A file that misses the box would otherwise replace the page.
  const onDrag = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("drop").classList.toggle("over", event.type === "dragover");
    if (event.type !== "drop") return;
    location.hash = "#connectomes";
    dropped(event.dataTransfer).then(choose, (error) =>
      say("files-note", `The folder cannot be read. ${error.message}`),
    );
  };
  for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, onDrag);
}

/** Add files, each `{ path, file }`. One that was chosen before takes the place of its earlier self. */
export async function choose(files, field = "files") {
  const wanted = field === "files" ? worthSending(files) : files;
  const byPath = new Map(wanted.map(({ path, file }) => [path, file]));
  // Two folders may each hold a file of one name, so a name alone does not make a repeat.
  const isReplaced = async ({ path, file }) =>
    byPath.has(path) && (identity(file) === identity(byPath.get(path)) || !(await isReadable(file)));
  const replaced = new Set();
  for (const entry of chosen)
    if (entry.field === field && (field in ROLES || (await isReplaced(entry)))) replaced.add(entry);
  keep([...chosen.filter((entry) => !replaced.has(entry)), ...wanted.map((entry) => ({ ...entry, field }))]);
  const others = files.length - wanted.length;
  say("files-note", others ? `Left out ${count(others, "file")} that the reader would pass over.` : "");
}

function keep(entries) {
  const rank = ({ field }) => (field in ROLES ? 0 : 1);
  chosen = entries.toSorted((a, b) => rank(a) - rank(b) || byName(a.path, b.path));
  byId("chosen").hidden = !chosen.length;
  byId("chosen-names").replaceChildren(...chosen.map(row));
  say("chosen-count", `${count(chosen.length, "file")}, ${size(bytesOf(chosen))}`);
  say("files-note", "");
  byId("cohort").dispatchEvent(new Event("files"));
}

function row(entry, place) {
  const onclick = () => {
    keep(chosen.filter((other) => other !== entry));
    const neighbour = byId("chosen-names").children[Math.min(place, chosen.length - 1)];
    (neighbour?.lastChild ?? byId("pick-files")).focus();
  };
  return element(
    "li",
    {},
    element("span", { title: entry.path }, entry.path),
    element("i", {}, ROLES[entry.field] ?? ""),
    element("button", { type: "button", ariaLabel: `Remove ${entry.path}`, onclick }, "×"),
  );
}

const identity = (file) => `${file.name} ${file.size} ${file.lastModified}`;
const bytesOf = (entries) => entries.reduce((total, { file }) => total + file.size, 0);

/** A browser refuses to read a file that has changed since it was chosen. */
const isReadable = (file) =>
  file
    .slice(0, 1)
    .arrayBuffer()
    .then(
      () => true,
      () => false,
    );

/** A form of the files for these `fields`. Throws if it could not be sent. */
export async function formOf(...fields) {
  // The table and the atlas often lie in the folder of scans, and are not scans.
  const others = chosen.filter(({ field }) => field in ROLES).map(({ file }) => identity(file));
  const sent = chosen.filter(
    ({ field, file }) => fields.includes(field) && (field in ROLES || !others.includes(identity(file))),
  );
  if (sent.length > MOST_FILES || bytesOf(sent) > MOST_BYTES) {
    throw new Error(
      `An upload holds at most ${count(MOST_FILES, "file")} and ${size(MOST_BYTES)}. ` +
        "Choose fewer, or run cortexserve cohort on the folder.",
    );
  }
  const readable = await Promise.all(sent.map(({ file }) => isReadable(file)));
  const changed = sent[readable.indexOf(false)];
  if (changed) throw new Error(`${changed.path} has changed or moved since you chose it. Choose it again.`);
  const form = new FormData();
  for (const { field, path, file } of sent) form.append(field, file, path);
  return form;
}
