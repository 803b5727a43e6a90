"""In a worker: what each `/abide` route does with its subjects, up to the bytes of its answer."""

from collections import Counter
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from starlette.responses import HTMLResponse, Response

from app.abide.folders import needing_room
from app.abide.reading import check_count
from app.abide.requests import (
    ClusterRequest,
    ExplainRequest,
    QcRequest,
    ReadOptions,
    ReportOptions,
    SiteRequest,
    Subjects,
)
from app.abide.worker import Job
from app.http.responses import json_response, npy_response
from cortexserve.cohort import Cohort
from cortexserve.errors import InputError, LimitError
from cortexserve.wire import connectomes as wire
from cortexserve.wire import limits
from cortexserve.wire.connectomes import pick
from cortexserve.wire.flags import describe_flags, withholding_flag
from models.connectome import ConnectomeModel, analyse, assess, estimate_site, find_clusters
from models.connectome.base import NOTICE
from models.connectome.clusters import FEWEST_SUBJECTS as FEWEST_TO_CLUSTER
from models.connectome.clusters import covariates
from models.connectome.duplicates import flag_duplicates
from models.connectome.explain import explain
from models.connectome.findings import motion_effect, site_findings
from models.connectome.qc import Assessment, usable
from models.connectome.sites import has_one_diagnosis
from models.connectome.target import choose_target, describe_columns, offered_targets, same_target

DECIMALS = 6


def embed(model: ConnectomeModel, job: Job[Subjects]) -> Response:
    """Embed, score and check each subject. A .npy body gets the embeddings as .npy, unless Accept is JSON."""
    cohort = job.files.cohort
    results = assess(model, cohort, job.sites(model))
    flag_duplicates(results, cohort.vectors)
    if job.wants_npy:
        embeddings = np.array([one.embedding for one in results], np.float32)
        return npy_response(embeddings, {"model": model.name, "notice": NOTICE, "flagged": _flagged(results)})
    subjects = [
        pick(wire.EmbeddedSubject, one, read_as=read_as, qc=pick(wire.Qc, one))
        for one, read_as in zip(results, cohort.read_as, strict=True)
    ]
    return json_response(wire.EmbedAnswer(**_overview(model, job, results), subjects=subjects))


def qc(model: ConnectomeModel, job: Job[QcRequest]) -> Response:
    """Each subject's faults and worst parcels; and duplicates, what holds for whole sites, and QC-FC."""
    cohort, rebuild = job.files.cohort, job.options.reconstruction
    if rebuild:
        check_count(len(cohort), limits.RECONSTRUCTIONS)
    results = assess(model, cohort, job.sites(model), rebuild)
    duplicates = flag_duplicates(results, cohort.vectors)
    # Subjects keep their site's flags here, since their results may not depend on who else was sent.
    findings, _ = site_findings(results, cohort.sites)
    left_out = {} if rebuild else {"reconstruction": msgspec.UNSET}
    subjects = [
        pick(wire.CheckedSubject, one, read_as=read_as, qc=pick(wire.FullQc, one), **left_out)
        for one, read_as in zip(results, cohort.read_as, strict=True)
    ]
    effect = motion_effect(cohort) if np.isfinite(cohort.mean_fd).any() else None
    motion = pick(wire.Motion, effect) if effect else None
    whole: dict[str, Any] = {"duplicates": duplicates, "site_findings": findings, "motion": motion}
    return json_response(wire.QcAnswer(**_overview(model, job, results), subjects=subjects, **whole))


def explain_scores(model: ConnectomeModel, job: Job[ExplainRequest]) -> Response:
    """The edges behind one subject's score or a group's. It needs a checkpoint trained with labels."""
    cohort, sites = job.files.cohort, job.sites(model)
    results = assess(model, cohort, sites)
    causes = [withholding_flag(one.flags) for one in results]
    if model.scored:
        if all(causes):
            raise InputError(f"No subject has a prediction to explain. {results[0].withheld}", "withheld")
        cohort = cohort.take([cause is None for cause in causes])
    found = explain(model, cohort, sites, job.options.top, job.options.steps)
    counts = {"flagged": _flagged(results), "withheld": dict(Counter(filter(None, causes)))}
    return json_response(pick(wire.ExplainAnswer, found, **_origin(model, job), **counts))


def cluster(model: ConnectomeModel, job: Job[ClusterRequest]) -> Response:
    """Subtypes among ten or more subjects, or the finding that there are none."""
    cohort, options = job.files.cohort, job.options
    results = [] if options.embeddings else assess(model, cohort, job.sites(model))
    rows = np.flatnonzero([one.usable for one in results]) if results else np.arange(len(cohort))
    if len(rows) < min(FEWEST_TO_CLUSTER, len(cohort)):
        raise InputError(
            f"Clustering needs at least {FEWEST_TO_CLUSTER} scans that are not broken, but there are "
            f"{len(rows)}. {next(one.withheld for one in results if not one.usable)}",
            "too_few_subjects",
        )
    variables, people = covariates(cohort.take(rows)), np.array(cohort.people)[rows]
    if not results:
        del variables["mean_connectivity"]
    embeddings = np.array([results[row].embedding for row in rows]) if results else cohort.vectors
    found = find_clusters(embeddings, variables, options.max_clusters, options.seed, people)
    members = [
        wire.Member(name, None, None, results[row].flags if results else [])
        for row, name in enumerate(cohort.ids)
    ]
    for row, label, place in zip(rows, found.labels.tolist(), found.coordinates.tolist(), strict=True):
        members[row].cluster, members[row].coordinates = label, place
    return json_response(pick(wire.ClusterAnswer, found, **_origin(model, job), subjects=members))


def new_site(model: ConnectomeModel, job: Job[SiteRequest]) -> tuple[wire.SiteAnswer, bytes, bool]:
    """The answer for a site that is new, the bytes to store, and whether they may replace a stored site."""
    cohort = job.files.cohort
    name, site = _site_name(cohort), estimate_site(model, cohort, _controls(job.options, cohort))
    subjects, broken = int(site["subjects"][0]), np.flatnonzero(~usable(cohort, model.atlas)).tolist()
    found = {"site": name, "subjects": subjects, "left_out": broken, "shrinkage": site["shrinkage"].tolist()}
    data = safetensors.numpy.save({key: array.copy(order="C") for key, array in site.items()})
    return wire.SiteAnswer(**_origin(model, job), **found, replaced=False), data, job.options.replace


def report(model: ConnectomeModel, job: Job[ReportOptions]) -> Response:
    """The HTML report of `cortexserve cohort`, or a zip of all that it writes. Nothing is stored."""
    from app.report.outputs import zip_outputs  # matplotlib takes long to import.
    from app.report.page import CONTENT_POLICY, render_report

    options, fit = job.options, job.options.fit
    if fit is None and model.reference and (options.target or options.groups):
        wanted = choose_target(job.files.cohort, options.target, options.groups)
        fit = not (model.scored and same_target(wanted, model.target))
    served, sites = (None, {}) if (not model.reference if fit is None else fit) else (model, job.sites(model))
    asked = options.model_dump(exclude={"fit", "format", *ReadOptions.model_fields})
    results = analyse(job.files, served, sites=sites, exclude=options._listed, **asked)
    headers = {"content-security-policy": CONTENT_POLICY, "cache-control": "no-store"}
    if options.format == "html":
        return HTMLResponse(render_report(results), headers=headers)
    assert job.folder
    headers["content-disposition"] = 'attachment; filename="results.zip"'
    with needing_room():
        return Response(zip_outputs(job.folder, results), headers=headers, media_type="application/zip")


def read(model: ConnectomeModel, job: Job[ReadOptions]) -> Response:
    """Files as vectors in the cohort's convention. An unreadable file is listed, and does not stop the rest.

    An image sent without `atlas_image` makes nilearn download Schaefer-100, once.
    """
    files, cohort = job.files, job.files.cohort
    too_large = LimitError(
        f"The answer would be over the {limits.JSON_BYTES // limits.MIB} MiB that the other routes take as "
        "JSON. Send fewer files, or send them to those routes themselves, in the same form."
    )
    if cohort.vectors.size * len("0.0,") > limits.JSON_BYTES:
        raise too_large
    columns = list(cohort.phenotype.items())[: limits.PHENOTYPE_COLUMNS]
    answer = pick(
        wire.ReadAnswer,
        files,
        ids=[name[-limits.ID_LENGTH :] for name in cohort.ids],
        read_as=cohort.read_as,
        flags=cohort.flags,
        sites=[site and site[: limits.ID_LENGTH] for site in cohort.sites],
        labels=[None if np.isnan(label) else int(label) for label in cohort.labels],
        n_timepoints=cohort.n_timepoints.tolist(),
        mean_fd=cohort.mean_fd.tolist(),
        phenotype={name[: limits.ID_LENGTH]: column.tolist() for name, column in columns},
        **vars(list_variables(model, job)),
        unreadable=[{"file": name, "reason": reason} for name, reason in files.unreadable.items()],
        files=cohort.files,
        vectors=cohort.vectors.astype(float).round(DECIMALS),
    )
    response = json_response(answer)
    if len(response.body) > limits.JSON_BYTES:
        raise too_large
    return response


def list_variables(model: ConnectomeModel, job: Job[ReadOptions]) -> wire.Variables:
    """The columns of the files' table that a report could predict or allow for."""
    cohort = job.files.cohort
    targets = [target.describe() for target in offered_targets(cohort)]
    return wire.Variables(describe_columns(cohort)[: limits.PHENOTYPE_COLUMNS], targets)


def _site_name(cohort: Cohort) -> str:
    name, *others = set(cohort.sites)
    if others or name is None:
        raise InputError(
            "All subjects must be of one site. Name it in `site`, and send each site on its own."
        )
    # Any other name could not be written in the path that deletes it.
    if len(name) > limits.NAME_LENGTH or not name.isprintable() or {".", ".."} & set(name.split("/")):
        raise InputError(f"A site's name is up to {limits.NAME_LENGTH} printable characters, not only dots.")
    return name


def _controls(body: SiteRequest, cohort: Cohort) -> np.ndarray | None:
    if isinstance(body.reference, list):
        return np.array(body.reference, bool)
    if body.reference == "controls":
        return cohort.labels == 0 if np.isfinite(cohort.labels).any() else np.ones(len(cohort), bool)
    if body.reference is None and has_one_diagnosis(cohort):
        raise InputError(
            "These subjects all have one diagnosis, so removing their mean would remove it too. Estimate "
            "from controls, or insist on all, with",
            "sites_confounded",
            option="reference",
            value=["controls", "all"],
        )
    return None


def _origin(model: ConnectomeModel, job: Job[Any]) -> dict[str, Any]:
    """The fields of `wire.FromModel`."""
    return {"model": model.name, "notice": NOTICE, "account": job.files.account, "columns": job.files.columns}


def _overview(model: ConnectomeModel, job: Job[Any], results: list[Assessment]) -> dict[str, Any]:
    """The fields of `wire.Assessments`."""
    target = model.target.describe() if model.scored else None
    return {**_origin(model, job), "target": target, **describe_flags([one.flags for one in results])}


def _flagged(results: list[Assessment]) -> dict[str, int]:
    return dict(Counter(flag for result in results for flag in result.flags))
