// The address picks what is shown: #decoding, #decoding/SESSION or #connectomes.

import { offerFiles } from "./cohort-form.js";
import { openDecoding } from "./decoding.js";
import { byId } from "./dom.js";
import { offerReport } from "./report.js";
import { watchService } from "./service.js";
import { linkTo } from "./session-list.js";
import { offerSimulation } from "./simulation.js";

let closeDecoding = null;

function route() {
  const tab = location.hash === "#connectomes" ? "connectomes" : "decoding";
  for (const name of ["decoding", "connectomes"]) {
    byId(name).hidden = name !== tab;
    byId(`to-${name}`).ariaCurrent = name === tab ? "page" : "false";
  }
  closeDecoding?.();
  closeDecoding = null;
  if (tab === "decoding") {
    const chosen = location.hash.match(/^#decoding\/([\w.-]+)$/)?.[1];
    byId("to-decoding").href = chosen ? linkTo(chosen) : "#decoding";
    closeDecoding = openDecoding(chosen);
  }
}

addEventListener("hashchange", route);
route();
watchService();
offerFiles();
offerReport();
offerSimulation((id) => (location.hash = linkTo(id)));
