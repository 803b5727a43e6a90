// Whether the service answers, and which models it serves.

import { look } from "./api.js";
import { byId, element, say, showState } from "./dom.js";
import { milliseconds } from "./format.js";
import { poll } from "./poll.js";

const EVERY_MS = 2000;

export function watchService() {
  let shown;
  poll(async () => {
    const answer = await look("models").catch((error) => error);
    const failed = answer instanceof Error;
    showState(byId("connection"), failed ? "Not connected" : "Connected", failed ? "bad" : "good");
    say("service-error", failed ? `${answer.message} This page keeps trying.` : "");
    if (!failed && shown !== JSON.stringify(answer)) {
      shown = JSON.stringify(answer);
      showModels(answer);
    }
    return EVERY_MS;
  });
}

function showModels({ version, decoder, connectome }) {
  say("version", `cortexserve ${version}`);
  say("too-slow", decoder.warning);
  showFacts("decoder", {
    Model: decoder.name,
    Device: decoder.device,
    Parameters: decoder.parameters,
    Units: decoder.units,
    Muscles: decoder.muscles?.length,
    "Bin size": decoder.bin_size_s && milliseconds(decoder.bin_size_s * 1000),
    "Time per bin": milliseconds(decoder.step_ms),
    Calibration: decoder.needs_calibration ? "required" : "optional",
  });
  showFacts("connectome", {
    Model: connectome.name,
    Device: connectome.device,
    Parameters: connectome.parameters,
    Atlas: connectome.atlas,
    Parcels: connectome.parcels,
    "Embedding width": connectome.embedding_width,
    "Known sites": connectome.sites.length,
  });
}

function showFacts(id, facts) {
  const rows = Object.entries(facts).filter(([, value]) => value);
  byId(id).replaceChildren(
    ...rows.flatMap(([name, value]) => [
      element("dt", {}, name),
      element("dd", {}, value.toLocaleString("en")),
    ]),
  );
}
