"""Connectomes with a known answer, and the files that other tools would write for them."""

from functools import cache

import numpy as np

from cortexserve.atlas import schaefer100, schaefer_table, to_matrices
from cortexserve.simulate.cohorts import simulate_cohort

ATLAS = schaefer100()
NAMES = list(ATLAS.parcels)
UPPER, LOWER = np.triu_indices(100, 1), np.tril_indices(100, -1)
# The 7-network parcel at each place of the 17-network order.
SEVENTEEN = np.argsort([int(row["index_17"]) for row in schaefer_table()])
SUBCORTEX = [f"Subcortex{letter}{other}" for letter in "ABCDEFG" for other in "abcdefgh"]


@cache
def _vectors():
    return simulate_cohort(12, seed=5).vectors


def true_z(subject=0):
    return _vectors()[subject].copy()


def r_matrix(subject=0):
    return to_matrices(np.tanh(true_z(subject).astype(float)), 1)


def series_of(subject=0, length=150, seed=0):
    """Time × parcels, drawn from a subject's correlations."""
    noise = np.random.default_rng([subject, seed]).standard_normal((length, 100))
    return noise @ np.linalg.cholesky(r_matrix(subject)).T


def z_of(series):
    return np.arctanh(np.corrcoef(series.T)[np.triu_indices(series.shape[1], 1)])


def moved(matrix, order):
    return matrix[np.ix_(order, order)]


def write_table(path, array, header=None, index=None, separator=",", missing="n/a"):
    rows = [[missing if np.isnan(value) else f"{value:.7g}" for value in row] for row in np.atleast_2d(array)]
    if index is not None:
        rows = [[str(name), *row] for name, row in zip(index, rows, strict=True)]
    if header is not None:
        rows.insert(0, [str(name) for name in header])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(separator.join(row) + "\n" for row in rows))
    return path


def write_relmat(path, matrix, names):
    return write_table(path, matrix, ["Node", *names], names, "\t")


def write_xcpd_run(folder, source, series, displacement=0.1, censored=0):
    """One run as XCP-D writes it: three atlases, each as a matrix, a time series and a coverage table."""
    generator = np.random.default_rng(0)
    atlases = {
        "4S156Parcels": (NAMES + SUBCORTEX, np.hstack([series, generator.normal(size=(len(series), 56))])),
        "4S256Parcels": ([*NAMES, *(f"LH_Vis_{n}" for n in range(10, 20))], generator.normal(size=(20, 110))),
        "Glasser": ([f"Right_{name}" for name in SUBCORTEX], generator.normal(size=(20, 56))),
    }
    for label, (names, signals) in atlases.items():
        start = f"{source}_space-MNI152NLin6Asym_seg-{label}_stat-"
        write_relmat(folder / f"{start}pearsoncorrelation_relmat.tsv", np.corrcoef(signals.T), names)
        write_table(folder / f"{start}mean_timeseries.tsv", signals, names, separator="\t")
        write_table(folder / f"{start}coverage_bold.tsv", np.ones(len(names)), names, separator="\t")
    volumes = len(series) + censored
    motion = np.column_stack([np.zeros(volumes), np.full(volumes, displacement)])
    write_table(
        folder / f"{source}_motion.tsv", motion, ["trans_x", "framewise_displacement"], separator="\t"
    )
    outliers = (np.arange(volumes) < censored)[:, None]
    write_table(folder / f"{source}_outliers.tsv", outliers.astype(float), ["framewise_displacement"])
    (folder / f"{source}_space-MNI152NLin6Asym_desc-denoised_bold.nii.gz").write_bytes(b"never opened")


def write_atlas_image(path):
    """100 parcels of 2 × 2 × 2 voxels, in a margin of background."""
    import nibabel

    labels = np.pad(np.arange(1, 101).reshape(5, 5, 4).repeat(2, 0).repeat(2, 1).repeat(2, 2), 1)
    nibabel.Nifti1Image(labels.astype(np.int16), np.diag([4.0, 4, 4, 1])).to_filename(path)
    return path


def write_bold(path, atlas_path, series, tr=2.0, unit="sec", shift=0, crop=slice(None)):
    import nibabel

    atlas = nibabel.load(atlas_path)
    labels = np.asarray(atlas.dataobj)
    volumes = np.vstack([np.zeros(len(series)), 500 + series.T])[labels]
    volumes[labels > 0] += np.random.default_rng(1).normal(0, 0.1, volumes[labels > 0].shape)
    affine = atlas.affine.copy()
    affine[0, 3] += shift
    image = nibabel.Nifti1Image(volumes[:, :, crop].astype(np.float32), affine)
    image.header.set_zooms((*atlas.header.get_zooms(), tr))
    image.header.set_xyzt_units("mm", unit)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(path)
    return path
