"""Parcellated CIFTI, and parcel series from a 4D image, cleaned as the Cortex model's training data were."""

import gzip
import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cortexserve.connectomes.formats.content import Content
from cortexserve.connectomes.formats.limits import MOST_PARCELS, check_size, parsing
from cortexserve.connectomes.formats.motion import Companions
from cortexserve.errors import InputError, UnavailableError

HIGH_PASS, LOW_PASS = 0.01, 0.1
FEWEST_VOLUMES = 34  # The Butterworth filter pads each end with 33.
LEAST_COVERAGE = 0.25
VOXELS_AT_ONCE = 2**24
MOST_PARCELLATED_BYTES = 256 * 2**20  # Unlike an image, such a file is held whole.
SECONDS = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6}


@dataclass(frozen=True)
class ParcelImage:
    """An atlas image, and the position (voxels × 3, mm) and parcel (from 0) of each labelled voxel."""

    image: Any
    labels: np.ndarray
    positions: np.ndarray
    parcels: np.ndarray


def load_parcel_image(path: Path | None, limit: int) -> ParcelImage:
    """The atlas at `path`, or Schaefer-100, which nilearn downloads once."""
    from nibabel.affines import apply_affine
    from nilearn import datasets

    if path is None:
        try:
            path = Path(datasets.fetch_atlas_schaefer_2018(100, 7, resolution_mm=2, verbose=0).maps)
        except Exception as error:
            raise UnavailableError(
                "nilearn could not download the Schaefer-100 image. Give a copy of it with",
                "no_atlas_image",
                option="atlas_image",
                value="FILE",
            ) from error
    with parsing("a NIfTI image"):
        image = _open(Path(path), limit)
        volume = np.asarray(image.dataobj).squeeze()
    labelled = volume > 0
    labels, parcels = np.unique(volume[labelled], return_inverse=True)
    if volume.ndim != 3 or not 4 <= len(labels) <= MOST_PARCELS or (labels % 1).any():
        raise InputError("The atlas image must be 3D, with a whole number for each parcel and 0 elsewhere.")
    image = type(image)(volume.astype(np.int32), image.affine)
    return ParcelImage(image, labels, apply_affine(image.affine, np.argwhere(labelled)), parcels)


def _open(path: Path, limit: int) -> Any:
    import nibabel

    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        block = file.read(540)
    # nibabel reads a header's extensions at once, so the sizes are taken from the bare header first.
    kind = nibabel.Nifti2Header if nibabel.Nifti2Header.may_contain_header(block) else nibabel.Nifti1Header
    if not kind.may_contain_header(block):
        raise ValueError("no NIfTI header")
    header = kind(block[: kind.sizeof_hdr], check=False)
    check_size(
        int(header["vox_offset"]) + math.prod(header.get_data_shape()) * header.get_data_dtype().itemsize,
        limit,
    )
    return nibabel.load(path, keep_file_open=True)


def open_scan(path: Path, limit: int) -> Any:
    """A 4D NIfTI image, or any CIFTI file."""
    with parsing("a NIfTI image"):
        image = _open(path, limit)
    if not is_cifti(image) and (len(image.shape) != 4 or image.shape[3] < FEWEST_VOLUMES):
        raise InputError(f"The image must be 4D, with at least {FEWEST_VOLUMES} volumes.", "wrong_shape")
    return image


def is_cifti(image: Any) -> bool:
    return hasattr(image, "nifti_header")


def read_cifti(image: Any) -> Content:
    """A parcellated series or matrix, as it is: its pipeline has cleaned it."""
    from nibabel.cifti2 import ParcelsAxis, SeriesAxis

    with parsing("a CIFTI file"):
        rows, columns = (image.header.get_axis(axis) for axis in (0, 1))
        if not isinstance(columns, ParcelsAxis) or not isinstance(rows, ParcelsAxis | SeriesAxis):
            raise InputError(
                "This CIFTI file is no parcellated series or matrix. Give a .ptseries.nii or .pconn.nii, as "
                "wb_command -cifti-parcellate makes.",
                "unusable_file",
            )
        check_size(8 * math.prod(image.shape), MOST_PARCELLATED_BYTES)
        content = Content(np.asarray(image.dataobj), columns.name.tolist(), kind="timeseries")
    if isinstance(rows, ParcelsAxis):
        content.kind, content.rows = "matrices", rows.name.tolist()
    return content


def read_image(
    image: Any, atlas: ParcelImage, beside: Companions, tr: float | None, confounds: bool
) -> tuple[Content, str]:
    """The cleaned time series, and a description of the cleaning."""
    from nilearn import signal

    with parsing("a NIfTI image"):
        tr = tr or _repetition_time(image.header, beside.stated("RepetitionTime"))
        series = _parcel_means(image, atlas)
    covered = ~np.isnan(series[0])
    if 2 * covered.sum() < len(covered):
        raise InputError(
            f"The image does not overlap the atlas: {covered.sum()} of {len(covered)} parcels have signal. "
            "Register it to MNI space first, for example with fMRIPrep.",
            "no_overlap",
        )
    regressors, skipped, note = beside.confounds(len(series)) if confounds else (None, 0, "no confounds")
    series = series[skipped:]
    if len(series) < FEWEST_VOLUMES:
        raise InputError(f"Fewer than {FEWEST_VOLUMES} volumes are in the steady state.", "too_short")
    low_pass = LOW_PASS if 2 * LOW_PASS * tr < 1 else None  # A slower scan holds nothing above it.
    with warnings.catch_warnings(action="ignore"):
        series[:, covered] = signal.clean(
            series[:, covered],
            detrend=True,
            standardize="zscore_sample",
            confounds=regressors,
            high_pass=HIGH_PASS,
            low_pass=low_pass,
            t_r=tr,
        )
    cleaning = f"image with TR {tr:g} s, detrended, z-scored, {HIGH_PASS} to {LOW_PASS} Hz, {note}; "
    return Content(series, columns=[f"{label:.0f}" for label in atlas.labels], kind="timeseries"), cleaning


def _repetition_time(header: Any, in_sidecar: float) -> float:
    step, unit = float(header.get_zooms()[3]), header.get_xyzt_units()[1]
    # A step of 1 with no unit is what nibabel writes when nobody set it.
    stated = math.nan if (step, unit) == (1, "unknown") else step * SECONDS.get(unit, 1)
    plausible = [seconds for seconds in (stated, in_sidecar) if 0.05 <= seconds <= 20]
    if not plausible or max(plausible) > 1.01 * min(plausible):
        problem = (
            "The header and the JSON sidecar disagree on the TR"
            if plausible
            else "The header has no usable TR"
        )
        raise InputError(
            f"{problem}. Correct it, or give the TR with", "unknown_tr", option="tr", value="SECONDS"
        )
    return round(plausible[0], 6)


def _parcel_means(image: Any, atlas: ParcelImage) -> np.ndarray:
    """Time × parcels, as nilearn's masker gives it, but in bounded memory and NaN if uncovered."""
    from nibabel.affines import apply_affine
    from nilearn.image import resample_img
    from scipy import sparse

    grid, volumes, count = image.shape[:3], image.shape[3], len(atlas.labels)
    series = np.full((volumes, count), np.nan)
    voxels = np.rint(apply_affine(np.linalg.inv(image.affine), atlas.positions))
    inside = ((voxels >= 0) & (voxels < grid)).all(axis=1)
    if not inside.any():
        return series
    with warnings.catch_warnings(action="ignore"):
        resampled = resample_img(atlas.image, image.affine, grid, interpolation="nearest")
    labels = np.asarray(resampled.dataobj).ravel(order="F")
    members = np.flatnonzero(labels > 0)
    parcels = np.searchsorted(atlas.labels, labels[members])
    sizes = np.bincount(parcels, minlength=count)
    averaging = sparse.csr_array(
        (1 / sizes[parcels], (parcels, np.arange(len(members)))), (count, len(members))
    )
    varies, first = np.zeros(len(labels), bool), None
    step = max(1, VOXELS_AT_ONCE // len(labels))
    for start in range(0, volumes, step):
        block = np.asarray(image.dataobj[..., start : start + step]).reshape(len(labels), -1, order="F")
        if not (finite := np.isfinite(block)).all():
            block = np.where(finite, block, 0)
        first = block[:, :1].copy() if first is None else first
        varies |= (block != first).any(axis=1)
        series[start : start + step] = (averaging @ block[members]).T
    has_signal = varies[np.ravel_multi_index(tuple(voxels[inside].astype(int).T), grid, order="F")]
    coverage = np.bincount(atlas.parcels[inside], has_signal, count) / np.bincount(atlas.parcels)
    series[:, (coverage < LEAST_COVERAGE) | (np.ptp(series, axis=0) == 0)] = np.nan
    return series
