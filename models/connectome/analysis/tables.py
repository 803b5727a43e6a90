"""What a study found, as the columns of each table."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from cortexserve.atlas import edge_parcels
from cortexserve.wire.connectomes import FileUse, SiteFinding
from cortexserve.wire.flags import FLAGS
from models.connectome.analysis.selection import scan_key, sessions_of
from models.connectome.analysis.study import Study
from models.connectome.fitting.offsets import site_rows
from models.connectome.statistics.effects import COLUMNS
from models.connectome.target import AUTISM, as_words, columns, find_column

Columns = dict[str, Any]


def _subjects(study: Study) -> Columns:
    cohort, own, target, found = study.files.cohort, study.own, study.sample.target, study.prediction
    originals = {row: cohort.ids[group[row == group[0]]] for group in study.duplicates for row in group}
    column = find_column(cohort, target.name)
    # Of a person's names, the first in order.
    names = dict(sorted(zip(study.flow.people, cohort.people, strict=True), reverse=True))
    return {
        "id": cohort.ids,
        "session": [word or None for word in sessions_of(cohort)],
        "person": [names[number] for number in study.flow.people],
        "site": cohort.sites,
        "diagnosis": [{1: "ASD", 0: "control"}.get(label) for label in cohort.labels],
        "target": target.name if len(study.sample) or study.model.scored else None,
        "observed": _observed(study, columns(cohort)[column]) if column else None,
        "prediction": study.numbers("prediction"),
        "withheld": [one.withheld for one in own],
        "asd_score": study.numbers("asd_score"),
        "score": study.spread(np.append(found.scores, np.nan)[found.sample.person]) if found else np.nan,
        "left_out": [study.flow.reasons.get(row) for row in range(len(cohort))],
        "fold": np.nan if study.folds is None else np.where(study.folds < 0, np.nan, study.folds + 1),
        "cluster": study.spread(study.clusters.labels + 1) if study.clusters else np.nan,
        "severity": [one.severity for one in study.assessments],
        "flags": [one.flags for one in own],
        "site_flags": [
            [flag for flag in whole.flags if flag not in one.flags]
            for whole, one in zip(study.assessments, own, strict=True)
        ],
        "faulty_parcels": [[name for names in one.faulty_parcels.values() for name in names] for one in own],
        "duplicate_of": [originals.get(row) for row in range(len(cohort))],
        **{name: study.numbers(name) for name in ("reconstruction_mse", "z", "review_score")},
        "worst_parcels": [[worst["parcel"] for worst in one.worst_parcels] for one in own],
        "n_timepoints": cohort.n_timepoints,
        "mean_fd": cohort.mean_fd,
        "read_as": cohort.read_as,
        "files": cohort.files,
    }


def _observed(study: Study, column: np.ndarray) -> Any:
    """The target's column, with each of the two groups spelled one way."""
    target = study.sample.target
    values = target.values(study.files.cohort)
    if not target.groups:
        return values
    spelled = dict(zip((1, 0), target.groups, strict=True))
    words = [""] * len(values) if target == AUTISM else as_words(column)
    return [spelled.get(value, word) or None for value, word in zip(values, words, strict=True)]


def _exclude(study: Study) -> Columns:
    """The scans that were left out, and those with a fault of their own. One of each set of copies stays."""
    cohort, firsts = study.files.cohort, {group[0] for group in study.duplicates}
    reasons = {}
    for row, one in enumerate(study.own):
        faults = [flag for flag in one.flags if FLAGS[flag].severity != "note"]
        faults = [flag for flag in faults if flag != "duplicate" or row not in firsts]
        if one.usable and row in study.excluded:
            reasons[row] = study.excluded[row]
        elif faults or row in study.excluded:
            reasons[row] = " ".join(faults)
    sessions = sessions_of(cohort)
    rows = sorted(reasons, key=lambda row: (row not in study.excluded, cohort.ids[row]))
    return {
        "id": [cohort.ids[row] for row in rows],
        "session": [sessions[row] or None for row in rows],
        "scan": [scan_key(cohort.vectors[row]) for row in rows],
        "status": ["left out" if row in study.excluded else "proposed" for row in rows],
        "reason": [reasons[row] for row in rows],
    }


def _embeddings(study: Study) -> Columns:
    axes = np.array([one.embedding for one in study.assessments]).T
    return {"id": study.files.cohort.ids} | {f"e{number}": axis for number, axis in enumerate(axes, 1)}


def _sites(study: Study) -> Columns:
    cohort, target, people = study.files.cohort, study.sample.target, study.flow.people
    groups, values = site_rows([site or "" for site in cohort.sites]), target.values(cohort)
    analysed = study.spread(study.sample.person >= 0) == 1
    counted = {"asd": cohort.labels == 1} if target == AUTISM else {}
    counted |= {"cases": values == 1, "controls": values == 0} if target.groups else {}
    counted |= {"flagged": study.flagged, "analysed": analysed if len(study.sample) else study.flow.kept}
    measured = {} if target.groups else {"target": values}
    measured |= {"z": study.numbers("z"), "timepoints": cohort.n_timepoints, "fd": cohort.mean_fd}
    return {
        "site": [name or None for name in groups],
        "scans": [len(rows) for rows in groups.values()],
        "people": [len(set(people[rows])) for rows in groups.values()],
        **{name: [mask[rows].sum() for rows in groups.values()] for name, mask in counted.items()},
        **{
            f"median_{name}": [_median(values[rows]) for rows in groups.values()]
            for name, values in measured.items()
        },
    }


def _accuracy(study: Study) -> Columns:
    report = study.accuracy or {"pooled": None, "by_sex": {}, "by_fold": {}}
    groups = {"all": report["pooled"]}
    groups |= {f"{by} {name}": one for by in ("sex", "fold") for name, one in report[f"by_{by}"].items()}
    groups = {name: figures for name, figures in groups.items() if figures}
    with_intervals, others = (
        (("auc", "accuracy"), ("majority_rate", "sensitivity", "specificity", "balanced_accuracy"))
        if study.sample.target.groups
        else (("r", "mae"), ("mae_of_mean", "r2"))
    )
    found = {"group": list(groups), **_columns(groups.values(), "scans", "people")}
    for measure in with_intervals:
        intervals = [figures[f"{measure}_interval"] or [np.nan] * 2 for figures in groups.values()]
        low, high = np.reshape(intervals, (-1, 2)).T
        found |= {**_columns(groups.values(), measure), f"{measure}_low": low, f"{measure}_high": high}
    return found | _columns(groups.values(), *others)


def _edges(study: Study) -> Columns:
    """All edges, if there is anything to give for them: the most important first, or else the clearest."""
    atlas, found, motion, effects = study.sample.cohort.atlas, study.explanation, study.motion, study.effects
    ranking = found.importances if found else np.abs(effects.edges["t"]) if effects else None
    unranked = np.arange(atlas.n_edges if motion else 0)
    edges = unranked if ranking is None else np.argsort(-ranking, kind="stable")
    ends = {end: parcels[edges] for end, parcels in enumerate(edge_parcels(atlas.n_parcels), 1)}
    return {
        "edge": edges,
        **{f"parcel_{end}": np.array(atlas.parcels)[parcels] for end, parcels in ends.items()},
        **{f"network_{end}": np.array(atlas.networks)[parcels] for end, parcels in ends.items()},
        "importance": found.importances[edges] if found else np.nan,
        "attribution": (found.directions * found.importances)[edges] if found else np.nan,
        **_effects(study, effects.edges if effects else None, edges),
        "motion_r": motion.correlations[edges] if motion else np.nan,
    }


def _networks(study: Study) -> Columns:
    effects = study.effects
    rows = np.argsort(effects.networks["p"], kind="stable") if effects else np.empty(0, int)
    first, second = np.reshape(effects.pairs if effects else [], (-1, 2))[rows].T
    figures = _effects(study, effects.networks if effects else None, rows)
    return {"network_1": first, "network_2": second, **figures}


def _effects(study: Study, found: Mapping[str, np.ndarray] | None, rows: np.ndarray) -> Columns:
    target = study.sample.target
    whom = f"in {target.groups[0]}" if target.groups else f"with greater {target.name}"
    figures = {name: found[name][rows] if found else np.full(len(rows), np.nan) for name in COLUMNS}
    words = {1: f"higher {whom}", -1: f"lower {whom}"}
    return {"direction": [words.get(sign) for sign in np.sign(figures["effect"])], **figures}


def _problems(study: Study) -> Columns:
    files = study.files
    kinds = {
        "unreadable_file": files.unreadable,
        "row_without_subject": dict.fromkeys(files.rows_without_subject, "This row matches no scan."),
        "subject_without_row": dict.fromkeys(files.subjects_without_row, "No phenotype row matches it."),
        "exclusion_without_scan": dict.fromkeys(study.unmatched, "This entry of the list matches no scan."),
    }
    return {
        "problem": [kind for kind, found in kinds.items() for _ in found],
        "name": [name for found in kinds.values() for name in found],
        "detail": [detail for found in kinds.values() for detail in found.values()],
    }


def _columns(rows: Iterable[Mapping[str, Any]], *names: str) -> Columns:
    rows = list(rows)
    return {name: [np.nan if row[name] is None else row[name] for row in rows] for name in names}


def _median(values: np.ndarray) -> float:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else np.nan


TABLES: dict[str, Callable[[Study], Columns]] = {
    "subjects": _subjects,
    "flow": lambda study: _columns(study.flow.steps, "step", "left_out", "scans", "people"),
    "exclude": _exclude,
    "embeddings": _embeddings,
    "sites": _sites,
    "site_findings": lambda study: _columns(map(vars, study.findings), *SiteFinding.__annotations__),
    "accuracy": _accuracy,
    "baselines": lambda study: _columns(study.baselines, "predictors", "within_sites", "pooled"),
    "permutations": lambda study: {"value": study.prediction.null if study.prediction else np.empty(0)},
    "edges": _edges,
    "networks": _networks,
    "cluster_associations": lambda study: _columns(
        study.clusters.associations if study.clusters else [], "variable", "effect", "p", "subjects"
    ),
    "files": lambda study: _columns(map(vars, study.files.account), *FileUse.__annotations__),
    "problems": _problems,
}
