"""The edges behind a score, by integrated gradients."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cortexserve.atlas import edge_parcels
from cortexserve.cohort import Cohort
from cortexserve.errors import InputError
from models.connectome.base import Arrays, ConnectomeModel
from models.connectome.fitting.offsets import remove_offsets
from models.connectome.fitting.splits import slices
from models.connectome.qc import prepare

MOST_STEPS = 512


@dataclass(frozen=True)
class Explanation:
    """Attributions are in log-odds, from the training subjects' mean, and averaged over the subjects.

    `edges` gives the top ones by mean absolute attribution, with the fields of `wire.connectomes.Edge`.
    `completeness_error` is the worst subject's gap between its attributions' sum and its `logit_change`.
    `attributions`, `importances` and `directions` cover all edges. In a group like the training subjects,
    the mean attribution is near 0 whatever the edge does, and only `directions` gives its sign.
    """

    subjects: int
    edges: list[dict[str, Any]]
    logit_change: float
    completeness_error: float
    attributions: np.ndarray
    importances: np.ndarray
    directions: np.ndarray


def explain(
    model: ConnectomeModel,
    cohort: Cohort,
    sites: Mapping[str, Arrays] | None = None,
    top: int = 20,
    steps: int | None = None,
) -> Explanation:
    """Explain one subject, or a group. Memory depends on neither the number of subjects nor of steps.

    The path runs in the model's feature space, after site offsets: for `tangent`, an edge is the tangent
    coordinate of that pair of parcels.
    """
    steps = model.explain_steps if steps is None else steps
    if not 2 <= steps <= MOST_STEPS:
        raise InputError(f"Explain in 2 to {MOST_STEPS} steps.")
    count, atlas, known = len(cohort), model.atlas, {**model.sites, **(sites or {})}
    if not count or top < 1:
        raise InputError("Explain at least one subject and one edge.")
    signed, absolute, direction = np.zeros((3, atlas.n_edges))
    change = error = 0.0
    for rows in slices(count, max(1, model.explain_batch // steps)):
        features, _ = prepare(model, cohort.vectors[rows])
        remove_offsets(features, cohort.sites[rows], known)
        attributions, changes = _integrate(model, features, steps)
        by_edge = attributions.sum(axis=1)
        signed += by_edge.sum(axis=0)
        absolute += np.abs(by_edge).sum(axis=0)
        direction += (attributions * (features - model.centre)).sum(axis=(0, 1))
        change += float(changes.sum())
        error = max(error, float(np.abs(by_edge.sum(axis=1) - changes).max()))
    signed, absolute = signed / count, absolute / count
    ends = np.column_stack(edge_parcels(atlas.n_parcels))
    edges = [
        {
            "edge": int(edge),
            "parcels": [atlas.parcels[parcel] for parcel in ends[edge]],
            "networks": [atlas.networks[parcel] for parcel in ends[edge]],
            "attribution": float(signed[edge]),
            "importance": float(absolute[edge]),
            "direction": 1 if direction[edge] >= 0 else -1,
        }
        for edge in np.argsort(-absolute)[:top]
    ]
    return Explanation(count, edges, change / count, error, signed, absolute, np.where(direction >= 0, 1, -1))


@torch.inference_mode(False)
def _integrate(model: ConnectomeModel, features: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Attributions shaped like `features`, and each subject's log-odds minus the baseline's."""
    if (gradient := model.gradient) is not None:  # The integral of a constant needs no steps.
        exact = (features - model.centre) * gradient
        return exact, exact.sum(axis=(1, 2))
    inputs, baseline = (torch.tensor(array, device=model.device) for array in (features, model.centre[None]))
    with torch.no_grad():
        change = model.logits(inputs) - model.logits(baseline)
    from captum.attr import IntegratedGradients

    attributions = IntegratedGradients(model.logits).attribute(
        inputs, baseline, n_steps=steps, internal_batch_size=model.explain_batch
    )
    return attributions.detach().cpu().numpy(), change.cpu().numpy()
