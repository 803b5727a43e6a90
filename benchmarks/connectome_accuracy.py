"""Every accuracy and QC figure of docs/connectomes.md.

python -m benchmarks.connectome_accuracy DATA/abide/cohort.npz [--only PART...] [--cortex teacher card]
"""

import argparse
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from cortexserve.atlas import atlas_for, parcel_count
from cortexserve.cohort import read_cohort
from models.connectome import analyse
from models.connectome.accuracy import auc, classification
from models.connectome.clusters import covariates, find_clusters
from models.connectome.duplicates import find_duplicates, flag_duplicates
from models.connectome.findings import motion_effect, site_findings
from models.connectome.fitting.offsets import site_rows
from models.connectome.fitting.splits import fold_numbers
from models.connectome.networks import Networks
from models.connectome.out_of_fold import out_of_fold
from models.connectome.qc import assess
from models.connectome.sites import estimate_site
from models.connectome.tangent.fit import fit_tangent
from models.devices import choose_device
from tests.support import connectome as inject
from training.abide import command as abide
from training.abide.cross_validation import cross_validate
from training.abide.readme import results_table

RATERS = ("qc_rater_1", "qc_func_rater_2", "qc_func_rater_3")
PARCEL_FAULTS = {
    "zeroed parcel": (inject.zeros, "flat_parcel"),
    "missing parcel": (inject.missing, "missing_parcel"),
    "parcel of white noise": (inject.white_noise, "noise_parcel"),
    "parcel of band-passed noise": (inject.filtered_noise, "noise_parcel"),
    "parcel of random edges": (inject.random_edges, "noise_parcel"),
}
SCAN_FAULTS = {
    "permuted edges": (inject.permuted, "shuffled_edges"),
    "another atlas": (inject.other_atlas, "shuffled_edges"),
    "global signal regression": (inject.global_signal_regressed, "unlike_training"),
}


def tangent(cohort):
    print(results_table(cross_validate(cohort, fit_tangent)))


def headline(cohort):
    """What `cortexserve cohort` finds, with motion as a covariate and without."""
    for target in (None, "age"):
        for names in (None, ["none"]):
            summary = analyse(cohort, target=target, covariates=names).summary
            print(f"Covariates {summary['options']['covariates']}: {summary['result']['value']:.3f}")
            print(*summary["findings"][:5], sep="\n", flush=True)


def qc(cohort):
    verdicts = np.array([cohort.phenotype[name] for name in RATERS])
    failed, passed = (verdicts == "fail").any(axis=0), (verdicts == "OK").all(axis=0)
    folds, networks = fold_numbers(cohort), Networks(atlas_for(parcel_count(cohort.vectors.shape[1])))
    z, caught, clean = np.empty((3, len(cohort))), defaultdict(list), defaultdict(list)
    for fold in range(5):
        held = folds == fold
        model, sound = fit_tangent(cohort.take(~held)), cohort.take(held & passed)
        blind = inject.at_site(cohort.take(held), None)
        untimed = replace(blind, n_timepoints=np.full(len(blind), np.nan))
        z[:2, held] = np.transpose([(result.z, result.review_score) for result in assess(model, blind)])
        z[2, held] = [result.z for result in assess(model, untimed)]
        for judge, subjects in ((model, sound), (networks, inject.at_site(sound, None))):
            clean[judge.name] += assess(judge, subjects)
            for name, (edges, flag) in PARCEL_FAULTS.items():
                faulty, parcels = inject.with_parcel(subjects, edges, fold)
                caught[name, judge.name] += [
                    judge.atlas.parcels[parcel] in result.faulty_parcels.get(flag, [])
                    for result, parcel in zip(assess(judge, faulty), parcels, strict=True)
                ]
            for name, (fault, flag) in SCAN_FAULTS.items():
                caught[name, judge.name] += list(inject.flagged(assess(judge, fault(subjects)), flag))
    for name, scores in zip(("z", "review score", "z without scan length"), z, strict=True):
        figures = classification(failed.astype(float), scores, np.arange(len(cohort)))
        interval = np.round(figures["auc_interval"], 3)
        print(f"{name} against {failed.sum()} failures: AUC {figures['auc']:.3f} {interval}")
    for (name, judge), hits in sorted(caught.items()):
        print(f"Caught, {name}, {judge}: {np.mean(hits):.1%}")
    for name, copies in {"exact": cohort.vectors, "rounded": cohort.vectors.round(2)}.items():
        groups = {row: g[0] for g in find_duplicates(np.vstack([cohort.vectors, copies])) for row in g}
        found = [n in groups and groups[n] == groups.get(n + len(cohort)) for n in range(len(cohort))]
        print(f"Caught, {name} duplicate: {np.mean(found):.1%}")
    for judge, results in clean.items():
        counts = Counter(flag for result in results for flag in result.flags)
        share = np.mean([bool(set(result.flags) - {"high_motion", "short_scan"}) for result in results])
        print(f"Edge flags among {len(results)} passed by raters, {judge}: {share:.1%} {dict(counts)}")


def traps(cohort):
    """Every third site in turn plays new scanners, and its subjects are scored under each condition."""
    sites, found = site_rows(cohort.sites), defaultdict(lambda: np.empty(len(cohort)))
    for start in range(3):
        new = list(sites)[start::3]
        model = fit_tangent(cohort.take([site not in new for site in cohort.sites]))
        for name in new:
            plain = gappy = cohort.take(sites[name])
            for seed in range(5):
                gappy = inject.with_parcel(gappy, inject.missing, seed)[0]
            conditions = {
                "as they are": plain,
                "five parcels missing": gappy,
                "5% of edges missing": inject.with_missing_edges(plain, 0.05),
                "global signal regressed": inject.global_signal_regressed(plain),
            }
            for condition, part in conditions.items():
                for offset, added in (("no offset", {}), ("own offset", {name: estimate_site(model, part)})):
                    found[condition, offset][sites[name]] = inject.logits(assess(model, part, added))
    for name, logits in found.items():
        print(f"{', '.join(name)}: AUC {auc(cohort.labels, logits):.3f}, as ASD {(logits > 0).mean():.0%}")


def whole(cohort):
    results = out_of_fold(cohort).assessments
    print(f"Duplicates: {len(flag_duplicates(results, cohort.vectors))}")
    for finding in site_findings(results, cohort.sites)[0]:
        print(finding)
    scores = 1 / (1 + np.exp(-inject.logits(results)))
    for rows in np.array_split(np.argsort(scores), 5):
        print(f"Mean score {scores[rows].mean():.2f}, share with ASD {cohort.labels[rows].mean():.2f}")
    print(replace(motion_effect(cohort), correlations=None))
    clusters = find_clusters(np.array([result.embedding for result in results]), covariates(cohort))
    print(clusters.finding, clusters.candidates, clusters.associations[:3])


def cortex(cohort, recipe, config):
    options = abide.parse(["--data", "-", "--out", "-", "--recipe", recipe])
    options.config = config
    fit, _ = abide.fitter(options, cohort.vectors.shape[1], choose_device())
    print(results_table(cross_validate(cohort, fit, leave_sites_out=False)), flush=True)


def main():
    parts = {part.__name__: part for part in (tangent, headline, qc, traps, whole)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--only", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--cortex", nargs="+", choices=("teacher", "card"), default=[], help="recipes to run")
    parser.add_argument("--config", help="cortex's settings, as for training.abide")
    options = parser.parse_args()
    cohort = read_cohort(options.cohort)
    for name in options.only:
        print(f"\n## {name}", flush=True)
        parts[name](cohort)
    for recipe in options.cortex:
        print(f"\n## cortex, {recipe}", flush=True)
        cortex(cohort, recipe, options.config)


if __name__ == "__main__":
    main()
