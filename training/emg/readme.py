"""The README of a decoder's checkpoint."""

from collections.abc import Mapping
from typing import Any

from models.emg.decoders.loading import DecoderModel


def decoder_readme(model: DecoderModel, metrics: Mapping[str, Any]) -> str:
    layout = model.layout
    recordings = [entry for entry in model.training.get("recordings", []) if "stage" not in entry]
    minutes = sum(recording["bins"] for recording in recordings) * layout.bin_size_s / 60
    data = f"{len(recordings)} recording(s), {minutes:.0f} minutes" if recordings else "not known"
    if origin := model.training.get("from"):
        data += f", going on from the weights {origin}"
    figures = "".join(
        f"| {name} | {value:.5g} |\n" for name, value in metrics.items() if isinstance(value, int | float)
    )
    credit = "The architecture is Jaeguk Shin's CortexFM (MIT).\n" if model.kind == "cortexfm" else ""
    return f"""---
library_name: cortexserve
tags: [neuroscience, brain-computer-interface, emg]
---

# {model.kind}: spikes to EMG

For research only. It has not been validated for clinical or assistive use.
{credit}
| | |
|---|---|
| Parameters | {sum(weight.numel() for weight in model.network.parameters()):,} |
| Input | spike counts of {layout.units} units in bins of {layout.bin_size_s * 1000:g} ms |
| Output | {", ".join(layout.muscles)} |
| Recipe | {model.training.get("recipe", "not known")} |
| Training data | {data} |
{figures}
It fits the electrodes that it was trained on, and needs a short calibration each day.
Validation figures chose the weights, so they are optimistic: score it with `python -m training.evaluate`.

    cortexserve serve --decoder FOLDER_OR_HF_NAME
"""
