// Choosing a cohort's files and the reader's options.

import { byId, element, say } from "./dom.js";
import { dropped, picked, worthSending } from "./folders.js";
import { byName, count, size } from "./format.js";

// The service's limits. It refuses in mid-upload, which a browser may report as a lost connection.
const MOST_FILES = 5000;
const MOST_BYTES = 268435456;
const NAMES_SHOWN = 4;

const chosen = new Map();

export function offerFiles() {
  for (const kind of ["files", "folder"]) {
    const input = byId(kind);
    byId(`pick-${kind}`).onclick = () => input.click();
    input.onchange = () => {
      add(picked(input));
      input.value = "";
    };
  }
  byId("cohort").addEventListener("reset", () => {
    chosen.clear();
    add([]);
  });
  // A file that misses the box would otherwise replace the page. File inputs take their own drops.
  const onDrag = (event) => {
    if (event.target.type === "file" || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("drop").classList.toggle("over", event.type === "dragover");
    if (event.type !== "drop") return;
    location.hash = "#connectomes";
    dropped(event.dataTransfer).then(add, (error) =>
      say("report-error", `The folder cannot be read. ${error.message}`),
    );
  };
  for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, onDrag);
}

function add(files) {
  const wanted = worthSending(files);
  // Two folders may each hold a file of one name, so a name alone does not make a repeat.
  for (const entry of wanted) chosen.set(`${entry.path} ${identity(entry.file)}`, entry);
  const paths = inOrder().map(({ path }) => path);
  const lines = paths.slice(0, NAMES_SHOWN);
  if (paths.length > NAMES_SHOWN) lines.push(`and ${paths.length - NAMES_SHOWN} more`);
  byId("chosen").hidden = byId("make-report").disabled = !paths.length;
  byId("chosen-names").replaceChildren(...lines.map((line) => element("li", { title: line }, line)));
  say("chosen-count", `${count(paths.length, "file")}, ${size(bytesOf(inOrder().map(({ file }) => file)))}`);
  say(
    "passed-over",
    wanted.length < files.length
      ? `Left out ${count(files.length - wanted.length, "file")} that the reader would pass over.`
      : "",
  );
}

const identity = (file) => `${file.name} ${file.size} ${file.lastModified}`;
const bytesOf = (files) => files.reduce((total, file) => total + file.size, 0);
const inOrder = () => [...chosen.values()].sort((a, b) => byName(a.path, b.path));

/** The request's body. Throws if it is past the service's limits. */
export function cohortForm() {
  const form = new FormData(byId("cohort"));
  // The table and the atlas often lie in the folder of scans, and are not scans.
  const others = [form.get("phenotype"), form.get("atlas_image")].map(identity);
  for (const { path, file } of inOrder())
    if (!others.includes(identity(file))) form.append("files", file, path);
  const files = [...form.values()].filter((value) => value instanceof File);
  if (files.length > MOST_FILES || bytesOf(files) > MOST_BYTES) {
    throw new Error(
      `An upload holds at most ${count(MOST_FILES, "file")} and ${size(MOST_BYTES)}. ` +
        "Choose fewer, or run cortexserve cohort on the folder.",
    );
  }
  return form;
}
