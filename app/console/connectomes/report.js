// A finished run: its report in a frame that may run nothing, and all its files to download.

import { byId, element } from "../dom.js";
import { count, size } from "../format.js";
import { choose } from "./files.js";

const TYPES = { html: "text/html", tsv: "text/tab-separated-values", json: "application/json" };

let urls = [];
let saved = true;

function urlOf(content, type) {
  urls.push(URL.createObjectURL(new Blob([content], { type })));
  return urls.at(-1);
}

/** `rerun` makes the report again from the form. */
export function offerReport(rerun) {
  // Nothing is stored, here or in the service, so leaving would lose it.
  addEventListener("beforeunload", (event) => saved || event.preventDefault());
  byId("downloads").addEventListener("click", ({ target }) => (saved ||= Boolean(target.closest("a"))));
  byId("leave-out").onclick = async ({ target: { file } }) => {
    await choose([{ path: file.name, file }], "exclude");
    rerun();
  };
}

export function showReport(zip) {
  const files = fflate.unzipSync(new Uint8Array(zip));
  urls.forEach(URL.revokeObjectURL);
  [urls, saved] = [[], false];
  const link = ([name, content]) =>
    element(
      "a",
      { href: urlOf(content, TYPES[name.split(".").at(-1)]), download: name, title: size(content.length) },
      name,
    );
  const loose = Object.entries(files).filter(([name]) => !name.includes("/"));
  byId("download-files").replaceChildren(...loose.map(link));
  byId("download").href = urlOf(zip, "application/zip");

  const rows = new TextDecoder().decode(files["exclude.tsv"]).split("\n");
  const suspects = rows.filter((row) => row.split("\t").includes("proposed")).length;
  Object.assign(byId("leave-out"), {
    hidden: !suspects,
    textContent: `Run again without the ${count(suspects, "scan")} that exclude.tsv proposes`,
    file: new File([files["exclude.tsv"]], "exclude.tsv"),
  });

  // Without its origin a frame cannot follow links within the report. Never add allow-scripts beside this.
  const [sandbox, src] = ["allow-same-origin", urlOf(files["report.html"], "text/html")];
  byId("report-frame").replaceChildren(element("iframe", { sandbox, title: "Cohort report", src }));
  byId("no-report").hidden = byId("outdated").hidden = true;
  byId("report").hidden = false;
  byId("report").scrollIntoView({ block: "nearest" });
}

/** An earlier report stays, but must not pass for the answer to the inputs beside it. */
export function markOutdated() {
  byId("outdated").hidden = false;
}
