"""`POST /abide/embed` and `/abide/qc`."""

from collections import Counter
from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import Request, Response
from msgspec import Meta, Struct

from app.abide.openapi import documented_input
from app.abide.requests import Subjects, check_count, read_subjects
from app.abide.serving import abide_router, connectomes_of
from app.http.bodies import wants_npy
from app.http.long_answers import long_response, npy_response
from cortexserve.cohort import Cohort
from cortexserve.wire import limits
from models.connectome.base import NOTICE
from models.connectome.duplicates import flag_duplicates
from models.connectome.findings import SiteFinding, motion_effect, site_findings
from models.connectome.qc import FLAGS, Assessment, assess

router = abide_router()


class Answer(Struct):
    model: str
    notice: str


class Qc(Struct):
    """`z` sets the error against held-out training subjects'. `faulty_parcels` names the parcels by flag."""

    reconstruction_mse: float
    z: float | None
    flags: list[str]
    faulty_parcels: dict[str, list[str]]


class FullQc(Qc):
    """`review_score` ranks scans for a person to look at: higher is worse."""

    review_score: float | None
    worst_parcels: list[dict[str, str | float | None]]


class Embedded(Struct):
    id: str
    read_as: str
    embedding: list[float]
    asd_score: float | None
    qc: Qc


class Checked(Struct, omit_defaults=True):
    id: str
    read_as: str
    asd_score: float | None
    qc: FullQc
    reconstruction: list[float] | None = None


class EmbedAnswer(Answer):
    subjects: list[Embedded]


class QcRequest(Subjects, kw_only=True):
    reconstruction: Annotated[bool, Meta(description="Add each subject's reconstructed edges")] = False


class Motion(Struct):
    """QC-FC: how the edges correlate with mean_fd within sites. By chance, 0.05 are significant."""

    subjects: int
    median_absolute_r: float
    share_significant: float
    distance_dependence: float | None


class QcAnswer(Answer):
    """`duplicates` groups subjects by position, from 0. `flag_meanings` explains the flags raised."""

    subjects: list[Checked]
    duplicates: list[list[int]]
    site_findings: list[SiteFinding]
    motion: Motion | None
    flag_meanings: dict[str, str]


@router.post("/embed", openapi_extra=documented_input(EmbedAnswer, Subjects, npy_answer=True))
async def embed(request: Request) -> Response:
    """Embed, score and check each subject. A .npy body gets the embeddings as .npy, unless Accept is JSON."""
    serving = connectomes_of(request)
    _, cohort = await read_subjects(request, Subjects)
    results = await assessed(request, cohort)
    as_npy = wants_npy(request, getattr(request.state, "sent_npy", False))
    return await serving.arrays.run(_embed_answer, serving.model.name, cohort, results, as_npy, always=True)


@router.post("/qc", openapi_extra=documented_input(QcAnswer, QcRequest))
async def qc(request: Request) -> Response:
    """Each subject's faults and worst parcels; and duplicates, what holds for whole sites, and QC-FC."""
    serving = connectomes_of(request)
    body, cohort = await read_subjects(request, QcRequest)
    if body.reconstruction:
        check_count(len(cohort), limits.RECONSTRUCTIONS)
    results = await assessed(request, cohort, body.reconstruction)
    return await serving.arrays.run(_qc_answer, serving.model.name, cohort, results, always=True)


async def assessed(request: Request, cohort: Cohort, reconstructions: bool = False) -> list[Assessment]:
    serving = connectomes_of(request)
    sites = await serving.sites(cohort.sites)
    work = partial(assess, serving.model, sites=sites, reconstructions=reconstructions)
    return [result for part in await serving.in_slices(request, work, cohort) for result in part]


def count_flags(results: list[Assessment]) -> dict[str, int]:
    return dict(Counter(flag for result in results for flag in result.flags))


def _embed_answer(model: str, cohort: Cohort, results: list[Assessment], as_npy: bool) -> Response:
    flag_duplicates(results, cohort.vectors)
    if as_npy:
        embeddings = np.array([result.embedding for result in results], np.float32)
        return npy_response(embeddings, {"model": model, "notice": NOTICE, "flagged": count_flags(results)})
    subjects = (
        Embedded(one.id, read_as, one.embedding.tolist(), one.asd_score, _pick(Qc, one))
        for one, read_as in zip(results, cohort.read_as, strict=True)
    )
    return long_response(EmbedAnswer(model, NOTICE, []), "subjects", subjects)


def _qc_answer(model: str, cohort: Cohort, results: list[Assessment]) -> Response:
    duplicates = flag_duplicates(results, cohort.vectors)
    # Subjects keep their site's flags here, since their results may not depend on who else was sent.
    findings, _ = site_findings(results, cohort.sites)
    subjects = (
        Checked(
            one.id,
            read_as,
            one.asd_score,
            _pick(FullQc, one),
            None if one.reconstruction is None else one.reconstruction.tolist(),
        )
        for one, read_as in zip(results, cohort.read_as, strict=True)
    )
    effect = motion_effect(cohort) if np.isfinite(cohort.mean_fd).any() else None
    motion = _pick(Motion, effect) if effect else None
    meanings = {flag: FLAGS[flag] for one in results for flag in one.flags}
    answer = QcAnswer(model, NOTICE, [], duplicates, findings, motion, meanings)
    return long_response(answer, "subjects", subjects)


def _pick(kind: Any, source: object) -> Any:
    return kind(*(getattr(source, name) for name in kind.__struct_fields__))
