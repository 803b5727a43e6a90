"""Assessing subjects one by one: embedding, score, reconstruction error and named faults."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from cortexserve.atlas import to_vectors
from cortexserve.cohort import Cohort
from cortexserve.errors import InputError
from models.connectome.base import Arrays, ConnectomeModel
from models.connectome.fitting.offsets import remove_offsets
from models.connectome.fitting.splits import slices
from models.connectome.qc import faults, reference
from models.connectome.qc.review import review_scores

HIGH_ERROR, UNLIKE_TRAINING = 4.0, 5.0
WORST_PARCELS = 5

FLAGS = {
    "missing_parcel": "A parcel has no edges. They were filled in and left out of the error.",
    "flat_parcel": "A parcel's signal is constant, as outside the field of view.",
    "missing_edges": "Single edges are missing. They were filled in and left out of the error.",
    "noise_parcel": "A parcel's edges look like those of noise.",
    "shuffled_edges": "The edges have no anatomical pattern: they are shuffled, or of another atlas.",
    "unknown_order": "The edges fit none of the known orders.",
    "high_error": "The reconstruction error is far above that of held-out training subjects.",
    "unlike_training": "The data is unlike the model's training data, as from another pipeline or atlas.",
    "global_signal_regression": "The global signal is far weaker than in the training data.",
    "unknown_site": "The site has no offset, so none was removed.",
    "duplicate": "Another scan in the same request or cohort has the same edges.",
}


@dataclass
class Assessment:
    """One scan's results. `logit` is the raw log-odds, which stays even where `asd_score` is withheld.

    `faulty_parcels` names the parcels behind each parcel flag. `worst_parcels` gives each one's `parcel`,
    `network`, `mse` and `z`, worst first. `reconstruction` is in the input's terms, site offset included.
    """

    id: str
    embedding: np.ndarray
    asd_score: float | None
    logit: float | None
    reconstruction_mse: float
    z: float | None
    review_score: float | None
    flags: list[str]
    faulty_parcels: dict[str, list[str]]
    worst_parcels: list[dict[str, str | float | None]]
    reconstruction: np.ndarray | None = None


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
    features, missing = (
        np.empty((len(vectors), *model.centre.shape), np.float32),
        np.empty(vectors.shape, bool),
    )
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
    residuals = features[:, 0] - output.reconstructions
    error, by_parcel = reference.errors(np.where(missing, np.nan, residuals))
    found = _find_faults(model, cohort, edges)
    parcel_z = review = None
    if model.reference:
        measured = reference.measures(model.reference, edges, error, cohort.n_timepoints)
        parcel_z = reference.relative_errors(error, by_parcel) - model.reference["parcel_middle"]
        parcel_z /= model.reference["parcel_spread"]
        review = review_scores(model.reference, edges, cohort.n_timepoints)

    results = []
    for row, (flags, parcels) in enumerate(found):
        name, z = cohort.sites[row], None
        site = sites.get(name, {}) if name is not None else {}
        if name is not None and not site:
            flags.append("unknown_site")
        if model.reference:
            z, global_signal, pattern = reference.z_scores(
                site if "middle" in site else model.reference, measured[row]
            )
            flags += ["high_error"] * (z > HIGH_ERROR)
            flags += ["unlike_training"] * (max(abs(global_signal), -pattern) > UNLIKE_TRAINING)
            flags += ["global_signal_regression"] * (global_signal < -UNLIKE_TRAINING)
        logit = None if output.logits is None else float(output.logits[row])
        withheld = "unlike_training" in flags and not (site and site["offset"].any())
        results.append(
            Assessment(
                id=cohort.ids[row],
                embedding=output.embeddings[row],
                asd_score=None if logit is None or withheld else float(expit(logit)),
                logit=logit,
                reconstruction_mse=float(error[row]),
                z=z,
                review_score=None if review is None else float(review[row]),
                flags=list(dict.fromkeys(cohort.flags[row] + flags)),
                faulty_parcels=parcels,
                worst_parcels=_worst(model, by_parcel[row], None if parcel_z is None else parcel_z[row]),
                reconstruction=edges[row] - residuals[row] if reconstructions else None,
            )
        )
    return results


def _find_faults(
    model: ConnectomeModel, cohort: Cohort, edges: np.ndarray
) -> list[tuple[list[str], dict[str, list[str]]]]:
    """Each scan's flags that need no reference, and the parcels behind them."""
    absent, flat = faults.gaps(cohort.vectors)
    scattered = (np.isnan(cohort.vectors) & ~to_vectors(absent[:, :, None] | absent[:, None])).any(axis=1)
    shuffled = faults.shuffled(edges, model.atlas, model.reference["mean"] if model.reference else None)
    noise = faults.noise_parcels(edges, model.atlas) & ~(absent | flat | shuffled[:, None])
    found = []
    for row, given in enumerate(cohort.flags):
        masks = {"missing_parcel": absent[row], "flat_parcel": flat[row], "noise_parcel": noise[row]}
        if "flat_parcel" in given and "missing_parcel" not in given:  # the reader has blanked them already
            masks["flat_parcel"] = masks.pop("missing_parcel") | flat[row]
        parcels = {
            flag: [model.atlas.parcels[index] for index in np.flatnonzero(mask)]
            for flag, mask in masks.items()
            if mask.any()
        }
        others = {"missing_edges": scattered[row], "shuffled_edges": shuffled[row]}
        found.append(([*parcels, *(flag for flag, raised in others.items() if raised)], parcels))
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
