import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from cortexserve.atlas import schaefer_table, to_matrices
from cortexserve.connectomes.reader import read_connectomes
from cortexserve.errors import InputError, LimitError
from tests.support.connectome_files import (
    ATLAS,
    LOWER,
    NAMES,
    SEVENTEEN,
    UPPER,
    moved,
    r_matrix,
    series_of,
    true_z,
    write_relmat,
    write_table,
    write_xcpd_run,
    z_of,
)

SHUFFLE = np.random.default_rng(0).permutation(100)
SHUFFLED_NAMES = [NAMES[parcel] for parcel in SHUFFLE]
THREE = np.array([true_z(subject) for subject in range(3)])
EDGE_NAMES = [f"{NAMES[first]}-{NAMES[second]}" for first, second in zip(*LOWER, strict=True)]


def read(path, **options):
    cohort, unreadable = read_connectomes(path, **options)
    assert unreadable == []
    return cohort


def with_text(path, before="", after="", change=lambda text: text):
    path.write_text(before + change(path.read_text()) + after)


def conn(path, z, names):
    extra = np.ones((100, 2, *z.shape[2:]))
    cells = np.array([f"atlas.7Networks_{name}" for name in names], object)
    savemat(
        path, {"Z": np.hstack([z, extra]), "names": cells, "names2": [*cells, "Grey", "CSF"], "DOF": 90.0}
    )


ONE_MATRIX = {
    "plain.csv": lambda path, r: write_table(path, r),
    "spaced.csv": lambda path, r: write_table(path, r, ["Node", *NAMES], NAMES, " , "),
    "numpy.txt": lambda path, r: np.savetxt(path, r, header="made with numpy"),
    "matlab.txt": lambda path, r: np.savetxt(path, r, "%16.7e", ""),
    "pandas.csv": lambda path, r: pd.DataFrame(r).to_csv(path),
    "pandas_no_index.tsv": lambda path, r: pd.DataFrame(r).to_csv(path, sep="\t", index=False),
    "pandas_no_header.csv": lambda path, r: pd.DataFrame(r).to_csv(path, header=False),
    "german.csv": lambda path, r: pd.DataFrame(r, NAMES, NAMES).to_csv(path, sep=";", decimal=","),
    "book.xlsx": lambda path, r: pd.DataFrame(r, NAMES, NAMES).to_excel(path, startrow=2, startcol=1),
    "r.txt": lambda path, r: write_table(path, r, [f'"V{n}"' for n in range(1, 101)], range(1, 101), " "),
    "shuffled.tsv": lambda path, r: write_relmat(path, moved(r, SHUFFLE), SHUFFLED_NAMES),
    "upper.tsv": lambda path, r: write_relmat(path, np.triu(moved(r, SHUFFLE)), SHUFFLED_NAMES),
    "lower.tsv": lambda path, r: write_relmat(path, np.tril(moved(r, SHUFFLE)), SHUFFLED_NAMES),
    "rows_apart.csv": lambda path, r: write_table(path, r[SHUFFLE], ["", *NAMES], SHUFFLED_NAMES),
    "row_names.csv": lambda path, r: write_table(path, moved(r, SHUFFLE), None, SHUFFLED_NAMES),
    "numbers.csv": lambda path, r: write_table(path, moved(r, SHUFFLE), SHUFFLE + 1),
    "titled.csv": lambda path, r: with_text(
        write_table(path, r, NAMES), "\ufeffStudy 2,,\n\n", "\n,,\nEnd\n"
    ),
    "trailing.csv": lambda path, r: with_text(
        write_table(path, r), change=lambda t: t.replace("\n", ",\r\n")
    ),
    "giga.tsv": lambda path, r: write_table(path, r - 0.5 * np.eye(100), range(1, 101), separator="\t"),
    "row.csv": lambda path, r: write_table(path, np.arctanh(r[UPPER])),
    "series.csv": lambda path, r: pd.Series(np.arctanh(r[UPPER])).to_csv(path),
    "column.txt": lambda path, r: np.savetxt(path, np.arctanh(r[LOWER])),
    "flat.npy": lambda path, r: np.save(path, r.ravel()),
    "seventeen.npy": lambda path, r: np.save(path, moved(r, SEVENTEEN)),
    "named.npz": lambda path, r: np.savez(path, fc=moved(r, SHUFFLE), labels=np.array(SHUFFLED_NAMES, "S")),
    "any.mat": lambda path, r: savemat(path, {"FC": r, "tr": 2.0, "info": {"a": 1}}, do_compression=True),
    "conn.mat": lambda path, r: conn(path, moved(to_matrices(true_z(), np.nan), SHUFFLE), SHUFFLED_NAMES),
    "dpabi.txt": lambda path, r: np.savetxt(path, to_matrices(true_z(), np.inf), delimiter="\t"),
}


@pytest.mark.parametrize("name", ONE_MATRIX)
def test_one_connectome_as_tools_write_it(tmp_path, name):
    ONE_MATRIX[name](tmp_path / name, r_matrix())
    for atlas in (ATLAS, None):
        cohort = read(tmp_path / name, atlas=atlas)
        np.testing.assert_allclose(cohort.vectors, [true_z()], atol=1e-5)
        assert (cohort.ids, cohort.flags) == ([name.partition(".")[0]], [[]])


IDS = ["007", "008", "010"]
MANY = {
    "ids.csv": lambda path: write_table(path, THREE, None, IDS),
    "header.csv": lambda path: write_table(path, THREE, ["subject", *range(4950)], IDS),
    "pandas.csv": lambda path: pd.DataFrame(THREE, IDS).to_csv(path),
    "any_name.csv": lambda path: pd.DataFrame(THREE, IDS).rename_axis("Patient").to_csv(path),
    "ids_last.csv": lambda path: pd.DataFrame(THREE).assign(subject_id=IDS).to_csv(path),
    "columns.csv": lambda path: pd.DataFrame(THREE.T, columns=[f"s{n}" for n in IDS]).to_csv(
        path, index=False
    ),
    "edges.csv": lambda path: write_table(path, to_matrices(THREE)[:, *LOWER], ["id", *EDGE_NAMES], IDS),
    "stack.npz": lambda path: np.savez(path, matrices=to_matrices(np.tanh(THREE), 1), ids=IDS),
    "each.npz": lambda path: np.savez(path, **dict(zip(IDS, THREE, strict=True))),
    "stack.mat": lambda path: savemat(path, {"fc": to_matrices(np.tanh(THREE), 1).T, "subject": IDS}),
}


@pytest.mark.parametrize("name", MANY)
def test_many_subjects_in_one_file(tmp_path, name):
    MANY[name](tmp_path / name)
    cohort = read(tmp_path / name)
    np.testing.assert_allclose(cohort.vectors, THREE, atol=1e-5)
    assert [name.removeprefix("s") for name in cohort.ids] == IDS


def test_facts_beside_the_edges_are_kept(tmp_path):
    facts = pd.DataFrame(
        {"SUB_ID": IDS, "site": ["A", "B", "A"], "DX_GROUP": [1, 2, 2], "FIQ": [99, 100, 101]}
    )
    pd.concat([facts, pd.DataFrame(THREE).add_prefix("edge_")], axis=1).to_csv(
        tmp_path / "a.csv", index=False
    )
    cohort = read(tmp_path / "a.csv")
    assert (cohort.ids, cohort.sites, list(cohort.labels)) == (IDS, ["A", "B", "A"], [1, 0, 0])
    assert list(cohort.phenotype["FIQ"]) == [99, 100, 101]
    np.testing.assert_allclose(cohort.vectors, THREE, atol=1e-6)


@pytest.mark.parametrize("length", [60, 100, 120])
@pytest.mark.parametrize(
    "write",
    [
        lambda path, series: write_table(path, series, [f"#{n}" for n in range(1, 101)], separator="\t"),
        lambda path, series: write_table(path, series[:, SHUFFLE], SHUFFLED_NAMES),
        lambda path, series: write_table(path, series, ["time", *NAMES], 0.8 * np.arange(len(series))),
        lambda path, series: write_table(path, series.T, None, NAMES),
        lambda path, series: write_table(path, series.T),
    ],
)
def test_time_series(tmp_path, write, length):
    series = series_of(length=length)
    cohort = read(write(tmp_path / "scan.1D", series))
    np.testing.assert_allclose(cohort.vectors[0], z_of(series), atol=1e-5)
    assert cohort.n_timepoints[0] == length


@pytest.mark.parametrize("naming", ["name_17", "old_name", "old_name_17"])
def test_every_naming_decides_the_order(tmp_path, naming):
    names = [f"b'17Networks_{schaefer_table()[parcel][naming]}'" for parcel in SHUFFLE]
    cohort = read(write_table(tmp_path / "a.csv", moved(r_matrix(), SHUFFLE), names))
    np.testing.assert_allclose(cohort.vectors[0], true_z(), atol=1e-5)


@pytest.mark.parametrize(
    "names", [[*NAMES[:-1], "LH_Vis_10"], [*NAMES[:-1], NAMES[0]], [f"Gyrus{n}_L" for n in range(100)]]
)
def test_another_atlas_is_refused_by_its_names(tmp_path, names):
    with pytest.raises(InputError, match="Schaefer-100") as refusal:
        read(write_relmat(tmp_path / "a.tsv", r_matrix(), names))
    assert refusal.value.code == "wrong_atlas"


@pytest.mark.parametrize("lost", [0, 30, 99])
@pytest.mark.parametrize("form", ["n/a", "empty", "empty named", "dropped", "dropped number"])
def test_missing_parcels_keep_their_place(tmp_path, form, lost):
    matrix, kept, path = r_matrix(), np.delete(np.arange(100), [lost, 50]), tmp_path / "a.csv"
    matrix[[lost, 50]] = matrix[:, [lost, 50]] = np.nan
    {
        "n/a": lambda: write_relmat(path, matrix, NAMES),
        "empty": lambda: write_table(path, matrix, missing=""),
        "empty named": lambda: pd.DataFrame(matrix, NAMES, NAMES).to_csv(path),
        "dropped": lambda: write_table(path, moved(matrix, kept), np.array(NAMES)[kept]),
        "dropped number": lambda: write_table(path, moved(matrix, kept), kept + 1),
    }[form]()
    cohort = read(path)
    np.testing.assert_allclose(cohort.vectors[0], np.arctanh(matrix[UPPER]), atol=1e-5)
    assert cohort.flags == [["missing_parcel"]]
    assert NAMES[lost] in cohort.read_as[0]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: write_table(path, r_matrix()[:80]), "cut short"),
        (lambda path: write_table(path, r_matrix()[:80], ["", *NAMES], NAMES[:80]), "cut short"),
        (lambda path: with_text(write_table(path, r_matrix()), change=lambda text: text[:-300]), "Line 100"),
        (lambda path: write_table(path, r_matrix() + np.triu(np.full((100, 100), 0.1), 1)), "not symmetric"),
        (lambda path: write_table(path, np.random.default_rng(0).normal(size=(100, 100))), "not symmetric"),
        (lambda path: write_table(path, r_matrix() - np.eye(100)), "values='r'"),
        (lambda path: write_table(path, r_matrix()[:98, :98]), "98 × 98"),
        (lambda path: write_table(path, np.hstack([series_of(0, 100), series_of(1, 100)])), "100 × 200"),
        (lambda path: path.write_bytes(bytes(range(256))), "not text"),
        (lambda path: path.write_text(""), "no rows of numbers"),
        (lambda path: None, "no such file"),
    ],
)
def test_refusals_name_the_cause(tmp_path, write, message):
    write(tmp_path / "a.csv")
    with pytest.raises(InputError, match=rf"^a\.csv: .*{message}"):
        read(tmp_path / "a.csv", atlas=ATLAS)


def test_one_bad_file_does_not_stop_the_rest(tmp_path):
    for subject in (10, 2):
        write_table(tmp_path / f"s{subject}.csv", r_matrix(subject))
    write_table(tmp_path / "other_atlas.csv", r_matrix()[:50, :50])
    (tmp_path / "broken.mat").write_bytes(b"")
    (tmp_path / "notes.pdf").write_bytes(b"")
    steps = []
    cohort, unreadable = read_connectomes(tmp_path, progress=lambda *step: steps.append(step))
    assert cohort.ids == ["s2", "s10"]
    assert [path.name for path, _ in unreadable] == ["broken.mat", "other_atlas.csv"]
    assert steps == [(done, 4) for done in range(1, 5)]


def test_an_xcpd_folder(tmp_path):
    first, second, other = series_of(0, 40), series_of(0, 80, seed=1), series_of(1, 40)
    folder = tmp_path / "sub-01/func"
    write_xcpd_run(folder, "sub-01_task-rest_run-1", first, displacement=0.4, censored=5)
    write_xcpd_run(folder, "sub-01_task-rest_run-2", second, displacement=0.1)
    write_xcpd_run(folder, "sub-01_task-rest", np.vstack([first, second]))
    write_xcpd_run(folder, "sub-01_task-nback", other)
    for session in "ab":
        write_xcpd_run(tmp_path / f"sub-02/ses-{session}/func", f"sub-02_ses-{session}_task-rest", other)
    write_table(tmp_path / "atlases/atlas-4S156Parcels_dseg.tsv", np.ones((3, 3)))
    for given in (tmp_path, sorted(tmp_path.glob("sub-*/**/func/*"))):
        cohort = read(given)
        assert cohort.ids == ["sub-01", "sub-02", "sub-02"]
        assert list(cohort.phenotype["session"]) == ["", "a", "b"]
        expected = [(z_of(first) + 2 * z_of(second)) / 3, z_of(other), z_of(other)]
        np.testing.assert_allclose(cohort.vectors, expected, atol=1e-5)
        np.testing.assert_allclose([cohort.n_timepoints, cohort.mean_fd], [[120, 40, 40], [0.2, 0.1, 0.1]])
    with pytest.raises(InputError, match="4S156"):
        read(list(folder.glob("*4S256*")), atlas=ATLAS)


def test_xcpds_interpolated_volumes_are_left_out(tmp_path):
    series = series_of(length=50)
    write_table(tmp_path / "sub-1_seg-4S156Parcels_stat-mean_timeseries.tsv", series, NAMES, separator="\t")
    write_table(
        tmp_path / "sub-1_outliers.tsv", np.repeat([[1.0], [0.0]], [9, 41], 0), ["framewise_displacement"]
    )
    np.testing.assert_allclose(read(tmp_path).vectors[0], z_of(series[9:]), atol=1e-5)


def test_a_giga_connectome_folder(tmp_path):
    name = "sub-1_task-rest_seg-Schaefer2018{}Parcels7Networks_meas-PearsonCorrelation_desc-{}_relmat.tsv"
    write_table(tmp_path / name.format(1000, "simple"), r_matrix(1), range(100), separator="\t")
    chosen = write_table(tmp_path / name.format(100, "simple"), r_matrix(), range(100), separator="\t")
    (tmp_path / "sub-1_task-rest_desc-simple_timeseries.json").write_text(
        '{"MeanFramewiseDisplacement": 0.2}'
    )
    cohort = read(tmp_path)
    np.testing.assert_allclose(cohort.vectors[0], true_z(), atol=1e-5)
    assert cohort.mean_fd[0] == 0.2
    shutil.copy(chosen, tmp_path / name.format(100, "scrubbing"))
    with pytest.raises(InputError, match="select='desc=simple'"):
        read(tmp_path)


def test_a_dpabi_folder_gives_each_subject_once(tmp_path):
    for prefix, array in {
        "ROICorrelation_FisherZ": to_matrices(true_z(), np.inf),
        "ROISignals": THREE,
    }.items():
        savemat(tmp_path / f"{prefix}_Sub_001.mat", {prefix: array})
        np.savetxt(tmp_path / f"{prefix}_Sub_001.txt", array)
    cohort = read(tmp_path)
    assert cohort.ids == ["Sub_001"]
    np.testing.assert_allclose(cohort.vectors[0], true_z(), atol=1e-6)


def test_conn_with_several_subjects(tmp_path):
    conn(tmp_path / "resultsROI_Condition001.mat", to_matrices(THREE, np.nan).T, NAMES)
    np.testing.assert_array_equal(read(tmp_path).vectors, THREE)


def test_names_outside_bids_are_never_merged(tmp_path):
    for subject, visit in enumerate(("pre", "post", "visit-3")):
        write_table(tmp_path / f"sub-01_{visit}_connectivity.csv", r_matrix(subject))
    cohort = read(tmp_path)
    assert cohort.ids == ["sub-01"] * 3
    np.testing.assert_allclose(cohort.vectors, THREE[[1, 0, 2]], atol=1e-5)


def test_a_spreadsheets_remarks_and_totals_are_no_data(tmp_path):
    table = pd.DataFrame(THREE, IDS).add_prefix("edge").sort_index(axis=1)
    table.loc["Total"] = table.sum()
    table.assign(remarks="checked").to_csv(tmp_path / "a.csv")
    cohort = read(tmp_path)
    assert (cohort.ids, list(cohort.phenotype["remarks"])) == (IDS, ["checked"] * 3)
    np.testing.assert_allclose(cohort.vectors, THREE, atol=1e-6)


def test_a_word_in_the_first_row_does_not_cost_a_parcel(tmp_path):
    path = write_table(tmp_path / "a.csv", series_of(), NAMES)
    with_text(path, change=lambda text: text.replace("\n", "\nabout ", 1))
    with pytest.raises(InputError, match="Line 2, column 1 is not a number"):
        read(path)


@pytest.mark.posix
def test_folders_tell_subjects_apart(tmp_path):
    for name in ("a/sub-01/sub-01_relmat.tsv", "b/sub-01/sub-01_relmat.tsv", "c/x/fc.csv", "c/y/fc.csv"):
        write_table(tmp_path / name, r_matrix())
    (tmp_path / "c/loop").symlink_to(tmp_path)
    assert read(tmp_path).ids == ["a/sub-01", "b/sub-01", "x/fc", "y/fc"]


@pytest.mark.parametrize("name", ["a.npz", "a.mat", "a.xlsx"])
def test_a_small_file_that_unpacks_past_the_limit(tmp_path, name):
    path, zeros = tmp_path / name, np.zeros((50, 4950))
    if name == "a.mat":
        savemat(path, {"X": zeros}, do_compression=True)
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("X.npy", zeros.tobytes())
    assert path.stat().st_size < 10_000
    with pytest.raises(LimitError, match="limit of 1 MiB"):
        read(path, limit=2**20)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled(tmp_path):
    trap = np.array([Trap(tmp_path / "ran")])
    np.save(tmp_path / "a.npy", trap)
    np.savez(tmp_path / "a.npz", X=THREE, site=trap)
    for name in ("a.npy", "a.npz"):
        with pytest.raises(InputError, match="Python objects"):
            read(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_real_connectomes(real_data):
    cohort, unreadable = read_connectomes(real_data / "connectomes", atlas=ATLAS)
    assert [path.name for path, _ in unreadable] == ["enigma_funcLabels_ctx_schaefer_100.csv"]
    assert cohort.flags == [["thresholded"] * ("enigma" in name) for name in cohort.ids]
    for name, vector in zip(cohort.ids, cohort.vectors, strict=True):
        (path,) = (real_data / "connectomes").glob(f"{name}*")
        separator = "," if path.suffix == ".csv" else None
        edges = (np.load(path) if path.suffix == ".npy" else np.loadtxt(path, delimiter=separator))[UPPER]
        np.testing.assert_allclose(vector, edges if "enigma" in name else np.arctanh(edges), atol=1e-6)


def test_real_time_series_of_another_atlas(real_data):
    path = real_data / "abide/Caltech_0051456_rois_cc200.1D"
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(read(path).vectors[0], z_of(np.loadtxt(path)), atol=1e-6)
    with pytest.raises(InputError, match="146 × 200"):
        read(path, atlas=ATLAS)
