"""Serving the connectome model: whose turn it is, and the sites stored for it."""

import asyncio
import copy
import gc
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from fastapi import APIRouter, Depends
from starlette.requests import ClientDisconnect, Request

from app.decoding.scheduler import Lane
from app.service import Service
from cortexserve.cohort import Cohort
from cortexserve.errors import ConflictError, LimitError, NotFoundError, OverloadedError, UnavailableError
from cortexserve.wire import limits
from models.connectome.base import Arrays, ConnectomeModel, Output
from models.connectome.explain import Attributions, Explanation
from models.connectome.fitting.splits import slices

# Subjects in one turn at the model. The sizes are fixed, so that a repeated request rounds the same way.
SLICE, SLOW_SLICE, GPU_SLICE = 16, 2, 64
SLOW_PARAMETERS = 10_000_000

SITE_EXISTS = "A site of this name is stored. Choose another name, or set replace=true."

Result = TypeVar("Result")


class Connectomes:
    """The model runs on the service's lane, a slice at a time, so that requests take turns.

    Other work has lanes by its length, so that short work never waits behind long: `arrays` parses and
    writes bodies, `analyses` reads files and fits clusters and sites, and `reports` makes reports.
    """

    def __init__(self, service: Service) -> None:
        self.model, self._lane, self._shelf = service.connectome, service.connectome_lane, service.store.sites
        self.arrays, self.analyses = Lane("connectome bodies", 2), Lane("connectome analyses", 2)
        self.reports, self._reports_open = Lane("reports", 1), 0
        slow = self.model.describe().get("parameters", 0) > SLOW_PARAMETERS
        self.slice = GPU_SLICE if self.model.device.type != "cpu" else SLOW_SLICE if slow else SLICE
        self._loop, self._closed, self.subjects_held = asyncio.get_running_loop(), False, 0
        self._modules = len(sys.modules)
        gc.callbacks.append(self._freeze_new_modules)

    def admit(self, request: Request, cohort: Cohort) -> None:
        """Count a cohort as held until its request ends: a small upload can unpack to a large one."""
        if len(cohort) > GPU_SLICE and self.subjects_held + len(cohort) > limits.SUBJECTS_IN_FLIGHT:
            raise OverloadedError("Too many large requests are under way: try again shortly.")
        request.state.subjects = len(cohort)
        self.subjects_held += len(cohort)

    async def in_slices(
        self, request: Request, work: Callable[[Cohort], Result], cohort: Cohort, size: int | None = None
    ) -> list[Result]:
        """`work` on the model's lane, for each slice of the cohort. It stops if the client leaves."""
        results: list[Result] = []
        for rows in slices(len(cohort), size or self.slice):
            if results and await request.is_disconnected():
                raise ClientDisconnect
            results.append(await self._lane.run(work, cohort.take(rows), always=bool(results)))
        return results

    def in_turn(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """From another lane's thread: run `work` on the model's lane, and wait for it."""
        turn = asyncio.run_coroutine_threadsafe(self._lane.run(work, *arguments, always=True), self._loop)
        while not futures.wait([turn], timeout=1).done:
            self.check_open()
        return turn.result()

    def check_open(self, *_: object) -> None:
        """Ends a thread's long work at shutdown, which would otherwise wait for it."""
        if self._closed:
            raise UnavailableError("The service is shutting down.")

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """A waiting report holds its whole cohort in memory, so few may wait."""
        if self._reports_open >= limits.REPORTS_AT_ONCE:
            raise OverloadedError("Other reports are being made: try again shortly.")
        self._reports_open += 1
        try:
            yield
        finally:
            self._reports_open -= 1

    def shared(self) -> ConnectomeModel:
        """The model for another lane's thread: its features and forward passes take turns, by the slice."""

        def in_turns(work: Callable[[np.ndarray], Result], array: np.ndarray) -> list[Result]:
            return [self.in_turn(work, array[rows]) for rows in slices(len(array), self.slice)]

        def run(features: np.ndarray) -> Output:
            embeddings, reconstructions, logits = zip(*in_turns(self.model.run, features), strict=True)
            scores = np.concatenate(logits) if self.model.scored else None
            return Output(np.concatenate(embeddings), np.concatenate(reconstructions), scores)

        shared: Any = copy.copy(self.model)
        shared.features = lambda vectors: np.concatenate(in_turns(self.model.features, vectors))
        shared.run = run
        return shared

    def explain(
        self, model: ConnectomeModel, cohort: Cohort, sites: Mapping[str, Arrays], top: int
    ) -> Explanation:
        """`explain` for the `shared` model. Backward passes belong on the lane too, so it all goes there."""
        totals = Attributions(self.model, sites)
        for rows in slices(len(cohort), min(totals.at_once, self.slice)):
            self.in_turn(totals.add, cohort.take(rows))
        return totals.explanation(top)

    async def site_names(self) -> list[str]:
        return await self._shelf.names(self.model.fingerprint)

    async def sites(self, names: Iterable[str | None]) -> dict[str, Arrays]:
        """The stored sites among `names`. They are read afresh, since another replica may change them."""
        wanted = set(names) - {None, *self.model.sites}
        found = {}
        for name in await self.site_names() if wanted else []:
            if name in wanted and (data := await self._shelf.get(self.model.fingerprint, name)):
                found[name] = safetensors.numpy.load(data)
        return found

    async def check_site(self, name: str, replace: bool) -> None:
        """Refuse a name that a site cannot be stored under, before the work of estimating it."""
        self._refuse_training_site(name)
        names = await self.site_names()
        if name in names and not replace:
            raise ConflictError(SITE_EXISTS, "site_exists")
        if name not in names and len(names) >= limits.STORED_SITES:
            raise LimitError(f"At most {limits.STORED_SITES:,} sites are stored for a model: delete some.")

    async def store_site(self, name: str, site: Arrays, replace: bool) -> bool:
        """Commit a site. Returns whether it replaced one."""
        data = safetensors.numpy.save({key: array.copy(order="C") for key, array in site.items()})
        if await self._shelf.add(self.model.fingerprint, name, data):
            return False
        if not replace:
            raise ConflictError(SITE_EXISTS, "site_exists")
        await self._shelf.put(self.model.fingerprint, name, data)
        return True

    async def delete_site(self, name: str) -> None:
        self._refuse_training_site(name)
        if name not in await self.site_names() or not await self._shelf.delete(self.model.fingerprint, name):
            raise NotFoundError("No such site is stored for this model: GET /abide/sites lists them.")

    def close(self) -> None:
        self._closed = True
        gc.callbacks.remove(self._freeze_new_modules)
        for lane in (self.arrays, self.analyses, self.reports):
            lane.close()

    def _freeze_new_modules(self, phase: str, _: object) -> None:
        """The analyses import large libraries on first use. Every full collection would then walk their
        objects while streams wait, so they are set aside like those that were there at the start."""
        if phase == "start" and len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            gc.freeze()

    def _refuse_training_site(self, name: str) -> None:
        # Were these replaceable, no request that names one could be answered with the database down.
        if name in self.model.sites:
            raise ConflictError(
                "The model was trained on a site of this name, whose offset is part of the checkpoint. "
                "Store new data under another name.",
                "training_site",
            )


def connectomes_of(request: Request) -> Connectomes:
    return request.app.state.connectomes


async def _release_subjects(request: Request) -> AsyncIterator[None]:
    try:
        yield
    finally:
        connectomes_of(request).subjects_held -= getattr(request.state, "subjects", 0)


def abide_router(prefix: str = "") -> APIRouter:
    return APIRouter(
        prefix=f"/abide{prefix}", tags=["connectomes"], dependencies=[Depends(_release_subjects)]
    )
