"""A foreign Cortex as one of our checkpoints, once it has reconstructed the user's connectomes."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cortexserve.atlas import atlas_for, parcel_count
from cortexserve.cohort import read_cohort
from cortexserve.errors import CheckpointError, InputError
from models.connectome.base import NOTICE
from models.connectome.cortex.model import CortexModel
from models.connectome.cortex.network import Cortex, CortexConfig
from models.connectome.fitting.components import principal_components
from models.connectome.fitting.offsets import check_offsets, fit_offsets, remove_offsets
from models.connectome.fitting.splits import count_subjects
from models.connectome.loading import save_connectome_model
from models.connectome.networks import fill_edges
from models.connectome.qc.reference import fit_reference
from models.connectome.qc.review import WIDTHS, fit_review
from models.connectome.tangent.fit import control_centre, mean_edges
from training.abide.command import FEWEST_SUBJECTS
from training.core.options import override
from training.import_checkpoint.matching import Fill

# The card removes site means, and does not say whether it adds the overall mean back. `CortexModel` takes
# Fisher z at a scale of 0, and Fisher z less the mean connectome at 1.
INPUTS = {"fisher_z": 0.0, "residuals": 1.0}


def convert(
    fill: Fill, settings: Mapping[str, Any], options: Namespace, device: torch.device
) -> dict[str, Any]:
    """Write the checkpoint, and return its scores."""
    (sizes,) = override(settings, CortexConfig())
    cohort = read_cohort(options.data, options.phenotype)
    if count_subjects(cohort) < FEWEST_SUBJECTS:
        raise InputError(
            f"The check needs at least {FEWEST_SUBJECTS} different subjects.", "too_few_subjects"
        )
    check_offsets(cohort, options.offsets)
    atlas = atlas_for(parcel_count(cohort.vectors.shape[1]))
    with torch.device("meta"):
        network = Cortex(replace(sizes, edges=atlas.n_edges))
    origin = fill(network)
    network.to(device).eval().requires_grad_(False)

    mean = mean_edges(cohort.vectors)
    edges = fill_edges(cohort.vectors, mean, atlas)
    features = edges[:, None].copy()
    sites = fit_offsets(features, cohort, options.offsets, shrink=False)
    remove_offsets(features, cohort.sites, sites)
    centre = features.mean(axis=0)
    harmonised = np.where(np.isnan(cohort.vectors), np.nan, features[:, 0])

    models = {name: CortexModel(atlas, centre, network, scale) for name, scale in INPUTS.items()}
    outputs = {name: model.run(features) for name, model in models.items()}
    spread = np.nansum(np.square(harmonised - centre), dtype=float)
    scores = {
        name: float(1 - np.nansum(np.square(harmonised - output.reconstructions), dtype=float) / spread)
        for name, output in outputs.items()
        if np.isfinite(output.reconstructions).all() and spread
    }
    best = max(scores, key=scores.__getitem__, default=None)
    if best is None or scores[best] <= 0:
        figures = ", ".join(f"{score:.3f} on {name}" for name, score in scores.items()) or "undefined"
        raise CheckpointError(
            f"The model does not beat the mean connectome at reconstruction: R² is {figures}, and must be "
            "above 0. Nothing was written. Give connectomes of its atlas and preprocessing; check heads in "
            "--config, and any key map. Otherwise its forward pass is not the card's.",
            "failed_check",
        )
    model = models[best]
    model.sites = sites
    model.reference = fit_reference(
        mean, edges, harmonised - outputs[best].reconstructions, cohort.n_timepoints
    )
    components = principal_components(features[:, 0] - centre, max(WIDTHS))
    model.reference |= fit_review(edges, cohort.n_timepoints, components)
    model.reference |= control_centre(features, cohort.labels)
    check = {"reconstruction_r2": scores[best], "input": best, "scans": len(cohort)}
    if (logits := outputs[best].logits) is not None and (known := ~np.isnan(cohort.labels)).any():
        check["asd_accuracy"] = float(((logits > 0) == cohort.labels)[known].mean())
    save_connectome_model(options.out, model, {**check, "imported": origin}, _readme(check))
    return check


def _readme(check: Mapping[str, Any]) -> str:
    return f"""---
library_name: cortexserve
tags: [fmri, connectome, research]
---

# cortex, imported

{NOTICE}

Someone else trained these weights, and their licence applies; `metrics.json` names the file. On
{check["scans"]} scans, which may be among those it was trained on, the model reconstructs with an R² of
{check["reconstruction_r2"]:.3f} against their mean connectome. That does not vouch for its ASD score.

The mean connectome, site offsets and QC reference come from those scans, so that data's terms of use apply.
To serve the model, set `CORTEXSERVE_CONNECTOME` to this folder.
"""
