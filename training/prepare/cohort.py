"""Building a cohort `.npz` from connectome files or images and a phenotype table, or from ABIDE."""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

from cortexserve.atlas import parcel_count
from cortexserve.cohort import Cohort, write_cohort
from cortexserve.commandline import progress_bar
from cortexserve.connectomes.phenotype import (
    Phenotype,
    describe_mismatches,
    join_phenotype,
    phenotype_from,
    read_phenotype,
)
from cortexserve.connectomes.reader import read_connectomes
from cortexserve.errors import InputError, UnavailableError, as_flag


def run(arguments: argparse.Namespace) -> None:
    """Write the cohort to `--out`, an `.npz` or a folder for `cohort.npz`, and say what went into it."""
    out = Path(arguments.out)
    out = out if out.suffix == ".npz" else out / "cohort.npz"
    if out.exists():
        raise InputError(f"{out} exists. Remove it, or choose another --out.")
    if bool(arguments.data) == arguments.abide or (arguments.abide and arguments.phenotype):
        raise InputError("Give either --data, with or without --phenotype, or --abide alone.")
    if arguments.abide:
        paths, table = _fetch_abide(arguments.abide_folder, arguments.abide_subjects)
    else:
        paths, table = arguments.data, read_phenotype(arguments.phenotype) if arguments.phenotype else None

    with progress_bar() as bar:
        task = bar.add_task("Reading", total=None)
        cohort, unreadable = read_connectomes(
            paths,
            values=arguments.values,
            order=arguments.order,
            atlas_image=arguments.atlas_image,
            tr=arguments.tr,
            confounds=not arguments.no_confounds,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
            exclude=[path for path in (arguments.phenotype, arguments.atlas_image) if path],
            strict=arguments.strict,
            spell=as_flag,
        )
    lines = [f"Not read: {path}: {reason}" for path, reason in unreadable]
    if table:
        joined = join_phenotype(cohort, table)
        cohort = joined.cohort
        lines += describe_mismatches(joined, most=len(cohort) + len(table.facts.labels))
    write_cohort(out, cohort)
    print("\n".join([*lines, *_summary(cohort), f"Wrote {out}. For research, not for diagnosis."]))


def _fetch_abide(folder: Path | None, subjects: int | None) -> tuple[list[Path], Phenotype | None]:
    """CPAC's images, unfiltered since the reader filters, and with the scans that ABIDE's raters failed."""
    from nilearn import datasets

    try:
        abide = datasets.fetch_abide_pcp(
            data_dir=folder,
            n_subjects=subjects,
            pipeline="cpac",
            band_pass_filtering=False,
            global_signal_regression=False,
            derivatives=["func_preproc"],
            quality_checked=False,
        )
    except OSError as error:
        raise UnavailableError(
            f"nilearn could not download ABIDE ({error}). Run this again to go on where it stopped."
        ) from error
    columns = {str(name): [str(cell) for cell in cells] for name, cells in abide.phenotypic.items()}
    return [Path(path) for path in abide.func_preproc], phenotype_from(columns)


def _summary(cohort: Cohort) -> list[str]:
    readings = Counter(cohort.read_as)
    lines = [f"{count:,} read as: {text}" for text, count in readings.most_common(5)]
    if len(readings) > 5:
        lines.append(f"The rest were read in {len(readings) - 5:,} other ways.")
    flagged = zip(cohort.ids, cohort.flags, strict=True)
    lines += [f"Flagged: {name}: {', '.join(flags)}" for name, flags in flagged if flags]
    labels = cohort.labels
    lines.append(
        f"{len(cohort):,} scans of {len(set(cohort.ids)):,} subjects, "
        f"{parcel_count(cohort.vectors.shape[1])} parcels, {len(set(cohort.sites) - {None})} sites: "
        f"{(labels == 1).sum():,} ASD, {(labels == 0).sum():,} controls, "
        f"{np.isnan(labels).sum():,} unlabelled."
    )
    return lines
