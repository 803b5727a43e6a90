"""The service's side of connectome work: handing requests to workers, and the sites stored for the model."""

import asyncio
from collections.abc import Collection
from contextlib import nullcontext
from operator import methodcaller
from typing import Any

from starlette.requests import Request

from app.abide import worker
from app.abide.folders import remove_abandoned_uploads, upload_folder
from app.abide.requests import ReadOptions, ReportOptions, Sent, SiteOptions
from app.http.gate import Memory
from app.http.requests import unless_gone
from app.http.responses import wants_npy
from app.settings import Settings
from app.store.shelf import Shelf
from app.workers import Workers
from cortexserve.errors import ConflictError, LimitError, NotFoundError, OverloadedError
from cortexserve.wire import limits

# One for reports, one for large bodies, and one that is therefore free for short calls.
WORKERS = 3
PIECES_AT_ONCE = 8


class Connectomes:
    """Making it starts a worker, or fails clearly. `description` is the model's, which only workers hold."""

    def __init__(self, settings: Settings, shelf: Shelf, memory: Memory) -> None:
        remove_abandoned_uploads()
        load = worker.model_loader(settings.connectome, settings.device)
        self.workers = Workers("the connectome model", load, WORKERS, memory.require_room)
        self.description = self.workers.call(methodcaller("describe"))
        self._fingerprint, self._shelf, self._memory = self.description["fingerprint"], shelf, memory
        self._report_turn, self._large_turn, self._reports_open = asyncio.Lock(), asyncio.Lock(), 0

    async def run(self, request: Request, work: worker.Work, options: ReadOptions) -> Any:
        """A worker reads the request and does `work`, unless the caller leaves."""
        is_report = isinstance(options, ReportOptions)
        if is_report and self._reports_open >= limits.REPORTS_AT_ONCE:
            raise OverloadedError("Other reports are being made: try again shortly.")
        kind, query = type(options), options.model_dump(include=set(request.query_params))
        fewer: dict[type, int] = {ReportOptions: limits.REPORT_SUBJECTS, SiteOptions: limits.SITE_SUBJECTS}
        most, content_type = fewer.get(kind, limits.SUBJECTS), request.headers.get("content-type", "")
        npy_if = {sent_npy: wants_npy(request, sent_npy) for sent_npy in (False, True)}
        sent = Sent(kind, query, content_type, [], most, npy_if)
        self._reports_open += is_report
        try:
            async for piece in request.stream():
                sent.pieces.append(piece)
            is_large = sum(map(len, sent.pieces)) > limits.MIB
            turn = self._report_turn if is_report else self._large_turn if is_large else None
            return await unless_gone(request, self._run(work, sent, turn))
        finally:
            self._reports_open -= is_report
            # Freeing a large body at once would stop the event loop for 10 ms.
            while len(sent.pieces) > PIECES_AT_ONCE:
                del sent.pieces[-PIECES_AT_ONCE:]
                await asyncio.sleep(0)

    async def _run(self, work: worker.Work, sent: Sent, turn: asyncio.Lock | None) -> Any:
        needs_folder = sent.is_form or sent.kind is ReportOptions
        async with turn or nullcontext(), upload_folder() if needs_folder else nullcontext() as sent.folder:
            result = await self.workers.run(worker.begin, work, sent)
            if not isinstance(result, worker.Paused):
                return result
            self._memory.held += len(result.job)  # A small upload can unpack to a large cohort.
            try:
                stored = await self._stored(result.sites)
                return await self.workers.run(worker.resume, work, result.job, stored)
            finally:
                self._memory.held -= len(result.job)

    async def site_names(self) -> list[str]:
        return await self._shelf.names(self._fingerprint)

    async def _stored(self, names: Collection[str]) -> dict[str, bytes]:
        """The stored sites among `names`. They are read afresh, since another replica may change them."""
        wanted = [name for name in await self.site_names() if name in names]
        return {name: data for name in wanted if (data := await self._shelf.get(self._fingerprint, name))}

    async def store_site(self, name: str, data: bytes, replace: bool) -> bool:
        """Commit a site. Returns whether it replaced one."""
        self._refuse_training_site(name)
        names = await self.site_names()
        if name not in names and len(names) >= limits.STORED_SITES:
            raise LimitError(f"At most {limits.STORED_SITES:,} sites are stored for a model: delete some.")
        if await self._shelf.add(self._fingerprint, name, data):
            return False
        if not replace:
            raise ConflictError(
                "A site of this name is stored. Choose another name, or set", "site_exists", option="replace"
            )
        await self._shelf.put(self._fingerprint, name, data)
        return True

    async def delete_site(self, name: str) -> None:
        self._refuse_training_site(name)
        if name not in await self.site_names() or not await self._shelf.delete(self._fingerprint, name):
            raise NotFoundError("No such site is stored for this model: GET /abide/sites lists them.")

    def close(self) -> None:
        self.workers.close()

    def _refuse_training_site(self, name: str) -> None:
        # Were these replaceable, no request that names one could be answered with the database down.
        if name in self.description["sites"]:
            raise ConflictError(
                "The model was trained on a site of this name, whose offset is part of the checkpoint. "
                "Store new data under another name.",
                "training_site",
            )


def connectomes_of(request: Request) -> Connectomes:
    return request.app.state.service.connectomes
