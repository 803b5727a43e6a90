import json
import shutil

import numpy as np
import pytest
from scipy.io import savemat

from cortexserve.atlas import to_matrices
from cortexserve.cohort import Cohort, read_files, write_cohort
from cortexserve.errors import InputError
from tests.support.connectome_files import (
    NAMES,
    r_matrix,
    series_of,
    true_z,
    write_atlas_image,
    write_bold,
    write_table,
    write_xcpd_run,
    z_of,
)
from training.prepare.command import main


def matrices(folder, *names):
    """The nth name holds the nth subject's matrix."""
    return [write_table(folder / f"{name}.tsv", r_matrix(number)) for number, name in enumerate(names)]


def assert_scans(files, *subjects):
    np.testing.assert_allclose(files.cohort.vectors, [true_z(subject) for subject in subjects], atol=1e-5)


def statuses(files):
    return {use.file.replace("\\", "/").rpartition("/")[2]: use.status for use in files.account}


@pytest.mark.parametrize("extra", ["hash-0a1b_", "feature-fc_part-mag_", "neverseen-1_"])
def test_an_entity_that_all_share_changes_nothing(tmp_path, extra):
    first, second = series_of(0, 40), series_of(0, 40, seed=1)
    for run, series in {"rest_run-1": first, "rest_run-2": second, "faces": series_of(1, 40)}.items():
        write_xcpd_run(tmp_path / "sub-1/func", f"sub-1_{extra}task-{run}", series)
    write_xcpd_run(tmp_path / "sub-2/func", f"sub-2_{extra}task-faces", first)
    for other in (
        "sub-1/figures/a.svg",
        "README",
        ".bidsignore",
        "desc-aseg_dseg.tsv",
        "sub-1/sub-1_scans.tsv",
    ):
        write_table(tmp_path / other, np.ones(2))
    files = read_files(tmp_path, strict=True)
    np.testing.assert_allclose(files.cohort.vectors, [(z_of(first) + z_of(second)) / 2], atol=1e-5)
    assert sorted(use.file for use in files.account) == sorted(
        str(p) for p in tmp_path.rglob("*") if p.is_file()
    )
    used = [use for use in files.account if use.status == "used"]
    assert [use.file for use in used] == files.cohort.files[0]
    assert [(use.scan, use.file.rpartition("_")[2]) for use in used] == 2 * [
        ("sub-1", name) for name in ("relmat.tsv", "outliers.tsv", "motion.tsv")
    ]
    assert all(use.detail for use in files.account)
    assert read_files(tmp_path, select="task=faces").cohort.ids == ["sub-1", "sub-2"]


@pytest.mark.parametrize("key", ["hash", "reg", "echo", "rec", "desc", "atlas", "neverseen"])
@pytest.mark.parametrize("runs", [("", ""), ("run-1_", "run-2_")])
def test_files_that_differ_in_an_entity_need_a_choice(tmp_path, key, runs):
    matrices(tmp_path, f"sub-1_{runs[0]}{key}-A_relmat", f"sub-1_{runs[1]}{key}-b_relmat")
    with pytest.raises(InputError, match=f"differ in {key}.*select='{key}=A'"):
        read_files(tmp_path)
    assert_scans(read_files(tmp_path, select={key: "b"}), 1)
    both = read_files(tmp_path, select=[f"{key}=a", f"{key}=B"])
    assert_scans(both, 0, 1)
    assert both.cohort.people == ["sub-1", "sub-1"]
    with pytest.raises(InputError, match="they have A, b"):
        read_files(tmp_path, select=f"{key}=c")


def test_one_subjects_rival_files_do_not_stop_the_rest(tmp_path):
    matrices(
        tmp_path, "sub-1_hash-a_relmat", "sub-2_hash-a_relmat", "sub-3_hash-a_relmat", "sub-3_hash-b_relmat"
    )
    files = read_files(tmp_path)
    assert_scans(files, 0, 1)
    assert ["differ in hash" in reason for reason in files.unreadable.values()] == [True, True]


@pytest.mark.parametrize(
    "other",
    [
        "sub-1_run-1_atlas-Schaefer2018p100n7_echo-1_desc-PearsonNilearn_correlations",
        "sub-1_run-1_atlas-Schaefer2018p100n7_desc-PartialNilearn_correlations",
        "sub-1_run-2_atlas-Schaefer2018p100n7_desc-PartialNilearn_correlations",
        "sub-1_run-1_atlas-Schaefer2018p1000n7_desc-PearsonNilearn_correlations",
        "sub-1_run-2_atlas-Glasser_desc-PearsonNilearn_correlations",
        "sub-1_atlas-Schaefer2018p100n7_desc-PearsonNilearn_correlations",
        "sub-1_run-1_atlas-Schaefer2018p100n7_desc-Mean_timeseries",
        "sub-1_run-1_unheardof",
    ],
)
def test_the_stated_rules_choose(tmp_path, other):
    matrices(tmp_path, "sub-1_run-1_atlas-Schaefer2018p100n7_desc-PearsonNilearn_correlations", other)
    assert_scans(read_files(tmp_path, strict=True), 0)


def test_two_pipelines_of_one_study_are_not_two_people(tmp_path):
    matrices(tmp_path / "derivatives", "cpac/sub-1/func/sub-1_relmat", "xcp_d/sub-1/func/sub-1_relmat")
    with pytest.raises(InputError, match="pipeline=xcp_d"):
        read_files(tmp_path)
    files = read_files(tmp_path, select="pipeline=xcp_d")
    assert_scans(files, 1)
    assert files.cohort.ids == ["sub-1"]


def test_echoes_and_phases_are_never_opened(tmp_path):
    atlas, start = write_atlas_image(tmp_path / "atlas.nii"), "sub-1/func/sub-1_task-rest_"
    image = write_bold(
        tmp_path / f"{start}part-mag_space-MNI152NLin6Asym_bold.nii", atlas, series_of(length=40)
    )
    for other in (
        "echo-1_part-mag",
        "part-phase_space-MNI152NLin6Asym",
        "run-2_part-mag",
        "part-mag_space-T1w",
    ):
        (tmp_path / f"{start}{other}_bold.nii").write_bytes(b"never opened")
    assert read_files(tmp_path, atlas_image=atlas, strict=True).cohort.files == [[str(image)]]


@pytest.mark.parametrize(
    "name",
    [
        "7_task-Rest_confounds.csv",
        "sub-7_motion.tsv",
        "sub-7_stat-partial_relmat.tsv",
        "participants.tsv",
        "7.netcc",
    ],
)
def test_a_named_file_is_judged_by_its_content(tmp_path, name):
    files = read_files(write_table(tmp_path / name, series_of()))
    np.testing.assert_allclose(files.cohort.vectors, [z_of(series_of())], atol=1e-5)
    assert_scans(read_files(write_table(tmp_path / name, r_matrix())), 0)
    with pytest.raises(InputError, match=r"table of motion|no table of numbers"):
        read_files(write_table(tmp_path / name, series_of()[:, :6], ["trans_x", *"abcde"]))


def test_content_outranks_a_name(tmp_path):
    z = to_matrices(true_z(), np.inf)
    for name in (
        "ROICorrelation_FisherZ.txt",
        "sub-1_stat-pearsoncorrelation_relmat.tsv",
        "sub-1_timeseries.tsv",
    ):
        assert_scans(read_files(write_table(tmp_path / name, z)), 0)
    savemat(tmp_path / "a.mat", {"Z": r_matrix()})
    assert_scans(read_files(tmp_path / "a.mat"), 0)


@pytest.mark.parametrize("blank", [0, np.nan])
def test_one_triangle_is_a_matrix_even_if_named_a_time_series(tmp_path, blank):
    lower = np.where(np.tri(100, dtype=bool), r_matrix(), blank)
    for matrix in (lower, lower.T):
        assert_scans(read_files(write_table(tmp_path / "sub-1_timeseries.tsv", matrix)), 0)


@pytest.mark.parametrize("alone", [3, 2])
def test_a_stack_beside_its_subjects_counts_nobody_twice(tmp_path, alone):
    stack = to_matrices(np.array([true_z(subject) for subject in range(3)]), np.nan)
    savemat(tmp_path / "resultsROI_Condition001.mat", {"Z": stack.T})
    for number in range(alone):
        savemat(tmp_path / f"resultsROI_Subject00{number + 1}_Condition001.mat", {"Z": stack[number]})
    assert_scans(read_files(tmp_path), *([0, 1, 2] if alone == 3 else [2, 0, 1]))


def test_copies_are_passed_over_but_duplicates_are_left_to_qc(tmp_path):
    (first,) = matrices(tmp_path, "a")
    np.save(tmp_path / "a.npy", r_matrix())
    shutil.copy(first, tmp_path / "b.tsv")
    write_cohort(tmp_path / "cohort.npz", Cohort(["a", "b"], np.array([true_z()] * 2)))
    found = statuses(read_files(tmp_path))
    assert found == {"a.npy": "used", "a.tsv": "passed_over", "b.tsv": "used", "cohort.npz": "passed_over"}


def test_motion_is_the_filtered_motion_of_the_same_run(tmp_path):
    matrices(tmp_path, "sub-1_hash-a_relmat")
    header = ["framewise_displacement", "framewise_displacement_filtered"]
    for name, filtered in {"hash-a": 0.08, "hash-b": 0.2, "hash-a_run-2": 0.3}.items():
        write_table(tmp_path / f"sub-1_{name}_motion.tsv", np.tile([0.35, filtered], (50, 1)), header)
    assert read_files(tmp_path).cohort.mean_fd == pytest.approx([0.08])


def test_a_run_of_other_values_enters_no_mean(tmp_path):
    matrices(tmp_path, "sub-1_run-1_relmat")
    write_table(tmp_path / "sub-1_run-2_relmat.tsv", r_matrix() * (r_matrix() > 0.2), NAMES)
    files = read_files(tmp_path)
    assert_scans(files, 0)
    assert (files.account[1].status, "thresholded" in files.account[1].detail) == ("passed_over", True)
    write_table(tmp_path / "sub-1_run-1_relmat.tsv", r_matrix(1) * (r_matrix(1) > 0), NAMES)
    assert "thresholded" in read_files(tmp_path).cohort.flags[0]


@pytest.mark.parametrize("name", ["participants.tsv", "info/demographics.csv"])
def test_a_table_among_the_scans_is_used(tmp_path, name):
    matrices(tmp_path, "sub-1", "sub-2")
    scores = np.column_stack([np.arange(20) + 30, np.random.default_rng(0).normal(size=(20, 8))])
    write_table(tmp_path / name, scores, ["subject", "age", *"abcdefgh"], range(20))
    files = read_files(tmp_path, strict=True)
    assert (list(files.cohort.phenotype["age"]), files.columns) == ([31, 32], {"id": "subject", "age": "age"})
    assert set(statuses(files).values()) == {"used"}
    (other := tmp_path / "other.csv").write_text("id,age\n1,9\n")
    with pytest.raises(InputError, match=r"disagree.*phenotype=TABLE.*sub-1"):
        read_files(tmp_path)
    np.testing.assert_array_equal(read_files(tmp_path, other).cohort.phenotype["age"], [9, np.nan])
    with pytest.raises(InputError, match="table about subjects"):
        read_files(tmp_path / name)


def test_each_study_has_its_own_table_and_results_are_no_input(tmp_path):
    matrices(tmp_path, "a/sub-01/sub-01_relmat", "b/sub-01/sub-01_relmat", "out/subjects")
    (tmp_path / "out/summary.json").write_text("{}")
    for study in "ab":
        (tmp_path / study / "participants.tsv").write_text(f"participant_id\tsite\nsub-01\t{study}\n")
    cohort = read_files(tmp_path).cohort
    assert (cohort.sites, cohort.people) == (["a", "b"], ["a/sub-01", "b/sub-01"])


def test_the_folders_that_differ_name_the_scans(tmp_path):
    names = ["7/results/rest/fc", "8/results/rest/fc", "sub-9/pre/sub-9_relmat", "sub-9/post/sub-9_relmat"]
    matrices(tmp_path, *names)
    assert read_files(tmp_path).cohort.ids == ["7/fc", "8/fc", "sub-9", "sub-9"]


def test_people_are_ids_without_their_occasions():
    ids = [
        "sub-1_ses-2",
        "sub-1_acq-a_bold",
        "p7_run1",
        "p7_run2",
        "resultsROI_Subject2_Condition1",
        "x#1",
        "scan_2",
    ]
    people = ["sub-1", "sub-1", "p7", "p7", "resultsROI_Subject2", "x#1", "scan_2"]
    assert Cohort(ids, np.zeros((7, 6))).people == people


def test_prepare_takes_the_options_and_accounts_for_the_files(tmp_path, capsys):
    paths = matrices(tmp_path / "in", "sub-1_reg-a_relmat", "sub-1_reg-b_relmat")
    (tmp_path / "in/t.csv").write_text("Nr,Ort\n1,Ulm\n")
    options = ["--select", "reg=b", "--id-column", "Nr", "--site-column", "Ort", "--cohort"]
    main(["--data", str(tmp_path / "in"), "--out", str(tmp_path / "c.npz"), *options])
    assert list(np.load(tmp_path / "c.npz")["site"]) == ["Ulm"]
    listing = json.loads((tmp_path / "c.files.json").read_text())
    assert listing["scans"] == [{"id": "sub-1", "files": [str(paths[1])]}]
    assert [use["status"] for use in listing["account"]] == ["used", "used", "passed_over"]
    assert "Nr as id, Ort as site" in capsys.readouterr().out
