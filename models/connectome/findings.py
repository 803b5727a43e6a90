"""QC of a cohort as a whole: what holds for an entire site, and how much head motion shows in the edges."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cortexserve.atlas import edge_parcels
from cortexserve.cohort import Cohort
from cortexserve.wire.connectomes import Motion, SiteFinding
from models.connectome.fitting.offsets import site_rows
from models.connectome.fitting.sample import means
from models.connectome.fitting.splits import slices, subject_numbers
from models.connectome.qc import FLAGS, HIGH_ERROR, Assessment
from models.connectome.statistics.effects import t_of

FEWEST_IN_SITE, SITE_SHARE, HIGH_SITE_ERROR = 5, 0.6, 2.0
FEWEST_WITH_MOTION = 10


def site_findings(
    assessments: Sequence[Assessment], sites: Sequence[str | None]
) -> tuple[list[SiteFinding], list[Assessment]]:
    """What most subjects of a site share, and copies of the assessments with only their own flags.

    A broken scan keeps the flag that makes it so.
    """
    findings, remaining = [], list(assessments)
    for name, rows in site_rows([site or "" for site in sites]).items():
        if len(rows) < FEWEST_IN_SITE:
            continue
        counts = Counter(fault for row in rows for fault in _faults(assessments[row]))
        common = SITE_SHARE * len(rows)
        shared = {fault: n for fault, n in counts.items() if n >= common and fault[0] != "duplicate"}
        scores = [z for row in rows if (z := assessments[row].z) is not None and assessments[row].usable]
        level = float(np.median(scores)) if scores else 0.0
        if level > HIGH_SITE_ERROR:
            shared["high_error", None] = sum(z > HIGH_SITE_ERROR for z in scores)
        for (flag, parcel), count in shared.items():
            detail = FLAGS[flag].meaning + f" The median z is {level:.1f}." * (flag == "high_error")
            findings.append(SiteFinding(name or None, flag, parcel, count, len(rows), detail))
        for row in rows:
            subject = assessments[row]
            stands_out = (subject.z or 0) - level > HIGH_ERROR
            kept = {flag for flag in subject.flags if FLAGS[flag].severity == "broken"}
            kept |= {"high_error"} if stands_out else set()
            own = [fault for fault in _faults(subject) if fault not in shared or fault[0] in kept]
            parcels: dict[str, list[str]] = {}
            for flag, parcel in own:
                if parcel:
                    parcels.setdefault(flag, []).append(parcel)
            remaining[row] = replace(subject, flags=list(dict(own)), faulty_parcels=parcels)
    return findings, remaining


def _faults(subject: Assessment) -> list[tuple[str, str | None]]:
    return [(flag, name or None) for flag in subject.flags for name in subject.faulty_parcels.get(flag, [""])]


@dataclass(frozen=True)
class MotionEffect(Motion):
    """`correlations` holds each edge's r with mean framewise displacement, within sites."""

    correlations: np.ndarray


def motion_effect(cohort: Cohort) -> MotionEffect | None:
    """None unless ten people, beyond one for each further site, have motion values that differ.

    A person counts once, by the mean of their scans.
    """
    from scipy import stats

    known, people = np.isfinite(cohort.mean_fd), np.full(len(cohort), -1)
    subjects = subject_numbers(cohort)[known]
    _, firsts, people[known] = np.unique(subjects, return_index=True, return_inverse=True)
    rows, moved = np.flatnonzero(known)[firsts], means(cohort.mean_fd, people)
    groups = list(site_rows([cohort.sites[row] or "" for row in rows]).values())
    if len(rows) - len(groups) + 1 < FEWEST_WITH_MOTION or not np.ptp(moved):
        return None
    r, freedom = np.zeros((2, cohort.vectors.shape[1]))
    for columns in slices(len(r), 256):
        edges = means(cohort.vectors[:, columns], people).astype(float)
        seen = ~np.isnan(edges)
        edges, motion = np.nan_to_num(edges), moved[:, None] * seen
        for group in groups:
            counts = seen[group].sum(axis=0)
            freedom[columns] += np.maximum(counts - 1, 0)
            for values in (edges, motion):
                values[group] -= seen[group] * values[group].sum(axis=0) / np.maximum(counts, 1)
        norms = np.linalg.norm(edges, axis=0) * np.linalg.norm(motion, axis=0)
        r[columns] = (edges * motion).sum(axis=0) / np.maximum(norms, 1e-9)
    freedom = np.maximum(freedom - 1, 1)
    p = 2 * stats.t.sf(np.abs(t_of(r, freedom)), freedom)
    atlas, dependence = cohort.atlas, None
    if atlas.centroids is not None and np.ptp(r):
        first, second = edge_parcels(atlas.n_parcels)
        lengths = np.linalg.norm(atlas.centroids[first] - atlas.centroids[second], axis=1)
        dependence = float(stats.spearmanr(r, lengths).statistic)
    return MotionEffect(len(rows), float(np.median(np.abs(r))), float((p < 0.05).mean()), dependence, r)
