from types import SimpleNamespace

import nibabel
import numpy as np
import pandas as pd
import pytest
from nilearn import datasets
from nilearn.maskers import NiftiLabelsMasker

from cortexserve.cohort import read_cohort
from cortexserve.connectomes.reader import read_connectomes
from cortexserve.errors import InputError, LimitError, UnavailableError
from tests.support.connectome_files import (
    r_matrix,
    series_of,
    write_atlas_image,
    write_bold,
    write_table,
    z_of,
)
from training.prepare.command import main

MOTION = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]


@pytest.fixture
def atlas(tmp_path_factory, monkeypatch):
    path = write_atlas_image(tmp_path_factory.mktemp("atlas") / "atlas.nii.gz")
    monkeypatch.setattr(datasets, "fetch_atlas_schaefer_2018", lambda *_, **__: SimpleNamespace(maps=path))
    return path


def by_masker(image, atlas, tr=2.0, confounds=None):
    masker = NiftiLabelsMasker(
        atlas, detrend=True, standardize="zscore_sample", high_pass=0.01, low_pass=0.1, t_r=tr, reports=False
    )
    return z_of(masker.fit_transform(nibabel.load(image), confounds=confounds))


@pytest.mark.parametrize(("step", "unit", "tr"), [(2, "sec", 2), (800, "msec", 0.8)])
def test_an_image_gives_what_nilearns_masker_gives(tmp_path, atlas, step, unit, tr):
    image = write_bold(tmp_path / "scan.nii.gz", atlas, series_of(), step, unit)
    cohort = read_cohort(image)
    np.testing.assert_allclose(cohort.vectors[0], by_masker(image, atlas, tr), atol=2e-3)
    assert f"TR {tr} s" in cohort.read_as[0]
    assert (cohort.ids, cohort.n_timepoints[0]) == (["scan"], 150)


def test_an_fmriprep_folder_with_confounds(tmp_path, atlas):
    names = [*MOTION, "white_matter", "csf", "global_signal", "framewise_displacement"]
    confounds = np.random.default_rng(0).normal(size=(150, 10))
    confounds[:, -1] = [np.nan] + [0.25] * 149
    series = series_of() + confounds[:, [0]] + confounds[:, [8]]
    start = f"{tmp_path}/sub-01/func/sub-01_task-rest_"
    image = write_bold(tmp_path / f"{start}space-MNI152NLin2009cAsym_desc-preproc_bold.nii.gz", atlas, series)
    table = write_table(tmp_path / f"{start}desc-confounds_timeseries.tsv", confounds, names, separator="\t")
    for other in ("space-T1w_desc-preproc_bold", "desc-brain_mask", "boldref"):
        (tmp_path / f"{start}{other}.nii.gz").write_bytes(b"never opened")
    cohort = read_cohort(tmp_path)
    np.testing.assert_allclose(cohort.vectors[0], by_masker(image, atlas, 2, confounds[:, :8]), atol=2e-3)
    assert cohort.mean_fd[0] == 0.25
    np.testing.assert_allclose(
        read_cohort(image, confounds=False).vectors[0], by_masker(image, atlas), atol=2e-3
    )
    write_table(table, confounds[1:], names, separator="\t")
    with pytest.raises(InputError, match="150 volumes"):
        read_cohort(tmp_path)


def test_parcels_outside_the_field_of_view_are_missing(tmp_path, atlas):
    image = nibabel.load(write_bold(tmp_path / "a.nii", atlas, series_of()))
    volumes = image.get_fdata()
    volumes[np.asarray(nibabel.load(atlas).dataobj) == 31] = 0
    nibabel.Nifti1Image(volumes, image.affine, image.header).to_filename(tmp_path / "b.nii")
    cohort = read_cohort(tmp_path)
    assert cohort.flags == [[], ["missing_parcel"]]
    assert cohort.read_as[1].endswith("LH_Limbic_OFC_1")
    np.testing.assert_allclose(
        np.where(np.isnan(cohort.vectors[1]), *cohort.vectors), cohort.vectors[0], atol=1e-5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shift": 500}, "does not overlap"),
        ({"crop": slice(3)}, "does not overlap"),
        ({"tr": 0}, "no usable TR"),
        ({"tr": 1, "unit": "unknown"}, "no usable TR"),
        ({"tr": 2000}, "no usable TR"),
    ],
)
def test_unusable_images_are_refused(tmp_path, atlas, options, message):
    with pytest.raises(InputError, match=message):
        read_cohort(write_bold(tmp_path / "a.nii.gz", atlas, series_of(length=40), **options))


def test_a_sidecar_that_contradicts_the_header(tmp_path, atlas):
    image = write_bold(tmp_path / "a.nii.gz", atlas, series_of(length=40))
    (tmp_path / "a.json").write_text('{"RepetitionTime": 3}')
    with pytest.raises(InputError, match="disagree"):
        read_cohort(image)
    assert "TR 3 s" in read_cohort(image, tr=3).read_as[0]


def test_an_image_past_the_limit_or_cut_short(tmp_path, atlas):
    image = write_bold(tmp_path / "a.nii.gz", atlas, series_of(length=40))
    image.write_bytes(image.read_bytes()[:5000])
    with pytest.raises(LimitError):
        read_cohort(image, limit=100_000)
    with pytest.raises(InputError, match="cut short"):
        read_cohort(image)


def test_a_failed_download_is_tried_once(tmp_path, atlas, monkeypatch):
    calls = []

    def offline(*_, **__):
        calls.append(1)
        raise ConnectionError

    monkeypatch.setattr(datasets, "fetch_atlas_schaefer_2018", offline)
    for name in "ab":
        write_bold(tmp_path / f"{name}.nii", atlas, series_of(length=40))
    with pytest.raises(UnavailableError, match="atlas_image=FILE"):
        read_connectomes(tmp_path)
    assert len(calls) == 1
    assert len(read_cohort(tmp_path, atlas_image=atlas)) == 2


def test_the_real_atlas_and_confounds_on_a_coarser_grid(tmp_path, real_data):
    from nilearn.image import resample_img

    (atlas,) = (real_data / "atlas").glob("*.nii.gz")
    (confounds,) = (real_data / "connectomes").glob("*confounds*")
    resample_img(atlas, np.diag([5, 5, 5]), interpolation="nearest").to_filename(tmp_path / "coarse.nii")
    coarse = nibabel.load(tmp_path / "coarse.nii")
    nibabel.Nifti1Image(coarse.get_fdata().astype(np.int16), coarse.affine).to_filename(
        tmp_path / "labels.nii"
    )
    image = write_bold(tmp_path / "sub-01_bold.nii", tmp_path / "labels.nii", series_of(length=40))
    (tmp_path / "sub-01_desc-confounds_timeseries.tsv").write_bytes(confounds.read_bytes())
    table = pd.read_csv(confounds, sep="\t")
    cohort = read_cohort(image, atlas_image=atlas)
    expected = by_masker(image, atlas, 2, table[[*MOTION, "white_matter"]])
    np.testing.assert_allclose(np.tanh(cohort.vectors[0]), np.tanh(expected), atol=5e-3)
    assert cohort.mean_fd[0] == pytest.approx(table.framewise_displacement.mean())


def prepare(*words):
    main([str(word) for word in words])


def test_prepare_builds_a_cohort_and_says_what_it_left_out(tmp_path, capsys):
    for subject in (1, 2):
        write_table(tmp_path / f"data/sub-0{subject}.csv", r_matrix(subject))
    (tmp_path / "data/sub-03.csv").write_text("broken")
    (tmp_path / "data/table.csv").write_text("SUB_ID,SITE_ID,DX_GROUP\n2,B,2\n1,A,1\n9,A,1\n")
    words = [
        "--data",
        tmp_path / "data",
        "--phenotype",
        tmp_path / "data/table.csv",
        "--out",
        tmp_path / "c.npz",
    ]
    prepare(*words)
    written = np.load(tmp_path / "c.npz")
    assert [list(written[name]) for name in ("subject", "y", "site")] == [
        ["sub-01", "sub-02"],
        [1, 0],
        ["A", "B"],
    ]
    printed = capsys.readouterr().out
    assert printed.count("Not read") == 1
    assert "match no subject (1): 9" in printed
    with pytest.raises(InputError, match="exists"):
        prepare(*words)


def test_prepare_from_a_stand_in_for_abide(tmp_path, atlas, monkeypatch):
    """nilearn's own fetcher runs, and finds its files already downloaded."""
    home = tmp_path / "ABIDE_pcp"
    image = write_bold(home / "cpac/nofilt_noglobal/Pitt_0050003_func_preproc.nii.gz", atlas, series_of())
    (home / "Phenotypic_V1_0b_preprocessed1.csv").write_text(
        ",SUB_ID,SITE_ID,FILE_ID,DX_GROUP,SEX,FIQ\n0,50002,PITT,no_filename,1,1,9\n1,50003,PITT,Pitt_0050003,2,2,\n"
    )
    monkeypatch.setattr("requests.Session.send", lambda *_, **__: pytest.fail("tried to download"))
    prepare("--abide", "--abide-folder", tmp_path, "--out", tmp_path / "out")
    cohort = read_cohort(tmp_path / "out")
    assert (list(cohort.labels), cohort.sites, list(cohort.phenotype["sex"])) == ([0], ["PITT"], ["F"])
    np.testing.assert_allclose(cohort.vectors[0], by_masker(image, atlas), atol=2e-3)
