"""The `/abide` routes, with numpy in and out."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, Unpack
from urllib.parse import quote

import numpy as np
from numpy.typing import ArrayLike

from cortexserve.client.answers import Clusters, Embedded, Quality
from cortexserve.client.cohorts import Subjects, as_cohort, pack_cohort, pack_files, request_size
from cortexserve.client.transport import Transport, parse
from cortexserve.cohort import Cohort, Files
from cortexserve.connectomes.discovery.choices import Choices, Selection
from cortexserve.errors import InputError, LimitError
from cortexserve.wire import connectomes as wire
from cortexserve.wire import limits
from cortexserve.wire.flags import describe_flags, severity, why_withheld, withholding_flag

logger = logging.getLogger("cortexserve.client")

Data = Cohort | ArrayLike | None


class ConnectomeRoutes:
    """`data` is vectors (subjects, edges), one vector, or a Cohort. `Subjects` lists the other options."""

    _transport: Transport

    def embed(self, data: Data = None, **subjects: Unpack[Subjects]) -> Embedded:
        """Each subject's embedding, score and flags."""
        cohort = self._cohort(data, subjects)
        answers = self._in_batches("/abide/embed", cohort, wire.EmbedAnswer)
        embeddings = [one.embedding for answer in answers for one in answer.subjects]
        return Embedded(**_per_subject(cohort, answers), embeddings=np.array(embeddings, np.float32))

    def qc(self, data: Data = None, *, reconstruction: bool = False, **subjects: Unpack[Subjects]) -> Quality:
        """Each subject's faults and worst parcels; and duplicates, findings on whole sites, and QC-FC."""
        cohort = self._cohort(data, subjects)
        size = request_size(cohort)
        at_once = reconstruction and len(cohort) <= limits.RECONSTRUCTIONS
        answers = self._in_batches("/abide/qc", cohort, wire.QcAnswer, reconstruction=at_once)
        sources: Iterable[wire.QcAnswer] = answers
        if reconstruction and not at_once:
            # Fewer of these fit in an answer, and the findings on the whole cohort must not be split for it.
            parts = _batches(cohort, min(size, limits.RECONSTRUCTIONS))
            sources = (self._post("/abide/qc", part, wire.QcAnswer, reconstruction=True) for part in parts)
        rebuilt = [np.array(one.reconstruction, np.float32) for each in sources for one in each.subjects]
        checks, whole = [one.qc for answer in answers for one in answer.subjects], len(answers) == 1
        return Quality(
            **_per_subject(cohort, answers),
            review_score=np.array([one.review_score for one in checks], float),
            worst_parcels=[one.worst_parcels for one in checks],
            duplicates=[
                [batch * size + row for row in group]
                for batch, answer in enumerate(answers)
                for group in answer.duplicates
            ],
            site_findings=[asdict(finding) for finding in answers[0].site_findings] if whole else None,
            motion=asdict(answers[0].motion) if whole and answers[0].motion else None,
            reconstruction=np.array(rebuilt) if reconstruction else None,
        )

    def explain(
        self, data: Data = None, *, top: int = 20, steps: int | None = None, **subjects: Unpack[Subjects]
    ) -> dict[str, Any]:
        """The `top` edges behind the subjects' scores, as `POST /abide/explain` answers."""
        cohort = self._cohort(data, subjects)
        answer = self._post("/abide/explain", cohort.take(_sound_rows(cohort)), top=top, steps=steps)
        left_out = Counter(filter(None, map(withholding_flag, cohort.flags)))
        return answer | {"withheld": dict(left_out + Counter(answer["withheld"]))}

    def cluster(
        self, data: Data = None, *, max_clusters: int = 6, seed: int = 0, **subjects: Unpack[Subjects]
    ) -> Clusters:
        """Subtypes among ten or more subjects, or the finding that there are none."""
        cohort = self._cohort(data, subjects)
        rows, options = _sound_rows(cohort), {"max_clusters": max_clusters, "seed": seed}
        answer = self._post("/abide/cluster", cohort.take(rows), wire.ClusterAnswer, **options)
        sent = dict(zip(rows, answer.subjects, strict=True))
        members = [sent.get(row) or wire.Member(name, None, None, []) for row, name in enumerate(cohort.ids)]
        return wire.pick(
            Clusters,
            answer,
            ids=cohort.ids,
            labels=np.array([-1 if one.cluster is None else one.cluster for one in members]),
            coordinates=np.array([one.coordinates or [np.nan] * 2 for one in members]),
            flags=_merged_flags(cohort, members),
        )

    def add_site(
        self,
        data: Data = None,
        *,
        reference: Literal["all", "controls"] | None = None,
        replace: bool = False,
        **subjects: Unpack[Subjects],
    ) -> dict[str, Any]:
        """Estimate and store the offset of the one site that these ten or more subjects come from."""
        cohort = self._cohort(data, subjects)
        rows = _sound_rows(cohort)
        upload = _upload(cohort.take(rows), reference=reference, replace=replace)
        # Not tried again: a second try would find the site that the first had stored.
        answer = parse(self._transport.once("POST", "/abide/sites", **upload).content)
        used = set(rows) - {rows[place] for place in answer["left_out"]}
        return answer | {"left_out": [row for row in range(len(cohort)) if row not in used]}

    def sites(self) -> dict[str, Any]:
        """The sites with an offset: `stored` by `add_site`, and `trained` on."""
        return self._transport.json("GET", "/abide/sites")

    def delete_site(self, site: str) -> None:
        self._transport.request("DELETE", f"/abide/sites/{quote(site, safe='').replace('.', '%2E')}")

    def read(
        self,
        paths: Path | str | Sequence[Path | str],
        *,
        phenotype: Path | str | None = None,
        atlas_image: Path | str | None = None,
        select: Choices | None = None,
        id_column: str | None = None,
        site_column: str | None = None,
        values: wire.Values | None = None,
        order: wire.Order = "auto",
        tr: float | None = None,
        confounds: bool = True,
    ) -> Files:
        """Have the service read files or folders. What it leaves out is listed, and logged as a warning."""
        given = [Path(paths)] if isinstance(paths, str | Path) else [Path(path) for path in paths]
        named = {"phenotype": phenotype, "atlas_image": atlas_image}
        others = {field: Path(path) for field, path in named.items() if path}
        selection = Selection(select)
        # Only the chosen files are sent, so the service need only know which values to keep apart.
        apart = ",".join(f"{key}={value}" for key in selection.apart for value in selection[key]) or None
        form = _form(values=values, order=order, tr=tr, confounds=confounds)
        form |= _form(select=apart, id_column=id_column, site_column=site_column)
        try:
            files, paths_of, unsent = pack_files(given, others, selection)
            answer = self._transport.json("POST", "/abide/read", kind=wire.ReadAnswer, data=form, files=files)
        except LimitError as error:
            remedy = (
                "cortexserve.cohort.read_cohort reads any number on this machine, and gives a Cohort too."
            )
            raise LimitError(f"{error.detail} {remedy}", error.code) from None
        vectors = np.array(answer.vectors, np.float32)
        cohort = wire.pick(Cohort, answer, vectors=vectors, phenotype=_columns(answer.phenotype))
        unreadable = {entry["file"]: entry["reason"] for entry in answer.unreadable}
        found = wire.pick(Files, answer, cohort=cohort, unreadable=unreadable)
        found.rename(lambda name: paths_of.get(name, name))
        found.account += unsent
        for name in ("unreadable", "rows_without_subject", "subjects_without_row"):
            if entries := getattr(found, name):
                logger.warning("The result of read() lists %d under `%s`.", len(entries), name)
        return found

    def _cohort(self, data: Data, subjects: Subjects) -> Cohort:
        return as_cohort(data, subjects, self._transport.json("GET", "/models")["connectome"]["parcels"])

    def _post(self, path: str, cohort: Cohort, kind: type = dict, **options: object) -> Any:
        return self._transport.json("POST", path, kind=kind, **_upload(cohort, **options))

    def _in_batches(self, path: str, cohort: Cohort, kind: type, **options: object) -> list[Any]:
        size = request_size(cohort)
        if len(cohort) <= size:
            return [self._post(path, cohort, kind, **options)]
        logger.warning(
            "These %d subjects go in batches of %d, so duplicates are found only within a batch. "
            "`cortexserve cohort` checks any number together.",
            *(len(cohort), size),
        )
        return [self._post(path, part, kind, **options) for part in _batches(cohort, size)]


def _sound_rows(cohort: Cohort) -> list[int]:
    """Without the scans that reading found broken, which their edges need not show to the service."""
    rows = [row for row, flags in enumerate(cohort.flags) if not withholding_flag(flags)]
    if not rows:
        raise InputError(f"All these scans are broken. {why_withheld(cohort.flags[0])}", "withheld")
    return rows


def _batches(cohort: Cohort, size: int) -> Iterator[Cohort]:
    return (cohort.take(slice(first, first + size)) for first in range(0, len(cohort), size))


def _upload(cohort: Cohort, **options: object) -> dict[str, Any]:
    # In a file, a site named like "NA" would read as unknown.
    site = cohort.sites[0] if len(set(cohort.sites)) == 1 else None
    return {"data": _form(values="z", order="upper", site=site, **options), "files": [pack_cohort(cohort)]}


def _form(**options: object) -> dict[str, str]:
    return {name: str(value) for name, value in options.items() if value is not None}


def _columns(table: dict[str, list[Any]]) -> dict[str, np.ndarray]:
    return {name: np.array(rows, str if isinstance(rows[0], str) else float) for name, rows in table.items()}


def _merged_flags(cohort: Cohort, checks: Sequence[wire.Qc | wire.Member]) -> list[list[str]]:
    """The flags of reading, here, and then those of the service."""
    return [list(dict.fromkeys(own + one.flags)) for own, one in zip(cohort.flags, checks, strict=True)]


def _per_subject(cohort: Cohort, answers: Sequence[wire.EmbedAnswer | wire.QcAnswer]) -> dict[str, Any]:
    subjects = [one for answer in answers for one in answer.subjects]
    checks = [one.qc for one in subjects]
    flags = _merged_flags(cohort, checks)
    # The reader here may know of a fault, as in one of several runs, that the edges sent do not show.
    withheld = [why_withheld(own) or one.withheld for one, own in zip(subjects, flags, strict=True)]
    scores = np.array([[one.prediction, one.asd_score] for one in subjects], float)
    scores[[reason is not None for reason in withheld]] = np.nan
    overview = describe_flags(flags)
    if overview["shared_fault"]:
        logger.warning(overview["shared_fault"])
    return {
        **overview,
        "model": answers[0].model,
        "notice": answers[0].notice,
        "ids": cohort.ids,
        "read_as": cohort.read_as,
        "target": answers[0].target,
        "prediction": scores[:, 0],
        "withheld": withheld,
        "asd_score": scores[:, 1],
        "reconstruction_mse": np.array([one.reconstruction_mse for one in checks], float),
        "z": np.array([one.z for one in checks], float),
        "flags": flags,
        "severity": [severity(own) for own in flags],
        "faulty_parcels": [one.faulty_parcels for one in checks],
        "checked_together": len(answers) == 1,
    }
