"""Building a cohort `.npz` from connectome files or images and a phenotype table, or from ABIDE."""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from cortexserve.atlas import parcel_count
from cortexserve.cohort import Cohort, read_files, write_cohort
from cortexserve.commandline import progress_bar
from cortexserve.connectomes.formats.subjects import Phenotype, phenotype_from
from cortexserve.connectomes.options import reading_options
from cortexserve.connectomes.phenotype import describe_mismatches
from cortexserve.errors import InputError, UnavailableError
from cortexserve.files import replacing


def run(arguments: argparse.Namespace) -> None:
    """Write the cohort to `--out`, an `.npz` or a folder for `cohort.npz`, and say what went into it."""
    out = arguments.out if arguments.out.suffix == ".npz" else arguments.out / "cohort.npz"
    if out.exists():
        raise InputError(f"{out} exists. Remove it, or choose another --out.")
    if bool(arguments.data) == arguments.abide or (arguments.abide and arguments.phenotype):
        raise InputError("Give either --data, with or without --phenotype, or --abide alone.")
    paths, table = arguments.data, arguments.phenotype
    if arguments.abide:
        paths, table = _fetch_abide(arguments.abide_folder, arguments.abide_subjects)

    account = out.with_suffix(".files.json")
    with progress_bar() as bar:
        task = bar.add_task("Reading", total=None)
        files = read_files(
            paths,
            table,
            **reading_options(arguments),
            progress=lambda done, total: bar.update(task, completed=done, total=total),
            strict=arguments.strict,
        )
    cohort = files.cohort
    write_cohort(out, cohort)
    scans = [{"id": name, "files": own} for name, own in zip(cohort.ids, cohort.files, strict=True)]
    listing = {"columns": files.columns, "scans": scans, "account": list(map(vars, files.account))}
    with replacing(account) as scratch:
        scratch.write_text(json.dumps(listing, indent=1) + "\n", "utf-8")
    lines = [f"Not read: {path}: {reason}" for path, reason in files.unreadable.items()]
    lines += describe_mismatches(files, most=sys.maxsize) + _summary(cohort)
    print("\n".join([*lines, f"Wrote {out}, and {account} on every file. For research, not for diagnosis."]))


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
    asd, controls = (labels == 1).sum(), (labels == 0).sum()
    autism = f": {asd:,} ASD, {controls:,} controls, {len(labels) - asd - controls:,} unlabelled."
    lines.append(
        f"{len(cohort):,} scans of {len(set(cohort.people)):,} subjects, "
        f"{parcel_count(cohort.vectors.shape[1])} parcels, {len(set(cohort.sites) - {None})} sites"
        + (autism if np.isfinite(labels).any() else ".")
    )
    return lines
