"""A cohort through a model that was fitted elsewhere."""

from collections.abc import Mapping

import numpy as np

from cortexserve.cohort import Cohort
from cortexserve.errors import InputError
from models.connectome.analysis.study import Study
from models.connectome.base import Arrays, ConnectomeModel
from models.connectome.fitting.offsets import check_offsets, site_rows
from models.connectome.fitting.sample import Sample
from models.connectome.fitting.splits import slices
from models.connectome.out_of_fold import Progress
from models.connectome.qc import assess
from models.connectome.sites import estimate_site, has_one_diagnosis
from models.connectome.statistics.permutations import Shuffles
from models.connectome.statistics.prediction import tested


def apply_model(study: Study, sites: Mapping[str, Arrays], progress: Progress) -> None:
    cohort, model, options, flow = study.files.cohort, study.model, study.options, study.flow
    study.sites = {**sites, **_new_sites(study, sites)}
    for rows in slices(len(cohort)):
        progress("Assessing scans", len(study.assessments), len(cohort))
        study.assessments += assess(model, cohort.take(rows), study.sites)
    if not model.scored or not len(study.sample) or options.offsets == "controls":
        return
    seen = np.array([one.trained_on for one in study.assessments], float)
    unsure = np.isnan(seen) & flow.kept
    # Another scan of someone whom the model knows is no fair test either.
    flow.leave_out(np.isin(flow.people, flow.people[seen == 1]), "The model was trained on this person")
    flow.leave_out(np.isnan(study.numbers("prediction")), "Prediction withheld")
    flow.leave_out(unsure, "The model may have been trained on this scan")
    flow.count("In the accuracy")
    if unsure.any():
        study.notes.append(
            "This checkpoint cannot recognise its training scans, so the accuracy leaves out every scan that "
            "is not of a new site. Train it again to have them counted."
        )
    if len(sample := Sample.of(study.sample.cohort, study.sample.target, flow.kept[study.rows])):
        shuffles = Shuffles(sample.sites, options.permutations, options.seed)
        scores = sample.mean(study.numbers("logit")[study.rows])
        study.prediction = tested(sample, scores, scores, shuffles, lambda values: scores[:, None])


def _new_sites(study: Study, stored: Mapping[str, Arrays]) -> dict[str, Arrays]:
    cohort, model, offsets = study.sample.cohort, study.model, study.options.offsets
    check_offsets(cohort, offsets)
    new = {
        name: rows for name, rows in site_rows(cohort.sites).items() if name not in {**model.sites, **stored}
    }
    if new and offsets == "none":
        study.notes.append(
            f"The model has no offset for {len(new)} of the sites, so none was removed there. To estimate "
            "them from this cohort, set offsets to all or controls."
        )
    if not new or offsets == "none":
        return {}
    estimated = {name: site for name in new if (site := _site(model, cohort.take(new[name]), offsets))}
    study.notes.append(
        f"Offsets for {len(estimated)} of {len(new)} new sites were estimated from their own "
        + ("controls. That uses diagnoses, so no accuracy is given." if offsets == "controls" else "scans.")
        + " The others have too few subjects." * (len(estimated) < len(new))
    )
    if estimated and model.scored and not model.target.groups:
        study.notes.append(
            f"An offset moves a new site's mean {model.target.name} to the training mean, so compare "
            "predictions only within a site."
        )
    return estimated


def _site(model: ConnectomeModel, cohort: Cohort, offsets: str) -> Arrays | None:
    if offsets == "all" and has_one_diagnosis(cohort):
        raise InputError(
            "All subjects of a new site have one diagnosis, so removing their mean would remove it too. Use",
            "sites_confounded",
            option="offsets",
            value=["controls", "none"],
        )
    try:
        return estimate_site(model, cohort, cohort.labels == 0 if offsets == "controls" else None)
    except InputError as error:
        if error.code != "too_few_subjects":
            raise
        return None
