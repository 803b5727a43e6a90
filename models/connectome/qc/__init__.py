"""Assessing subjects one by one: embedding, score, reconstruction error and named faults."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress

import numpy as np

from cortexserve.cohort import Cohort
from cortexserve.errors import InputError
from cortexserve.wire.flags import FLAGS, Severity, severity, why_withheld
from models.connectome.base import Arrays, ConnectomeModel
from models.connectome.fitting.offsets import remove_offsets
from models.connectome.fitting.splits import slices
from models.connectome.qc import faults, likeness, reference
from models.connectome.qc.digest import trained_on
from models.connectome.qc.faults import usable
from models.connectome.qc.review import review_scores

__all__ = ["FLAGS", "HIGH_ERROR", "Assessment", "assess", "prepare", "usable"]

HIGH_ERROR = 4.0
WORST_PARCELS = 5
FIRST_IN_REVIEW = 100.0  # Beyond any measured review score.
NO_TARGET = "no_target: This model was not trained to predict anything. Train one on a labelled cohort."


@dataclass
class Assessment:
    """One scan's results. Either `prediction` or `withheld`, which says why there is none, is None.

    `logit` is the output behind it, which only a broken scan lacks. `trained_on` is None where the model
    cannot tell. `faulty_parcels` names the parcels behind each parcel flag. `worst_parcels` gives each one's
    `parcel`, `network`, `mse` and `z`, worst first. `reconstruction` is in the input's terms, site offset
    included.
    """

    id: str
    embedding: np.ndarray
    prediction: float | None
    withheld: str | None
    asd_score: float | None
    logit: float | None
    trained_on: bool | None
    reconstruction_mse: float
    z: float | None
    review_score: float | None
    flags: list[str]
    faulty_parcels: dict[str, list[str]]
    worst_parcels: list[dict[str, str | float | None]]
    reconstruction: np.ndarray | None = None

    @property
    def severity(self) -> Severity | None:
        return severity(self.flags)

    @property
    def usable(self) -> bool:
        return self.severity != "broken"


def assess(
    model: ConnectomeModel,
    cohort: Cohort,
    sites: Mapping[str, Arrays] | None = None,
    reconstructions: bool = False,
) -> list[Assessment]:
    """Each result depends on that scan alone, so a cohort may be sent in slices.

    `sites` are those from `estimate_site`; one takes the place of a training site of the same name.
    """
    known = {**model.sites, **(sites or {})}
    parts = (cohort.take(rows) for rows in slices(len(cohort)))
    return [result for part in parts for result in _assess(model, part, known, reconstructions)]


def prepare(model: ConnectomeModel, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The features before any site offset, and a mask of the edges that were filled in."""
    if vectors.shape[1] != model.atlas.n_edges:
        raise InputError(
            f"These connectomes have {vectors.shape[1]:,} edges, but the model's atlas, {model.atlas.name}, "
            f"has {model.atlas.n_edges:,}. Use that atlas, or train a model on yours.",
            "wrong_shape",
        )
    features = np.empty((len(vectors), *model.centre.shape), np.float32)
    missing = np.empty(vectors.shape, bool)
    for rows in slices(len(vectors)):
        usable = faults.without_flat_parcels(vectors[rows])
        features[rows], missing[rows] = model.features(usable), np.isnan(usable)
    return features, missing


def _assess(
    model: ConnectomeModel, cohort: Cohort, sites: Mapping[str, Arrays], reconstructions: bool
) -> list[Assessment]:
    features, missing = prepare(model, cohort.vectors)
    edges = features[:, 0].copy()
    remove_offsets(features, cohort.sites, sites)
    output = model.run(features)
    logits = None if output.logits is None else model.adjust(output.logits, cohort)
    found = _find_faults(model, cohort, edges)
    broken = np.array([severity(flags) == "broken" for flags, _ in found])
    # What is no connectome can be easy to reconstruct, so its error is taken from the mean connectome.
    residuals = features[:, 0] - np.where(broken[:, None], model.centre[0], output.reconstructions)
    error, by_parcel = reference.errors(np.where(missing, np.nan, residuals))
    own_sites = [sites.get(name, {}) if name is not None else {} for name in cohort.sites]
    seen = trained_on(model, cohort)
    parcel_z, review = None, [None] * len(cohort)
    if model.reference:
        measured = reference.measures(model.reference, edges, error, cohort.n_timepoints)
        departures = likeness.departures(model.reference, own_sites, edges, measured)
        parcel_z = reference.relative_errors(error, by_parcel) - model.reference["parcel_middle"]
        parcel_z /= model.reference["parcel_spread"]
        review = review_scores(model.reference, edges, cohort.n_timepoints).tolist()

    results = []
    for row, ((flags, parcels), site) in enumerate(zip(found, own_sites, strict=True)):
        z = None
        flags += ["unknown_site"] * (cohort.sites[row] is not None and not site)
        if model.reference:
            z = reference.error_z(site if "middle" in site else model.reference, measured[row])
        if z is not None and not broken[row]:
            flags += ["high_error"] * (z > HIGH_ERROR)
            flags += ["unlike_training"] * bool(np.linalg.norm(departures[row]) > likeness.UNLIKE)
            flags += ["global_signal_regression"] * bool(departures[row, 0] < -likeness.UNLIKE)
            flags += ["training_scan"] * bool(seen[row])
        logit = None if logits is None or broken[row] else float(logits[row])
        withheld = why_withheld(flags) if model.scored or broken[row] else NO_TARGET
        prediction = None if logit is None or withheld else float(model.target.predict(np.array(logit)))
        results.append(
            Assessment(
                id=cohort.ids[row],
                embedding=output.embeddings[row],
                prediction=prediction,
                withheld=withheld,
                asd_score=prediction if model.target.is_autism else None,
                logit=logit,
                trained_on=seen[row],
                reconstruction_mse=float(error[row]),
                z=z,
                review_score=FIRST_IN_REVIEW if broken[row] else review[row],
                flags=list(dict.fromkeys(flags)),
                faulty_parcels={flag: [*compress(model.atlas.parcels, parcels[flag])] for flag in parcels},
                worst_parcels=_worst(model, by_parcel[row], None if parcel_z is None else parcel_z[row]),
                reconstruction=edges[row] - residuals[row] if reconstructions else None,
            )
        )
    return results


def _find_faults(model: ConnectomeModel, cohort: Cohort, edges: np.ndarray) -> list[faults.Screened]:
    """The flags of screening and, in a scan that is not broken, the parcels of noise."""
    known, pattern = model.reference, None
    if known and faults.is_telling(np.tanh(known["middle"][reference.PATTERN]), model.atlas):
        pattern = known["mean"]
    found = faults.screen(cohort, model.atlas, pattern)
    for (flags, parcels), noise in zip(found, faults.noise_parcels(edges, model.atlas), strict=True):
        for explained in parcels.values():
            noise &= ~explained
        if noise.any() and severity(flags) != "broken":
            flags.append("noise_parcel")
            parcels["noise_parcel"] = noise
    return found


def _worst(
    model: ConnectomeModel, errors: np.ndarray, z: np.ndarray | None
) -> list[dict[str, str | float | None]]:
    order = np.argsort(-(errors if z is None else z))[:WORST_PARCELS]
    return [
        {
            "parcel": model.atlas.parcels[index],
            "network": model.atlas.networks[index],
            "mse": float(errors[index]),
            "z": None if z is None else float(z[index]),
        }
        for index in order
        if not np.isnan(errors[index])
    ]
