// Whether the service answers, and which models it serves.

import { look } from "./api.js";
import { byId, element, say, showStates } from "./dom.js";
import { milliseconds, sentences } from "./format.js";
import { poll } from "./poll.js";

const EVERY_MS = 2000;

export function watchService() {
  let shown;
  poll(async () => {
    const answer = await look("models").catch((error) => error);
    const failed = answer instanceof Error;
    showStates(byId("connection"), [failed ? ["Not connected", "bad"] : ["Connected", "good"]]);
    if (!failed) dispatchEvent(new Event("connected"));
    say("service-error", failed ? `${answer.message} This page keeps trying.` : "");
    if (!failed && shown !== JSON.stringify(answer)) {
      shown = JSON.stringify(answer);
      showModels(answer);
    }
    return EVERY_MS;
  });
}

function showModels({ version, decoders, connectome }) {
  const [choice, names] = [byId("decoder-name"), Object.keys(decoders)];
  const earlier = choice.value;
  choice.replaceChildren(...names.map((name) => new Option(name, name, false, name === earlier)));
  choice.hidden = names.length < 2;
  (choice.onchange = () => showDecoder(decoders[choice.value]))();
  say("version", `cortexserve ${version}`);
  say("too-slow", sentences(...Object.values(decoders).map(({ warning }) => warning)));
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

function showDecoder(decoder) {
  showFacts("decoder", {
    Model: decoder.model,
    Device: decoder.device,
    Parameters: decoder.parameters,
    Units: decoder.units,
    Muscles: decoder.muscles?.length,
    "Bin size": decoder.bin_size_s && milliseconds(decoder.bin_size_s * 1000),
    "Time per bin": milliseconds(decoder.step_ms),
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
