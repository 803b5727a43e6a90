import numpy as np
import pandas as pd
import pytest

from cortexserve.cohort import Cohort
from cortexserve.connectomes.phenotype import join_phenotype, read_phenotype
from cortexserve.errors import InputError

ABIDE = "SUB_ID,SITE_ID,DX_GROUP,AGE_AT_SCAN,SEX,FIQ\n51456,Caltech,1,55.4,1,-9999\n7,NYU,2,9.5,2,101\n"
BIDS = "participant_id\tsite\tgroup\tage\tsex\tFIQ\nsub-0051456\tCaltech\tAutism\t55.4\tmale\tn/a\n"
BIDS += "sub-007\tNYU\tTD\t9.5\tF\t101\n"


@pytest.fixture
def join(tmp_path):
    def join(text, ids, **fields):
        (tmp_path / "table.csv").write_text(text)
        return join_phenotype(
            Cohort(ids, np.zeros((len(ids), 6)), **fields), read_phenotype(tmp_path / "table.csv")
        )

    return join


def assert_is_the_two_subjects(cohort):
    assert (list(cohort.labels), cohort.sites) == ([0, 1], ["NYU", "Caltech"])
    others = {name: column for name, column in cohort.phenotype.items() if name not in ("DX_GROUP", "group")}
    assert len(others) == len(cohort.phenotype) - 1
    np.testing.assert_equal(others, {"age": [9.5, 55.4], "sex": ["F", "M"], "FIQ": [101, np.nan]})


@pytest.mark.parametrize(
    "text",
    [
        ABIDE,
        BIDS,
        ABIDE.replace(",", ";").replace(".", ","),
        ABIDE.replace(",", " , ").replace("\n", "\r\n\r\n"),
        "\ufeffOur subjects,,\n,,\n" + ABIDE + ",,,\n",
        ABIDE + ABIDE,
        ABIDE.replace("-9999", '"-9,999"') + "Total,,3,64.9,3,\n",
    ],
)
def test_tables_as_people_save_them(join, text):
    joined = join(text, ["sub-07", "Caltech_0051456_rois_cc200"])
    assert_is_the_two_subjects(joined.cohort)
    assert joined[1:] == ([], [])


def test_a_workbook(tmp_path):
    (tmp_path / "a.csv").write_text(ABIDE)
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"Notes": ["See the next sheet"]}).to_excel(book, sheet_name="About", index=False)
        pd.read_csv(tmp_path / "a.csv").to_excel(book, sheet_name="Subjects", startrow=2, index=False)
    cohort = Cohort(["0007", "51456"], np.zeros((2, 6)))
    assert_is_the_two_subjects(join_phenotype(cohort, read_phenotype(tmp_path / "a.xlsx")).cohort)


def test_mismatches_are_listed_and_stay_unknown(join):
    joined = join(ABIDE, ["7", "stranger_run_7", "cohort#7"], mean_fd=np.array([0.1, 0.2, 0.3]))
    assert joined[1:] == (["51456"], ["stranger_run_7", "cohort#7"])
    np.testing.assert_array_equal(
        [joined.cohort.labels, joined.cohort.mean_fd], [[0, np.nan, np.nan], [0.1, 0.2, 0.3]]
    )
    assert joined.cohort.sites == ["NYU", None, None]


def test_scans_of_one_subject_get_one_id(join):
    assert join(ABIDE, ["0051456_first", "0051456_second", "sub-7"]).cohort.ids == ["51456", "51456", "sub-7"]


def test_sessions_choose_their_rows(join):
    text = "participant_id,session_id,age\nsub-1,ses-1,9\nsub-1,ses-2,11\n"
    cohort = join(text, ["sub-1", "sub-1"], phenotype={"session": np.array(["02", "01"])}).cohort
    assert list(cohort.phenotype["age"]) == [11, 9]


def test_a_table_without_ids_fits_only_rows_without_ids(join):
    assert list(join("asd,age\n1,9\n0,8\n", ["all#1", "all#2"]).cohort.labels) == [1, 0]
    with pytest.raises(InputError, match="no id column"):
        join("asd,age\n1,9\n0,8\n", ["a", "b"])


@pytest.mark.parametrize(
    ("column", "cells", "labels"),
    [
        ("diagnosis", "1 0", [np.nan, np.nan]),
        ("DX", "0 3", [np.nan, np.nan]),
        ("label", "1 0", [np.nan, np.nan]),
        ("DX_GROUP", "PD control", [np.nan, np.nan]),
        ("autism_score", "1 0", [np.nan, np.nan]),
        ("autism_diagnosis", "1.0 0.0", [1, 0]),
        ("clinical_dx", "TD Autism", [0, 1]),
        ("ASD", "no yes", [0, 1]),
        ("diagnosis", "\uff21\uff33\uff24 control", [1, 0]),  # ASD in full-width letters
        ("Group", "ASD ADHD", [1, np.nan]),
        ("DX_GROUP", "2 -9999", [0, np.nan]),
        ("group", "patient control", [np.nan, np.nan]),
        ("DX_GROUP", "1 0", None),
        ("asd", "1 2", None),
    ],
)
def test_diagnosis_is_read_or_refused_never_guessed(join, column, cells, labels):
    text = "id,{}\na,{}\nb,{}\n".format(column, *cells.split())
    if labels is None:
        with pytest.raises(InputError, match="which code means ASD"):
            join(text, ["a", "b"])
    else:
        cohort = join(text, ["a", "b"]).cohort
        np.testing.assert_array_equal(cohort.labels, labels)
        assert column in cohort.phenotype


def test_only_abides_sex_codes_are_translated(join):
    assert list(join("id,sex\na,1\nb,2\n", ["a", "b"]).cohort.phenotype["sex"]) == ["1", "2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ABIDE + "007,NYU,1,9.5,2,101\n7,NYU,1,9.5,2,101\n", "2 phenotype rows"),
        (ABIDE + "8,New York, NY,1,9.5,2,101\n", "Line 4"),
        ("id,age,age\n7,1,2\n", "Two different columns"),
        ("id,age\n", "header"),
        ("a,b\n1,2\n", "header"),
        ("id,age\n8,1\n", "No row"),
        ("id,age\n7,9\n8,about 9\n", "Row 2 of the column age.*8 has 'about 9'"),
    ],
)
def test_refusals(join, text, message):
    with pytest.raises(InputError, match=message):
        join(text, ["7"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_usual_encoding(tmp_path, encoding, newline):
    rows = ["id,site,dx", *(f"{n},Bern,TD" for n in range(300)), "300,Zürich,ASD\xa0"]
    (tmp_path / "a.csv").write_bytes(newline.join(rows).encode(encoding))
    facts = read_phenotype(tmp_path / "a.csv").facts
    assert (facts.sites[-2:], list(facts.labels[-2:])) == (["Bern", "Zürich"], [0, 1])


@pytest.mark.parametrize("ids", ["ScanDir ID", "PatientID", "study_id", "Subject Number"])
@pytest.mark.parametrize("site", ["study_site", "ImagingCentre", "scan site name"])
def test_a_columns_last_word_gives_its_role(join, ids, site):
    text = f"family_id,site_visits,{site},{ids},IQ\n8,1,north,7,-999\n7,2,south,8,-99.0\n9,3,south,9,99\n"
    cohort = join(text, ["7", "8", "9"]).cohort
    assert cohort.sites == ["north", "south", "south"]
    np.testing.assert_array_equal(cohort.phenotype["IQ"], [np.nan, np.nan, 99])


def test_the_user_names_the_columns(tmp_path):
    (path := tmp_path / "a.csv").write_text("Scans\nsubject,scan,site,Ort\nann,k1,arm,Ulm\nann,k2,leg,Kiel\n")
    table = read_phenotype(path, id_column="scan", site_column="ort")
    cohort = join_phenotype(Cohort(["k2", "k1"], np.zeros((2, 6))), table).cohort
    assert (cohort.sites, cohort.people) == (["Kiel", "Ulm"], ["ann", "ann"])
    with pytest.raises(InputError, match=r"lacks the site column.*subject, scan, site, Ort"):
        read_phenotype(path, site_column="clinic")


def test_abides_own_table(real_data):
    known = np.load(real_data / "abide/cohort.npz")
    cohort = Cohort(
        [f"{site}_{n:07d}_rois" for site, n in zip(known["site"], known["subject"], strict=True)], known["X"]
    )
    joined = join_phenotype(cohort, read_phenotype(real_data / "abide/Phenotypic_V1_0b_preprocessed1.csv"))
    assert (len(joined.rows_without_subject), joined.subjects_without_row) == (1112 - 1035, [])
    assert joined.cohort.sites == list(known["site"])
    np.testing.assert_array_equal(joined.cohort.labels, known["y"])
    np.testing.assert_allclose(joined.cohort.mean_fd, known["mean_fd"])
    np.testing.assert_array_equal(joined.cohort.phenotype["sex"] == "M", known["sex"] == 1)
