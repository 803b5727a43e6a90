"""Training `cortex` on one set of subjects."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor, nn
from torch.nn import functional

from cortexserve.atlas import atlas_for, parcel_count
from cortexserve.cohort import Cohort
from models.connectome.cortex.model import CortexModel
from models.connectome.cortex.network import Cortex, CortexConfig
from models.connectome.fitting.components import principal_components
from models.connectome.fitting.offsets import fit_offsets, remove_offsets
from models.connectome.fitting.splits import hold_out, rarer_label_count
from models.connectome.networks import fill_edges
from models.connectome.qc import fit_recognition, prepare
from models.connectome.qc.reference import fit_reference
from models.connectome.qc.review import WIDTHS, fit_review
from models.connectome.tangent.fit import FEWEST_PER_LABEL, control_centre, fit_tangent, mean_edges
from training.abide.recipes import Recipe
from training.abide.teacher import resampled_lessons, start_linear
from training.core.loop import Job, train


class Objective(nn.Module):
    """The card's joint loss on the rows that a batch names. A NaN target is an unlabelled subject."""

    inputs: Tensor
    targets: Tensor

    def __init__(
        self, network: Cortex, inputs: Tensor, targets: Tensor, reconstruction_weight: float
    ) -> None:
        super().__init__()
        self.network, self.reconstruction_weight = network, reconstruction_weight
        self.register_buffer("inputs", inputs, persistent=False)
        self.register_buffer("targets", targets, persistent=False)

    def forward(self, rows: Tensor) -> dict[str, Tensor]:
        inputs, targets = self.inputs[rows], self.targets[rows]
        _, reconstructions, logits = self.network(inputs)
        labelled = targets.isfinite().float()
        each = functional.binary_cross_entropy_with_logits(
            logits.float(), targets.nan_to_num(), reduction="none"
        )
        classification = (each * labelled).sum() / labelled.sum().clamp(min=1)
        reconstruction = functional.mse_loss(reconstructions.float(), inputs)
        return {
            "loss": classification + self.reconstruction_weight * reconstruction,
            "classification": classification,
            "reconstruction": reconstruction,
        }


def fit_cortex(
    cohort: Cohort,
    sizes: CortexConfig,
    recipe: Recipe,
    device: torch.device,
    *,
    offsets: str = "all",
    seed: int = 0,
    out: Path | None = None,
    resume: bool = False,
    save: Callable[[CortexModel], None] = lambda model: None,
) -> CortexModel:
    """Train on `cohort` less an inner split, which chooses the step and gives the QC reference.

    With `out`, `save` is given the best model so far, now and then and at the end. `model.metrics` holds
    the inner split's figures.
    """
    fitted, inner = hold_out(cohort, recipe.inner_share)
    torch.manual_seed(seed)
    with device:
        network = Cortex(sizes)
    model, objective, statistics = _begin(network, fitted, recipe, offsets, seed)
    features, missing = prepare(model, inner.vectors)
    raw_edges = features[:, 0].copy()
    remove_offsets(features, inner.sites, model.sites)
    mean = mean_edges(fitted.vectors)

    def validate() -> dict[str, float]:
        output = model.run(features)
        error = float(np.square(output.reconstructions - features[:, 0]).mean())
        labelled = ~np.isnan(inner.labels)
        if output.logits is None or not labelled.any():
            return {"score": -error, "reconstruction_mse": error}
        margins = (output.logits * (2 * inner.labels - 1))[labelled]
        accuracy, log_loss = float((margins > 0).mean()), float(np.logaddexp(0, -margins).mean())
        joint_loss = log_loss + recipe.reconstruction_weight * error / (model.scale or 1) ** 2
        score = -joint_loss if recipe.teacher else accuracy
        return {"score": score, "accuracy": accuracy, "log_loss": log_loss, "reconstruction_mse": error}

    def finish(metrics: dict[str, float]) -> CortexModel:
        residuals = np.where(missing, np.nan, features[:, 0] - model.run(features).reconstructions)
        model.reference = fit_reference(mean, raw_edges, residuals, inner.n_timepoints) | statistics
        model.reference |= fit_recognition(model, cohort)
        model.metrics = metrics
        return model

    def save_if_better(metrics: dict[str, float]) -> None:
        if metrics != model.metrics:  # the weights are 0.9 GB, so the same ones are not written twice
            save(finish(metrics))

    def sample(random: np.random.Generator, size: int) -> list[Tensor]:
        rows = len(objective.inputs)
        return [torch.from_numpy(random.choice(rows, size, replace=size > rows))]

    heads = [
        w for head in (network.encoder, network.classifier, network.reconstructor) for w in head.parameters()
    ]
    backbone = [weight for weight in network.parameters() if not any(weight is other for other in heads)]
    groups = [{"params": backbone, "lr": recipe.backbone_rate}, {"params": heads, "lr": recipe.head_rate}]
    job = Job(objective, groups, sample, validate, save_if_better)
    best = train(job, recipe.schedule(len(fitted)), seed=seed, out=out, resume=resume)
    network.zero_grad()
    return finish(best)


def _begin(
    network: Cortex, cohort: Cohort, recipe: Recipe, offsets: str, seed: int
) -> tuple[CortexModel, Objective, dict[str, np.ndarray]]:
    """The untrained model with its site offsets, what it trains on, and its part of the QC reference."""
    atlas = atlas_for(parcel_count(cohort.vectors.shape[1]))
    scored = rarer_label_count(cohort) >= FEWEST_PER_LABEL
    raw_edges = fill_edges(cohort.vectors, mean_edges(cohort.vectors), atlas)
    features = raw_edges[:, None].copy()
    sites = fit_offsets(features, cohort, offsets, shrink=recipe.teacher)
    remove_offsets(features, cohort.sites, sites)
    centre, edges, targets = features.mean(axis=0), features[:, 0], cohort.labels
    scale = max(float((features - centre).std()), 1e-3) if recipe.teacher else 0.0
    model = CortexModel(atlas, centre, network, scale, scored)
    model.sites = sites
    review = fit_review(raw_edges, cohort.n_timepoints, principal_components(edges - centre, max(WIDTHS)))
    if recipe.teacher:
        teacher = fit_tangent(cohort, offsets, seed, network.config.embedding)
        random = np.random.default_rng(seed)
        edges, logits = resampled_lessons(teacher, raw_edges, cohort.sites, recipe.synthetic, random)
        start_linear(network, teacher, (edges - centre) / scale, logits)
        targets = expit(logits)
    objective = Objective(
        network,
        model.standardise(torch.tensor(edges, device=model.device)),
        torch.tensor(np.where(scored, targets, np.nan), dtype=torch.float32, device=model.device),
        recipe.reconstruction_weight,
    )
    return model, objective, review | control_centre(features, cohort.labels)
