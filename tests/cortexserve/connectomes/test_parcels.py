import nibabel
import numpy as np
import pytest
from nibabel import cifti2

from cortexserve.atlas import atlas_for, schaefer_table
from cortexserve.cohort import read_cohort, read_files, write_cohort
from cortexserve.errors import InputError
from tests.support.connectome_files import (
    ATLAS,
    NAMES,
    moved,
    r_matrix,
    series_of,
    true_z,
    write_relmat,
    write_table,
    z_of,
)

SHUFFLE = np.random.default_rng(0).permutation(100)
REGIONS = [f"{side}_Gyrus_{letter}" for side in ("Left", "Right") for letter in "ABCDEF"]


@pytest.mark.parametrize("naming", ["name", "name_17"])
@pytest.mark.parametrize(
    "spell",
    [
        lambda side, rest: f"Schaefer100.{side[0]}_{rest}".lower(),
        lambda side, rest: f"{side} {rest}".replace("LH", "Left").replace("RH", "Right").replace("_", " "),
        lambda side, rest: f"ctx-{side.lower()}-7Networks_{side}_{rest}".replace(f"_{side}", ""),
        lambda side, rest: f"ctx-{side.lower()}-7Networks_{side}_{rest}",
        lambda side, rest: f"{rest}_{side[0]}",
        lambda side, rest: f"{side} {rest}".replace("SomMot", "Som Mot").replace("ExStr", "Ex Str"),
        lambda side, rest: f"X7Networks{side}.{rest.replace('_', '.')}",
        lambda side, rest: f"atlas.hemi-{side[0]}_{rest} (-3,40,12)",
    ],
)
def test_names_match_however_they_are_spelled(tmp_path, spell, naming):
    names = [spell(*schaefer_table()[parcel][naming].split("_", 1)) for parcel in SHUFFLE]
    cohort = read_cohort(write_relmat(tmp_path / "a.tsv", moved(r_matrix(), SHUFFLE), names))
    np.testing.assert_allclose(cohort.vectors[0], true_z(), atol=1e-5)
    assert "parcel names" in cohort.read_as[0]


@pytest.mark.parametrize("atlas", [ATLAS, None])
@pytest.mark.parametrize(
    ("first", "lost", "strays"),
    [
        (1, [60], [3455]),
        (1, [], [3455]),
        (1, [0, 99], [200, 0]),
        (1, [60], [101]),
        (0, [60], []),
    ],
)
def test_numbered_parcels_go_by_their_numbers(tmp_path, atlas, first, lost, strays):
    series, kept = series_of(), np.delete(np.arange(100), lost)
    columns = np.hstack([series[:, kept], series_of(1)[:, : len(strays)]])
    header = [f"#{number}" for number in (*(kept + first), *strays)]
    cohort = read_cohort(write_table(tmp_path / "a.1D", columns, header), atlas=atlas)
    series[:, lost] = np.nan
    np.testing.assert_allclose(cohort.vectors[0], z_of(series), atol=1e-5)
    assert cohort.flags == [["missing_parcel"] * bool(lost)]


def test_another_atlass_odd_file_is_placed_by_the_rest(tmp_path):
    series = series_of()[:, :40]
    for name in "bc":
        write_table(tmp_path / f"{name}.1D", series, range(1, 41))
    write_table(tmp_path / "a.1D", np.roll(series, -1, 1), [*range(2, 41), 3455])
    cohort = read_cohort(tmp_path)
    series[:, 0] = np.nan
    np.testing.assert_allclose(cohort.vectors[0], z_of(series), atol=1e-5)
    assert cohort.atlas == atlas_for(40)


def test_an_atlas_that_skips_numbers_keeps_its_columns(tmp_path):
    series = series_of()[:, :40]
    path = write_table(tmp_path / "a.1D", series, np.delete(np.arange(1, 43), [5, 20]))
    for atlas in (None, atlas_for(40)):
        np.testing.assert_allclose(read_cohort(path, atlas=atlas).vectors[0], z_of(series), atol=1e-5)


def test_101_columns_are_parcels_unless_the_first_is_ids_or_times(tmp_path):
    series = np.column_stack([series_of(), series_of(1)[:, 0]])
    for array, header in ((series, None), (np.corrcoef(series.T), None), (series, range(101))):
        cohort = read_cohort(write_table(tmp_path / "a.csv", array, header))
        np.testing.assert_allclose(cohort.vectors[0], z_of(series), atol=1e-5)
    for index in (np.arange(150), (0.72 * np.arange(150)).round(2)):
        cohort = read_cohort(write_table(tmp_path / "a.csv", series_of(), None, index))
        np.testing.assert_allclose(cohort.vectors[0], z_of(series_of()), atol=1e-5)


def test_parcellated_cifti(tmp_path):
    cortex = cifti2.BrainModelAxis.from_mask(np.ones(100, bool), name="cortex_left")
    parcels = cifti2.ParcelsAxis.from_brain_models([(NAMES[n], cortex[n : n + 1]) for n in SHUFFLE])
    series, times = series_of()[:, SHUFFLE], cifti2.SeriesAxis(0, 0.8, 150)
    cifti2.Cifti2Image(series, (times, parcels)).to_filename(tmp_path / "a.ptseries.nii")
    cifti2.Cifti2Image(np.corrcoef(series.T), (parcels, parcels)).to_filename(tmp_path / "b.pconn.nii")
    cifti2.Cifti2Image(series, (times, cortex)).to_filename(tmp_path / "c.dtseries.nii")
    cohort = read_cohort(tmp_path)
    np.testing.assert_allclose(cohort.vectors, [z_of(series_of())] * 2, atol=1e-5)
    assert (cohort.ids, cohort.n_timepoints[0]) == (["a", "b"], 150)
    with pytest.raises(InputError, match="cifti-parcellate"):
        read_cohort(tmp_path / "c.dtseries.nii")


def test_another_atlas_keeps_its_names(tmp_path):
    matrix, order = r_matrix()[:12, :12], np.arange(12)[::-1]
    for name in "bc":
        write_relmat(tmp_path / f"in/{name}.tsv", matrix, REGIONS)
    respelled = [f"atlas.{REGIONS[n].replace('Left_', 'lh ').replace('Right_', 'rh ')}" for n in order]
    write_relmat(tmp_path / "in/a.tsv", moved(matrix, order), respelled)
    write_relmat(tmp_path / "in/d.tsv", matrix, [f"Sulcus{letter}" for letter in "ABCDEFGHIJKL"])
    files = read_files(tmp_path / "in")
    np.testing.assert_allclose(
        files.cohort.vectors, [np.arctanh(matrix[np.triu_indices(12, 1)])] * 3, atol=1e-5
    )
    assert ["another atlas" in reason for reason in files.unreadable.values()] == [True]
    write_cohort(tmp_path / "c.npz", files.cohort.take([0]))
    assert list(read_cohort(tmp_path / "c.npz").atlas.parcels) == REGIONS


@pytest.mark.parametrize("header", [None, REGIONS[::-1]])
def test_a_dseg_table_and_image_describe_another_atlas(tmp_path, header):
    write_table(tmp_path / "in/sub-1/sub-1_seg-Toy_timeseries.tsv", series_of()[:, :12], header)
    (folder := tmp_path / "in/atlases").mkdir()
    for atlas, names in {"Other": "abcdefghijkl", "Toy": REGIONS}.items():
        rows = [f"{10 * n + 10}\t{name}\t{name[-1]}\n" for n, name in enumerate(names)]
        (folder / f"atlas-{atlas}_dseg.tsv").write_text("index\tlabel\tnetwork_label\n" + "".join(rows[::-1]))
    labels = np.pad(10 * np.arange(1, 13).reshape(2, 2, 3).repeat(3, 0).repeat(3, 1).repeat(3, 2), 2)
    image = nibabel.Nifti1Image(labels.astype(np.int16), np.diag([4.0, 4, 4, 1]))
    image.to_filename(folder / "atlas-Toy_dseg.nii.gz")
    write_cohort(tmp_path / "c.npz", read_cohort(tmp_path / "in"))
    atlas = read_cohort(tmp_path / "c.npz").atlas
    assert list(atlas.parcels) == (header or REGIONS)
    assert list(atlas.networks) == [name[-1] for name in atlas.parcels]
    centres = [
        4 * np.argwhere(labels == 10 * REGIONS.index(name) + 10).mean(axis=0) for name in atlas.parcels
    ]
    np.testing.assert_allclose(atlas.centroids, centres)
