from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from cortexserve.atlas import Atlas
from cortexserve.errors import InputError
from cortexserve.simulate.cohorts import planted_edges, simulate_cohort
from models.connectome import analyse, assess, load_connectome_model
from models.connectome.loading import save_connectome_model

PD = {"target": "Group", "groups": ("pd", "control"), "permutations": 199}


def simulated(subjects=60, **options):
    """A study of Parkinson's disease, with an atlas of its own."""
    cohort = simulate_cohort(subjects, **{"sites": 2, "parcels": 14, "effect": 0.25} | options)
    cohort.phenotype["group"] = np.where(cohort.labels == 1, "PD", "control")
    places = np.random.default_rng(0).uniform(-40, 40, (14, 3))
    atlas = Atlas("lab", tuple(f"area {n}" for n in range(14)), ("front", "back") * 7, places)
    return replace(cohort, labels=np.empty(0), named_atlas=atlas)


@pytest.fixture(scope="module")
def results():
    cohort = simulated()
    cohort.phenotype["group"][:3] = "SWEDD"
    cohort.vectors[3], cohort.mean_fd[4] = 0.4, 0.9
    return analyse(cohort, **PD)


def test_outputs_use_the_studys_own_words(results):
    summary, subjects, edges = results.summary, results.tables["subjects"], results.tables["edges"]
    assert summary["target"] == {"name": "group", "kind": "groups", "groups": ["PD", "control"]}
    assert "tell PD from control better than chance" in summary["findings"][0] and "ASD" not in str(summary)
    assert subjects.asd_score.isna().all() and subjects.prediction.isna().tolist() == [
        n == 3 for n in range(60)
    ]
    top = edges.head(7)
    assert set(top.edge) == set(planted_edges(14)) and set(top.direction) == {"higher in PD"}
    assert (
        (top.attribution > 0).all() and (top.p_fwe < 0.05).all() and top.parcel_1.str.startswith("area").all()
    )


def test_the_headline_follows_from_the_tables_and_the_counts_agree(results):
    result, tables = results.summary["result"], results.tables
    tested = tables["subjects"].query("left_out.isna()")
    sites = [(site.observed == "PD", site.prediction) for _, site in tested.groupby("site")]
    expected = np.average(
        [roc_auc_score(*site) for site in sites], weights=[y.sum() * (~y).sum() for y, _ in sites]
    )
    assert (result["measure"], result["value"], result["p"]) == ("auc", pytest.approx(expected), 1 / 200)
    assert tables["flow"][["left_out", "scans"]].to_numpy().tolist() == [
        [0, 60],
        [1, 59],
        [0, 59],
        [3, 56],
        [0, 56],
    ]
    assert (
        len(tested)
        == result["people"]
        == tables["sites"].analysed.sum()
        == tables["accuracy"].people[0]
        == 56
    )
    assert tables["sites"].flagged.sum() == results.summary["flagged"] == tables["subjects"].severity.count()


def test_no_result_depends_on_the_order_or_names_of_the_scans_but_the_seed_matters(results):
    order = np.random.default_rng(0).permutation(60)
    again = analyse(replace(results.cohort.take(order), ids=results.cohort.ids), **PD)
    for name in ("result", "accuracy", "baselines", "clusters", "effects", "motion"):
        assert again.summary[name] == results.summary[name]
    pd.testing.assert_frame_equal(again.tables["edges"], results.tables["edges"])
    for column in ("prediction", "z", "fold"):
        np.testing.assert_allclose(
            again.tables["subjects"][column], results.tables["subjects"][column][order], atol=1e-4
        )
    other = analyse(results.cohort, seed=1, **PD).tables["subjects"]
    assert (other.fold != results.tables["subjects"].fold).mean() > 0.5


def test_the_exported_model_keeps_its_target_atlas_and_covariates(results, tmp_path):
    save_connectome_model(tmp_path, results.model, {}, "card")
    model, new = load_connectome_model(tmp_path), simulated()
    new = replace(
        new, vectors=new.vectors + np.random.default_rng(0).normal(0, 0.05, new.vectors.shape).astype("f4")
    )
    assert (model.target, model.atlas) == (results.model.target, new.atlas)
    np.testing.assert_array_equal(model.atlas.centroids, new.atlas.centroids)
    before, after, moved = (
        [one.logit for one in assess(judge, scans)]
        for judge, scans in (
            (results.model, new),
            (model, new),
            (model, replace(new, mean_fd=new.mean_fd + 0.3)),
        )
    )
    assert after == pytest.approx(before, abs=1e-5) and after != pytest.approx(moved, abs=1e-3)
    assert (
        analyse(results.cohort, model, permutations=99).summary["flow"][-1]["scans"] == 0
    )  # It knows them all.
    with pytest.raises(InputError, match="predicts PD against control, not age"):
        analyse(new, model, target="age")


def test_harmonised_edges_are_the_kept_scans_less_their_offsets(results):
    edges, kept = results.harmonised_edges(), results.cohort.take(np.arange(60) != 3)
    assert edges.index.tolist() == kept.ids and edges.columns[0] == ("area 0", "area 1")
    before, after = (
        np.linalg.norm(f.groupby(np.array(kept.sites)).mean().diff().iloc[1])
        for f in (pd.DataFrame(kept.vectors), edges)
    )
    assert after < 0.4 * before


def test_a_site_that_predicts_the_group_is_no_finding():
    cohort = simulated(120, effect=0, site_effect=0.5)
    cohort.phenotype["group"] = np.where(
        (np.arange(120) % 2 == 0) == (np.arange(120) % 10 < 8), "PD", "control"
    )
    for offsets in ("all", "none"):
        summary = analyse(cohort, offsets=offsets, **PD).summary
        assert summary["result"]["p"] > 0.05 and summary["effects"]["edges"]["fwe"] == 0
        assert (
            summary["baselines"][1]["pooled"] == pytest.approx(0.8, abs=0.05)
            and "confounded" in summary["notes"][0]
        )


def test_motion_is_allowed_for_by_default():
    cohort, random = simulated(160, effect=0), np.random.default_rng(0)
    moved = np.log(cohort.mean_fd / 0.1)
    cohort.vectors += (moved[:, None] * random.normal(0, 0.08, 91)).astype(np.float32)
    cohort.phenotype["group"] = np.where(moved + random.normal(0, 0.4, 160) > 0, "PD", "control")
    plain, usual = (analyse(cohort, covariates=names, **PD).summary for names in (["none"], None))
    assert plain["result"]["p"] < 0.01 and plain["motion_dependence"]["r"] > 0.6
    assert "follows head motion" in " ".join(plain["findings"]) and plain["effects"]["edges"]["fwe"] > 20
    assert usual["result"]["p"] > 0.05 and usual["effects"]["edges"]["fwe"] == 0


def test_people_with_several_scans_count_once():
    once = simulated(12, sites=1, effect=0)
    cohort = once.take(np.arange(48) // 4)
    cohort.ids = [f"{name}_ses-{row % 4}" for row, name in enumerate(cohort.ids)]
    noise = np.random.default_rng(0).normal(0, 0.04, (12, 4, 91)).astype(np.float32)
    cohort.vectors += (noise - noise.mean(axis=1, keepdims=True)).reshape(48, 91)
    found, expected = analyse(cohort, **PD), analyse(once, **PD)
    summary = found.summary
    assert summary["subjects"] == summary["result"]["people"] == summary["motion"]["subjects"] == 12
    assert (
        summary["clusters"]["sizes"] == [12]
        and min(one["p"] for one in summary["clusters"]["candidates"]) > 0.05
    )
    assert (found.tables["subjects"].groupby("person").fold.nunique() == 1).all()
    np.testing.assert_allclose(
        *(one.tables["edges"].sort_values("edge").t for one in (found, expected)), atol=1e-3
    )
    cohort.phenotype["group"][0] = "PD"
    assert analyse(cohort, **PD).summary["flow"][-2] == {
        "step": "Has scans in both groups",
        "left_out": 4,
        "scans": 44,
        "people": 11,
    }


def test_a_measure_is_predicted_in_its_own_units():
    cohort = simulated(120, effect=0)
    sites, years = np.arange(120) % 2, cohort.phenotype["age"] - 20
    cohort.vectors[:, :30] += (0.01 * years[:, None]).astype(np.float32)
    cohort.phenotype["age"] = 20 + 40 * sites + years
    found = analyse(cohort, target="AGE_AT_SCAN", permutations=99)
    result, subjects = found.summary["result"], found.tables["subjects"]
    centred = subjects[["observed", "score"]] - subjects.groupby("site")[["observed", "score"]].transform(
        "mean"
    )
    assert result["measure"] == "r" and 0.7 < result["value"] == pytest.approx(
        centred.corr().iloc[0, 1], abs=1e-6
    )
    for predictions in (subjects.prediction, [one.logit for one in assess(found.model, cohort)]):
        assert np.abs(predictions - cohort.phenotype["age"]).mean() < 5


@pytest.mark.parametrize("form", ["table", "ids", "Id,Note\nSUB-5,moved\n\n4,flat", "sub-0004\nsub-0005\n"])
def test_exclusions_are_taken_as_written_or_as_people_write_them(results, tmp_path, form):
    (tmp_path / "list.csv").write_text(form, "utf-8")
    table = results.tables["exclude"].query("id in ['sub-0004', 'sub-0005']")
    assert table.status.tolist() == ["left out", "proposed"] and "high_motion" in table.reason.iloc[1]
    listed = {"table": table, "ids": ["sub-0005"]}.get(form, tmp_path / "list.csv")
    found, expected = (
        analyse(cohort, exclude=exclude, **PD)
        for cohort, exclude in ((results.cohort, listed), (results.cohort.take(np.arange(60) != 4), None))
    )
    assert found.summary["result"] == expected.summary["result"] and found.summary["flow"][2]["left_out"] == 1
    assert found.tables["subjects"].withheld[4] == "left_out: In the exclusion list."


def test_one_of_a_persons_scans_can_be_excluded():
    cohort = simulated(4, sites=1)
    cohort.ids, cohort.mean_fd[2] = ["same"] * 4, 0.7
    listed = analyse(cohort, max_fd=0.5).tables["exclude"].query("status == 'left out'")
    assert analyse(cohort, exclude=listed).tables["subjects"].left_out.notna().tolist() == [
        False,
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "grp"}, "column named grp.*columns are: .*group"),
        ({"target": "group"}, r"name the two groups.*SWEDD \(3\)"),
        ({"target": "group", "groups": ("PD", "HC")}, "No scan has HC"),
        ({"groups": ("PD", "pd")}, "two different groups"),
        ({"target": "age", "covariates": ["Age"]}, "is the target"),
        ({**PD, "covariates": ["ill"]}, "leave next to nothing"),
        ({**PD, "covariates": ["name"]}, "too many to adjust"),
        ({"exclude": ["nobody"]}, "Nothing in the exclusion list"),
        ({"max_fd": 0.001}, "leaves no scan"),
        ({"permutations": 5}, "from 99"),
    ],
)
def test_mistakes_are_refused_by_name(results, options, message):
    more = {"ill": 1.0 * (results.cohort.phenotype["group"] == "PD"), "name": np.array(results.cohort.ids)}
    with pytest.raises(InputError, match=message):
        analyse(replace(results.cohort, phenotype=results.cohort.phenotype | more), **options)


def test_other_labels_are_offered_as_a_target():
    summary = analyse(simulated(12)).summary
    assert summary["result"] is None and "--target group --groups PD control" in summary["advice"][0]
