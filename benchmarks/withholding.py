"""Which scans get a prediction, which are recognised, and how often `noise_parcel` fires, on two studies.

python -m benchmarks.withholding DATA [--only PART...] [--cortex]

DATA holds abide/cohort.npz, and parkinson/ with connectomes.npz and participants.tsv.
"""

import argparse
import copy
from dataclasses import replace
from pathlib import Path

import numpy as np

from cortexserve.atlas import to_matrices
from cortexserve.cohort import read_cohort
from models.connectome.fitting.offsets import site_rows
from models.connectome.networks import Networks
from models.connectome.qc import assess, faults, usable
from models.connectome.qc.reference import unit_rows
from models.connectome.sites import estimate_site
from models.connectome.tangent.fit import fit_tangent
from models.devices import choose_device
from tests.support import connectome as inject
from training.abide import command as trainer


def scored(model, cohort, sites=None):
    return np.array([one.prediction is not None for one in assess(model, cohort, sites)])


def share(mask):
    return f"{np.sum(mask)} of {len(mask)} ({np.mean(mask):.1%})"


def sites(abide, other, fit):
    """Each third of ABIDE's sites is left out in turn. The other study claims each training site in turn."""
    names, found = list(site_rows(abide.sites)), {}
    for start in range(3):
        left_out = np.isin(abide.sites, names[start::3])
        model, unseen = fit(abide.take(~left_out)), abide.take(left_out)
        claims = np.resize(list(model.sites), len(other)).tolist()
        halves = {name: (rows[::2], rows[1::2]) for name, rows in site_rows(other.sites).items()}
        added = {name: estimate_site(model, other.take(rows)) for name, (rows, _) in halves.items()}
        later = other.take(np.concatenate([rows for _, rows in halves.values()]))
        later = later.take(usable(later))
        old = copy.copy(model)
        old.reference = inject.of_format_1(model.reference)
        old_sites = {name: inject.of_format_1(site) for name, site in added.items()}
        for kind, judge, stored in (("", model, added), ("format 1: ", old, old_sites)):
            cases = {
                "ABIDE, sites left out": unseen,
                "ABIDE, claiming the other study's site": inject.at_site(unseen, later.sites[-1]),
                "ABIDE as partial correlations": inject.at_site(inject.partial(unseen), claims[0]),
                "other study, no site": inject.at_site(other, None),
                "other study, claiming training sites": replace(other, sites=claims),
                "other study, sound scans once its sites are added": later,
            }
            for name, cohort in cases.items():
                found.setdefault(kind + name, []).extend(scored(judge, cohort, stored))
    for name, mask in found.items():
        print(f"Scored, {name}: {share(mask)}")


def sizes(abide, other, fit):
    """Small training sets, and a model of the other study."""
    order = np.random.default_rng(0).permutation(len(abide))
    for size in (20, 60, 200):
        model = fit(abide.take(order[:size]))
        own, others = scored(model, abide.take(order[-250:])), scored(model, other)
        print(f"Trained on {size}: ABIDE {share(own)}, other study {share(others)}")
    halves = other.take(slice(0, None, 2)), other.take(slice(1, None, 2))
    training, later = (half.take(usable(half)) for half in halves)
    model = fit(replace(training, labels=np.arange(len(training)) % 2))  # Any labels give a prediction.
    own, others = scored(model, later), scored(model, inject.at_site(abide.take(order[:250]), later.sites[0]))
    print(f"Trained on half of the other study: its other half {share(own)}, ABIDE {share(others)}")


def digest(abide, other, fit):
    everyone = [study.take(usable(study)) for study in (abide, other)]
    for name, study in zip(("ABIDE", "other study"), everyone, strict=True):
        training, unseen = study.take(slice(0, None, 2)), study.take(slice(1, None, 2))
        model = fit(training)
        for saved, resave in inject.RESAVED.items():
            results = assess(model, replace(training, vectors=resave(training.vectors).astype(np.float32)))
            print(f"Recognised, {name}, {saved}: {share([one.trained_on for one in results])}")
        print(f"Recognised, {name}, other scans: {share([one.trained_on for one in assess(model, unseen)])}")


def noise(abide, other, fit):
    """A weak parcel is judged real if its edges follow other people's for that parcel, which the flag never
    sees, more closely than 95% of parcels of injected noise do."""
    for name, study in (("ABIDE", abide), ("other study", other)):
        study = inject.at_site(study.take(usable(study)), None)
        study.n_timepoints = np.nan_to_num(study.n_timepoints, nan=200)
        model = Networks(study.atlas)
        print(f"noise_parcel, {name}: {share(inject.flagged(assess(model, study), 'noise_parcel'))}")
        edges = model.features(study.vectors)[:, 0]
        usual = unit_rows(to_matrices(edges.mean(axis=0), edges.mean()))

        def follows(edges, usual=usual):
            matrices = to_matrices(edges)
            matrices += np.eye(len(usual)) * matrices.mean(axis=2, keepdims=True)
            return (unit_rows(matrices) * usual).sum(axis=2)

        for fault in (inject.random_edges, inject.white_noise, inject.filtered_noise):
            faulty, parcels = inject.with_parcel(replace(study, vectors=edges), fault)
            places = np.arange(len(study)), parcels
            caught = faults.noise_parcels(faulty.vectors, study.atlas)[places]
            print(f"  caught, {fault.__name__}: {share(caught)}")
        real = follows(edges) > np.quantile(follows(faulty.vectors)[places], 0.95)
        links = faults.strongest_links(to_matrices(edges))
        weak = links < 0.42 * np.median(links, axis=1, keepdims=True)
        flagged = faults.noise_parcels(edges, study.atlas)
        print(f"  real, of the weak parcels that pass: {share(real[weak & ~flagged])}")
        print(f"  real, of those flagged: {share(real[flagged])}")


def main():
    parts = {part.__name__: part for part in (sites, sizes, digest, noise)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--cortex", action="store_true", help="a small cortex in place of tangent")
    options = parser.parse_args()
    abide = read_cohort(options.data / "abide/cohort.npz")
    other = read_cohort(*(options.data / "parkinson" / n for n in ("connectomes.npz", "participants.tsv")))
    fit = fit_tangent
    if options.cortex:
        settings = trainer.parse(["--data", "-", "--out", "-", "--config", "small", "--steps", "20"])
        fit, _ = trainer.fitter(settings, abide.vectors.shape[1], choose_device())
    for name in options.only:
        print(f"\n## {name}", flush=True)
        parts[name](abide, other, fit)


if __name__ == "__main__":
    main()
