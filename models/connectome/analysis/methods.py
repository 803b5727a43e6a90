"""How a study was analysed: in a line, and as a paragraph for a paper."""

import platform
from importlib.metadata import version
from typing import Any

from cortexserve import __version__
from cortexserve.atlas import SCHAEFER
from models.connectome.analysis.study import Study
from models.connectome.analysis.wording import listing
from models.connectome.covariates import MOTION
from models.connectome.fitting.ridge import PENALTY
from models.connectome.out_of_fold import FEWEST_SUBJECTS
from models.connectome.statistics.prediction import FOLDS, repeats_for
from models.connectome.tangent.space import SHRINKAGE

LIBRARIES = ("numpy", "scipy", "torch", "nilearn")
OUTCOMES = {"auc": "the AUC over pairs of people from one site", "r": "Pearson's r about each site's means"}
REFERENCES = {
    "Arsigny et al., 2006": "Log-Euclidean metrics for fast and simple calculus on diffusion tensors. "
    "Magnetic Resonance in Medicine 56, 411–421.",
    "Benjamini and Hochberg, 1995": "Controlling the false discovery rate. Journal of the Royal Statistical "
    "Society B 57, 289–300.",
    "Johnson et al., 2007": "Adjusting batch effects in microarray expression data using empirical Bayes "
    "methods. Biostatistics 8, 118–127.",
    "Ojala and Garriga, 2010": "Permutation tests for studying classifier performance. Journal of Machine "
    "Learning Research 11, 1833–1863.",
    "Schaefer et al., 2018": "Local-global parcellation of the human cerebral cortex from intrinsic "
    "functional connectivity MRI. Cerebral Cortex 28, 3095–3114.",
    "Snoek et al., 2019": "How to control for confounds in decoding analyses of neuroimaging data. "
    "NeuroImage 184, 741–760.",
    "Sundararajan et al., 2017": "Axiomatic attribution for deep networks. Proceedings of Machine Learning "
    "Research 70, 3319–3328.",
    "Winkler et al., 2014": "Permutation inference for the general linear model. NeuroImage 92, 381–397.",
}


def in_short(study: Study) -> str:
    model = study.model
    if study.folds is not None:
        return f"tangent was fitted on this cohort in {FOLDS} folds: each scan is judged by fits on others."
    if model.reference:
        return f"The {model.name} model {model.fingerprint[:12]} was used as it is."
    line = f"The built-in {model.name} model was used. It names faults, but gives no prediction and no z."
    return line + f" A fit needs {FEWEST_SUBJECTS} different people." * (study.options.offsets != "none")


def in_full(study: Study) -> dict[str, Any]:
    versions = {"cortexserve": __version__, "Python": platform.python_version()}
    versions |= {name: version(name) for name in LIBRARIES}
    software = ", ".join(f"{name} {number}" for name, number in versions.items())
    parts = [*_data(study), *_prediction(study), *_evidence(study)]
    text = " ".join([*parts, f"The random seed was {study.options.seed}. The software was {software}."])
    references = [f"{name}. {source}" for name, source in REFERENCES.items() if name in text]
    return {"text": text, "references": references, "versions": versions}


def _data(study: Study) -> list[str]:
    atlas, steps, options = study.sample.cohort.atlas, study.flow.steps, study.options
    name = "Schaefer atlas (Schaefer et al., 2018)" if atlas.name == SCHAEFER else f"atlas {atlas.name}"
    lost = "; ".join(f"{step['left_out']:,}, “{step['step']}”" for step in steps if step["left_out"])
    parts = [
        f"Connectomes were Fisher z between the {atlas.n_parcels} parcels of the {name}. Of "
        f"{steps[0]['scans']:,} scans, {steps[-1]['scans']:,} of {steps[-1]['people']:,} people remained"
        + (f" (left out: {lost})." if lost else ".")
    ]
    if steps[-1]["scans"] > steps[-1]["people"]:
        parts.append("Each person's scans were averaged, so that everyone counts once.")
    if MOTION in options.covariates:
        parts.append("Motion entered as two terms: mean framewise displacement, and its logarithm.")
    if study.folds is not None and len(study.model.sites) > 1 and options.offsets != "none":
        whom = "all people" if options.offsets == "all" else "the controls"
        kept = f", preserving {listing(options.covariates)}" if options.covariates else ""
        parts.append(
            f"For QC, embeddings and the exported edges, site means were estimated from {whom}, shrunk and "
            f"removed{kept}, as in the location step of ComBat (Johnson et al., 2007)."
        )
    return parts


def _prediction(study: Study) -> list[str]:
    if not (found := study.prediction) or not len(found.null):
        return [in_short(study)]
    target, options, fitted = found.sample.target, study.options, study.folds is not None
    parts = [] if fitted else [in_short(study)]
    if fitted:
        removed = ["site"] * (options.offsets != "none") + options.covariates
        people = next(step["people"] for step in study.flow.steps if step["step"] == "Kept")
        parts += [
            f"Each correlation matrix was shrunk by {SHRINKAGE} toward the identity and mapped to the "
            "tangent space there by its matrix logarithm (Arsigny et al., 2006). Ridge regression, with a "
            f"fixed penalty of {PENALTY} times the mean squared norm of the features, predicted "
            f"{target.title} in {FOLDS} folds of people, balanced by site. Scores were averaged over "
            f"{repeats_for(people)} repeats.",
            f"Within each training set, {listing(removed)} {'were' if removed[1:] else 'was'} regressed out "
            "of the features and the target (Snoek et al., 2019)."
            if removed
            else "Nothing was regressed out.",
            "One logistic curve, fitted to everyone's leave-one-out scores, turned scores into probabilities."
            if target.groups
            else "Scores were scaled by each site's spread in the training set. Predictions are the site's "
            "training mean plus the score times one slope, fitted to everyone's leave-one-out scores.",
        ]
    return [
        *parts,
        f"The outcome was {OUTCOMES[target.measure]}. Its one-sided p and 95% interval came from "
        f"{options.permutations:,} permutations of people within sites"
        f"{', each refitting every fold' * fitted} (Ojala and Garriga, 2010).",
    ]


def _evidence(study: Study) -> list[str]:
    parts, options = [], study.options
    if study.effects:
        parts.append(
            "Each edge, and the mean edge of each pair of networks, was regressed on "
            f"{study.sample.target.name} with {listing(['site', *options.covariates])} as covariates. "
            "Two-sided p values were corrected for the false discovery rate (Benjamini and Hochberg, "
            f"1995), and family-wise by the largest |t| in {options.permutations:,} permutations of the "
            "residualised target within sites (Winkler et al., 2014), for edges and for network pairs "
            "apart."
        )
    if study.explanation:
        parts.append(
            "Attributions are integrated gradients from the training mean (Sundararajan et al., 2017)."
        )
    if study.clusters:
        parts.append("Clusters of people were tested against draws from a single Gaussian.")
    return parts
