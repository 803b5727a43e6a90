"""The scans, target and covariates that the options ask for."""

import logging
from argparse import Namespace

from cortexserve.cohort import Cohort, Files, read_cohort
from cortexserve.connectomes.options import reading_options
from cortexserve.errors import InputError
from cortexserve.wire.flags import headline, withholding_flag
from models.connectome.analysis.selection import read_exclusions
from models.connectome.analysis.study import Options, plan
from models.connectome.covariates import choose_covariates
from models.connectome.fitting.splits import order_by_id
from models.connectome.qc.faults import screened_flags
from models.connectome.tangent.fit import FEWEST_PER_LABEL
from models.connectome.target import Target, choose_target, offered_targets

MOST_NAMED = 20

warn = logging.getLogger(__name__).warning


def read_study(options: Namespace) -> tuple[Cohort, Target, list[str]]:
    """The scans that `cortexserve cohort` would keep, sorted by id so that the files' order plays no part."""
    cohort = _without_broken(read_cohort(options.data, options.phenotype, **reading_options(options)))
    target = choose_target(cohort, options.target, options.groups)
    covariates = choose_covariates(cohort, target, options.covariates)
    listed = read_exclusions(options.exclude) if options.exclude else []
    settings = Options(covariates, options.offsets, options.max_fd, 0, options.seed)
    study = plan(Files(cohort), None, target, settings, (), listed)
    for step in study.flow.steps:
        if step["left_out"]:
            warn("%s: %d of %d scans do not train the score.", step["step"], step["left_out"], len(cohort))
    if study.unmatched:
        warn("Entries of the exclusion list that match no scan: %s", ", ".join(study.unmatched[:MOST_NAMED]))
    if study.sample.support() < FEWEST_PER_LABEL:
        if options.target or options.groups:
            raise InputError(f"Too few people differ in {target.name} to train on it.", "too_few_subjects")
        for offer in offered_targets(cohort)[:1]:
            groups = " ".join(offer.groups or ())
            warn("The model gets no score. For one, add --target %s --groups %s", offer.name, groups)
    kept = set(study.rows)
    rows = [row for row in order_by_id(cohort) if row in kept]
    return target.labelled(cohort.take(rows)), target, covariates


def _without_broken(cohort: Cohort) -> Cohort:
    """The usable scans, after a warning of what most scans share and of each that is left out."""
    flags = screened_flags(cohort)
    if shared := headline(flags):
        warn(shared)
    causes = [withholding_flag(own) for own in flags]
    for cause in dict.fromkeys(filter(None, causes)):
        names = [name for name, own in zip(cohort.ids, causes, strict=True) if own == cause]
        some = ", ".join(map(repr, names[:MOST_NAMED])) + ", ..." * (len(names) > MOST_NAMED)
        warn("Left out for %s: %d of %d scans (%s).", cause, len(names), len(cohort), some)
    return cohort.take([cause is None for cause in causes]) if any(causes) else cohort
