"""Adding a site that the model was not trained on."""

import numpy as np

from cortexserve.cohort import Cohort
from cortexserve.errors import InputError
from models.connectome.base import Arrays, ConnectomeModel
from models.connectome.fitting.offsets import shrinkage
from models.connectome.fitting.splits import subject_numbers
from models.connectome.qc import likeness, prepare, reference, usable

FEWEST_SUBJECTS = 10
MOST_FOR_REFERENCE = 256


def has_one_diagnosis(site: Cohort) -> bool:
    """Whether removing this site's mean would remove a diagnosis with it."""
    known = site.labels[~np.isnan(site.labels)]
    return len(known) >= FEWEST_SUBJECTS and not np.ptp(known)


def estimate_site(model: ConnectomeModel, cohort: Cohort, controls: np.ndarray | None = None) -> Arrays:
    """The offset and QC reference of the one site that `cohort` comes from, for `assess` and `explain`.

    The site's mean is moved to the training subjects' mean. Where its share of diagnoses is unlike theirs,
    give `controls`, a mask of a reference group: those alone are used, and moved to the training controls.
    The result holds `offset`, `subjects`, `shrinkage` (the share kept in each feature space) and, if the
    model has a QC reference, the site's own. It is valid for this model's fingerprint only.
    """
    target = model.centre
    if controls is not None:
        if np.shape(controls) != (len(cohort),):
            raise InputError("The reference group needs one true or false for each subject.")
        cohort = cohort.take(np.asarray(controls, bool))
        target = model.reference.get("controls", target)
    features, missing = prepare(model, cohort.vectors)
    rows = np.flatnonzero(usable(cohort, model.atlas))
    subjects = len(set(subject_numbers(cohort)[rows]))
    if subjects < FEWEST_SUBJECTS:
        raise InputError(
            f"A site needs at least {FEWEST_SUBJECTS} different subjects"
            f"{'' if controls is None else ' in its reference group'}, not counting copies and broken "
            f"scans, but there are {subjects}. Send more.",
            "too_few_subjects",
        )
    difference, share = shrinkage(features, rows, target)
    site = {"offset": share * difference, "subjects": np.array([subjects]), "shrinkage": share[:, 0]}
    if model.reference:
        # A later subject has no part in the offset, so each of these is measured under the others' offset.
        others, rows = len(rows) - 1, rows[:: -(-len(rows) // MOST_FOR_REFERENCE)]
        own = features[rows]
        harmonised = own - share * (difference - (own - target - difference) / others)
        residuals = harmonised[:, 0] - model.run(harmonised).reconstructions
        error, _ = reference.errors(np.where(missing[rows], np.nan, residuals))
        measured = reference.measures(model.reference, own[:, 0], error, cohort.n_timepoints[rows])
        mean = model.reference["mean"]
        site |= reference.summarise(measured)
        site |= likeness.summarise(own[:, 0], likeness.detail(mean, own[:, 0], mean + site["offset"][0]))
    return site
