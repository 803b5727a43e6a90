"""`POST /abide/read` and `/abide/report`, which take files."""

from typing import Annotated, Literal

import numpy as np
from fastapi import Request, Response
from msgspec import Meta, Struct
from starlette.responses import HTMLResponse

from app.abide.openapi import documented_input
from app.abide.requests import Options, read_files
from app.abide.serving import abide_router, connectomes_of
from app.abide.uploads import as_fields
from app.http.long_answers import long_response
from app.report.analysis import analyse
from app.report.inputs import Inputs
from cortexserve.errors import InputError, LimitError
from cortexserve.wire import limits
from models.connectome.explain import explain

router = abide_router()

DECIMALS = 6


class ReadAnswer(Struct, kw_only=True):
    """A request for the routes that score, as it stands. null is missing or unknown."""

    ids: list[str]
    read_as: list[str]
    flags: list[list[str]]
    sites: list[str | None]
    labels: list[int | None]
    n_timepoints: list[float | None]
    mean_fd: list[float | None]
    phenotype: dict[str, list[float | str | None]]
    unreadable: list[dict[str, str]]
    rows_without_subject: list[str]
    subjects_without_row: list[str]
    values: str = "z"
    order: str = "upper"
    vectors: list[list[float | None]]


@router.post("/read", openapi_extra=documented_input(ReadAnswer, Options))
async def read(request: Request) -> Response:
    """Files as vectors in the cohort's convention. An unreadable file is listed, and does not stop the rest.

    An image sent without `atlas_image` makes nilearn download Schaefer-100, once.
    """
    _, inputs = await read_files(request, Options, limits.SUBJECTS, strict=False)
    return await connectomes_of(request).arrays.run(_read_answer, inputs, always=True)


class ReportOptions(Options, kw_only=True):
    fit: Annotated[
        bool | None,
        Meta(description="Fit tangent on these subjects: the default unless a checkpoint is served"),
    ] = None
    offsets: Literal["all", "controls", "none"] | None = None
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0


@router.post("/report", response_class=HTMLResponse, openapi_extra=documented_input(None, ReportOptions))
async def report(request: Request) -> Response:
    """The self-contained HTML report of `cortexserve cohort`. Nothing is stored."""
    serving = connectomes_of(request)
    with serving.reporting():
        options, inputs = await read_files(request, ReportOptions, limits.REPORT_SUBJECTS, strict=False)
        fit = serving.model.reference is None if options.fit is None else options.fit
        model, sites = (None, {}) if fit else (serving.shared(), await serving.sites(inputs.cohort.sites))

        def make() -> Response:
            from app.report.page import CONTENT_POLICY, render_report  # matplotlib takes long to import.

            try:
                results = analyse(
                    inputs,
                    model,
                    sites,
                    options.offsets,
                    options.seed,
                    serving.check_open,
                    explain if fit else serving.explain,
                )
            except InputError as error:
                raise InputError(as_fields(error.detail), error.code) from None
            headers = {"content-security-policy": CONTENT_POLICY, "cache-control": "no-store"}
            return HTMLResponse(render_report(results), headers=headers)

        return await serving.reports.run(make)


def _read_answer(inputs: Inputs) -> Response:
    cohort = inputs.cohort
    too_large = LimitError(
        f"The answer would be over the {limits.JSON_BYTES // limits.MIB} MiB that the other routes take as "
        "JSON. Send fewer files, or send them to those routes themselves, in the same form."
    )
    if cohort.vectors.size * len("0.0,") > limits.JSON_BYTES:
        raise too_large
    columns = list(cohort.phenotype.items())[: limits.PHENOTYPE_COLUMNS]
    answer = ReadAnswer(
        ids=[name[-limits.ID_LENGTH :] for name in cohort.ids],
        read_as=cohort.read_as,
        flags=cohort.flags,
        sites=[site and site[: limits.ID_LENGTH] for site in cohort.sites],
        labels=[None if np.isnan(label) else int(label) for label in cohort.labels],
        n_timepoints=cohort.n_timepoints.tolist(),
        mean_fd=cohort.mean_fd.tolist(),
        phenotype={name[: limits.ID_LENGTH]: column.tolist() for name, column in columns},
        unreadable=[{"file": name, "reason": reason} for name, reason in inputs.unreadable.items()],
        rows_without_subject=inputs.rows_without_subject,
        subjects_without_row=inputs.subjects_without_row,
        vectors=[],
    )
    vectors = (vector.astype(float).round(DECIMALS).tolist() for vector in cohort.vectors)
    response = long_response(answer, "vectors", vectors)
    if int(response.headers["content-length"]) > limits.JSON_BYTES:
        raise too_large
    return response
