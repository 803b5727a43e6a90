"""Training `cortex` on one set of subjects."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor, nn
from torch.nn import functional

from cortexserve.cohort import Cohort
from models.connectome.cortex.model import CortexModel
from models.connectome.cortex.network import Cortex, CortexConfig
from models.connectome.covariates import code, terms_of
from models.connectome.fitting.components import principal_components
from models.connectome.fitting.offsets import fit_offsets, remove_offsets
from models.connectome.fitting.sample import Sample
from models.connectome.fitting.score import fit_adjustments
from models.connectome.fitting.splits import hold_out
from models.connectome.networks import fill_edges
from models.connectome.qc import prepare
from models.connectome.qc.likeness import fit_recognition
from models.connectome.qc.reference import fit_reference
from models.connectome.qc.review import WIDTHS, fit_review
from models.connectome.tangent.fit import FEWEST_PER_LABEL, control_centre, fit_tangent, mean_edges
from models.connectome.target import AUTISM, Target
from training.abide.recipes import Recipe
from training.abide.teacher import resampled_lessons, start_linear
from training.core.loop import Job, train


class Objective(nn.Module):
    """The card's joint loss on the rows that a batch names. A NaN target is an unlabelled subject.

    A `continuous` target is standardised, and its squared error takes the place of the cross-entropy.
    """

    inputs: Tensor
    targets: Tensor

    def __init__(
        self,
        network: Cortex,
        inputs: Tensor,
        targets: Tensor,
        reconstruction_weight: float,
        continuous: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.reconstruction_weight = network, reconstruction_weight
        self.error = functional.mse_loss if continuous else functional.binary_cross_entropy_with_logits
        self.register_buffer("inputs", inputs, persistent=False)
        self.register_buffer("targets", targets, persistent=False)

    def forward(self, rows: Tensor) -> dict[str, Tensor]:
        inputs, targets = self.inputs[rows], self.targets[rows]
        _, reconstructions, logits = self.network(inputs)
        labelled = targets.isfinite().float()
        each = self.error(logits.float(), targets.nan_to_num(), reduction="none")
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
    target: Target = AUTISM,
    covariates: Sequence[str] = (),
    out: Path | None = None,
    resume: bool = False,
    save: Callable[[CortexModel], None] = lambda model: None,
) -> CortexModel:
    """Train on `cohort` less an inner split, which chooses the step and gives the QC reference.

    With `out`, `save` is given the best model so far, now and then and at the end. `model.metrics` holds
    the inner split's figures.
    """
    fitted, inner = hold_out(target.labelled(cohort), recipe.inner_share)
    torch.manual_seed(seed)
    with device:
        network = Cortex(sizes)
    people = Sample.of(fitted, target)
    model, objective, statistics = _begin(network, people, covariates, recipe, offsets, seed)
    features, missing = prepare(model, inner.vectors)
    raw_edges = features[:, 0].copy()
    remove_offsets(features, inner.sites, model.sites)
    mean, truth = mean_edges(fitted.vectors), target.values(inner)

    def validate() -> dict[str, float]:
        output = model.run(features)
        error = float(np.square(output.reconstructions - features[:, 0]).mean())
        labelled = ~np.isnan(truth)
        if output.logits is None or not labelled.any():
            return {"score": -error, "reconstruction_mse": error}
        reconstruction_loss = recipe.reconstruction_weight * error / (model.scale or 1) ** 2
        if not target.groups:
            missed = float(np.square(model.adjust(output.logits, inner) - truth)[labelled].mean())
            loss = missed / model.units[0] ** 2 + reconstruction_loss
            return {"score": -loss, "mse": missed, "reconstruction_mse": error}
        margins = (output.logits * (2 * truth - 1))[labelled]
        accuracy, log_loss = float((margins > 0).mean()), float(np.logaddexp(0, -margins).mean())
        score = -(log_loss + reconstruction_loss) if recipe.teacher else accuracy
        return {"score": score, "accuracy": accuracy, "log_loss": log_loss, "reconstruction_mse": error}

    def finish(metrics: dict[str, float]) -> CortexModel:
        residuals = np.where(missing, np.nan, features[:, 0] - model.run(features).reconstructions)
        model.reference = fit_reference(mean, raw_edges, residuals, inner.n_timepoints) | statistics
        model.reference |= fit_recognition(model, cohort)
        # The teacher's slopes hold for a network that follows it.
        if model.covariates and not recipe.teacher:
            known = prepare(model, fitted.vectors)[0]
            remove_offsets(known, fitted.sites, model.sites)
            logits = np.asarray(model.run(known).logits)
            fit_adjustments(model, logits, people, model.covariates, offsets != "none")
        model.metrics = metrics
        return model

    def save_if_better(metrics: dict[str, float]) -> None:
        if metrics != model.metrics:  # the weights are 0.9 GB, so the same ones are not written twice
            save(finish(metrics))

    def sample(random: np.random.Generator, size: int) -> list[Tensor]:
        rows = len(objective.inputs)
        return [torch.from_numpy(random.choice(rows, size, replace=size > rows))]

    heads = list(nn.ModuleList([network.encoder, network.classifier, network.reconstructor]).parameters())
    backbone = [weight for weight in network.parameters() if not any(weight is other for other in heads)]
    groups = [{"params": backbone, "lr": recipe.backbone_rate}, {"params": heads, "lr": recipe.head_rate}]
    job = Job(objective, groups, sample, validate, save_if_better)
    best = train(job, recipe.schedule(len(fitted)), seed=seed, out=out, resume=resume)
    network.zero_grad()
    return finish(best)


def _begin(
    network: Cortex, sample: Sample, covariates: Sequence[str], recipe: Recipe, offsets: str, seed: int
) -> tuple[CortexModel, Objective, dict[str, np.ndarray]]:
    """The untrained model with its site offsets, what it trains on, and its part of the QC reference."""
    cohort, target, atlas = sample.cohort, sample.target, sample.cohort.atlas
    scored, terms = sample.support() >= FEWEST_PER_LABEL, terms_of(cohort, covariates)
    raw_edges = fill_edges(cohort.vectors, mean_edges(cohort.vectors), atlas)
    features = raw_edges[:, None].copy()
    sites = fit_offsets(features, cohort, offsets, recipe.teacher, code(cohort, terms))
    remove_offsets(features, cohort.sites, sites)
    centre, edges, targets = features.mean(axis=0), features[:, 0], target.values(cohort)
    scale = max(float((features - centre).std()), 1e-3) if recipe.teacher else 0.0
    model = CortexModel(atlas, centre, network, scale, scored)
    model.sites = sites
    if scored:
        fit_adjustments(model, np.zeros(len(cohort)), sample, terms, offsets != "none")
    if scored and not target.groups:
        model.units = (float(sample.values.std()), float(sample.values.mean()))
        # The network learns what is left once `adjust` has given each site its own mean and spread.
        shifts, ends = (model.adjust(np.full(len(cohort), output), cohort) for output in (0.0, 1.0))
        targets = ((targets - shifts) / np.maximum(ends - shifts, 1e-3) - model.units[1]) / model.units[0]
    review = fit_review(raw_edges, cohort.n_timepoints, principal_components(edges - centre, max(WIDTHS)))
    if recipe.teacher:
        width = network.config.embedding
        teacher = fit_tangent(cohort, offsets, seed, width, target=target, covariates=covariates)
        model.covariates = teacher.covariates
        random = np.random.default_rng(seed)
        edges, logits = resampled_lessons(teacher, raw_edges, cohort.sites, recipe.synthetic, random)
        logits = (logits - model.units[1]) / model.units[0]
        start_linear(network, teacher, (edges - centre) / scale, logits)
        targets = expit(logits) if target.groups else logits
    objective = Objective(
        network,
        model.standardise(torch.tensor(edges, device=model.device)),
        torch.tensor(np.where(scored, targets, np.nan), dtype=torch.float32, device=model.device),
        recipe.reconstruction_weight,
        continuous=not target.groups,
    )
    return model, objective, review | control_centre(features, cohort.labels)
