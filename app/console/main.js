// The address picks what is shown: #decoding, #decoding/SESSION or #connectomes.

import { offerFiles } from "./connectomes/files.js";
import { offerOptions } from "./connectomes/options.js";
import { offerReport } from "./connectomes/report.js";
import { makeReport, offerRun } from "./connectomes/run.js";
import { linkTo } from "./decoding/list.js";
import { offerSimulation } from "./decoding/simulation.js";
import { openDecoding } from "./decoding/tab.js";
import { byId } from "./dom.js";
import { watchService } from "./service.js";

let closeDecoding = null;

function route() {
  const [first, ...rest] = location.hash.slice(1).split("/").filter(Boolean);
  const tab = first === "connectomes" ? first : "decoding";
  for (const name of ["decoding", "connectomes"]) {
    byId(name).hidden = name !== tab;
    byId(`to-${name}`).ariaCurrent = name === tab ? "page" : "false";
  }
  closeDecoding?.();
  closeDecoding = null;
  if (tab === "decoding") {
    const chosen = rest.join("/");
    byId("to-decoding").href = chosen ? linkTo(chosen) : "#decoding";
    closeDecoding = openDecoding(chosen);
  }
}

addEventListener("hashchange", route);
route();
offerFiles();
offerOptions();
offerRun();
offerReport(makeReport);
offerSimulation((id) => (location.hash = linkTo(id)));
watchService();
