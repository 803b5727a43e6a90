// The files that a user picks or drops, as `{ path, file }`.
//
// The service reads every file that it is sent. So what the command passes over in a folder is left out here,
// where it also saves the upload. A test keeps these lists equal to the reader's.

const EXTENSIONS = [
  ".csv",
  ".tsv",
  ".txt",
  ".1d",
  ".dat",
  ".xlsx",
  ".npy",
  ".npz",
  ".mat",
  ".nii.gz",
  ".nii",
];
const SKIPPED_FOLDERS = [
  "anat",
  "atlases",
  "code",
  "dwi",
  "figures",
  "fmap",
  "log",
  "logs",
  "sourcedata",
  "__MACOSX",
];

export const picked = (input) =>
  [...input.files].map((file) => ({ path: file.webkitRelativePath || file.name, file }));

export async function dropped({ items }) {
  const sources = [...items].filter((item) => item.kind === "file");
  // The items are gone once the event has ended, so all are taken before anything is awaited.
  const found = sources.map((item) => {
    const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
    return entry?.isDirectory ? walk(entry) : { path: file.name, file };
  });
  return (await Promise.all(found)).flat();
}

async function walk(entry) {
  if (entry.isFile) return { path: entry.fullPath.slice(1), file: await new Promise(entry.file.bind(entry)) };
  const reader = entry.createReader();
  const entries = [];
  // Each call gives only some of the entries.
  for (let more; (more = await new Promise(reader.readEntries.bind(reader))).length;) entries.push(...more);
  return (await Promise.all(entries.map(walk))).flat();
}

/** Those worth sending: all that were chosen one by one, and a folder's data and sidecars. */
export function worthSending(files) {
  const runOf = (path) => path.replace(/_(space|seg|atlas)-[^/]*$/, "");
  const parcellated = new Set(
    files.filter(({ path }) => path.endsWith("_relmat.tsv")).map(({ path }) => runOf(path)),
  );
  return files.filter(({ path }) => {
    const inside = path.split("/").slice(1);
    if (!inside.length) return true;
    if (inside.some((name) => /^(\.|~\$)/.test(name) || SKIPPED_FOLDERS.includes(name))) return false;
    // The reader prefers a run's matrix to its images, which are most of a pipeline folder's size.
    if (/\.nii(\.gz)?$/.test(path) && parcellated.has(runOf(path))) return false;
    return [...EXTENSIONS, ".json"].some((extension) => path.toLowerCase().endsWith(extension));
  });
}
