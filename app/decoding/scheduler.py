"""When live bins run: each session's in turn, and all sessions' in batches that never wait to fill.

Every queue is bounded, and a full one refuses at once. This is policy alone: it knows nothing of models.
"""

import asyncio
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from concurrent.futures import Executor
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from cortexserve.errors import OverloadedError
from cortexserve.wire import limits


class _Waiting(NamedTuple):
    job: Any
    kind: Hashable
    size: int
    since: float
    answer: asyncio.Future[Any]


class Batcher:
    """Runs waiting jobs of one kind together, oldest first, up to a total size of `largest`.

    `run` turns jobs into their results. It runs in `executor`, or on the event loop if that is None.
    `record` is told when a batch's jobs arrived, and when it began and ended.
    """

    def __init__(
        self,
        run: Callable[[Sequence[Any]], Sequence[Any]],
        executor: Executor | None,
        largest: int,
        room: int,
        record: Callable[[Sequence[float], float, float], None],
    ) -> None:
        self._run, self._executor, self._largest, self._room = run, executor, largest, room
        self._record = record
        self._queue: deque[_Waiting] = deque()
        self._working: asyncio.Task[None] | None = None

    async def submit(self, job: Any, kind: Hashable, size: int) -> Any:
        if len(self._queue) >= self._room:
            raise OverloadedError("More bins are waiting than the decoder can answer in time.")
        waiting = _Waiting(job, kind, size, time.perf_counter(), asyncio.get_running_loop().create_future())
        self._queue.append(waiting)
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        return await waiting.answer

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()
        while self._queue:
            batch = self._next_batch()
            if self._executor:
                results = await loop.run_in_executor(self._executor, self._compute, batch)
            else:
                results = self._compute(batch)
            for waiting, result in zip(batch, results, strict=True):
                answer = waiting.answer
                if not answer.done():
                    (answer.set_exception if isinstance(result, Exception) else answer.set_result)(result)
            await asyncio.sleep(0)  # so that a longer request's next slice is in time for the next batch

    def _next_batch(self) -> list[_Waiting]:
        batch, others = [self._queue.popleft()], []
        kind, size = batch[0].kind, batch[0].size
        while self._queue and size + batch[0].size <= self._largest:
            waiting = self._queue.popleft()
            if waiting.kind == kind:
                batch.append(waiting)
                size += waiting.size
            else:
                others.append(waiting)
        self._queue.extendleft(reversed(others))
        return batch

    def _compute(self, batch: Sequence[_Waiting]) -> Sequence[Any]:
        began = time.perf_counter()
        results = self._isolate([waiting.job for waiting in batch])
        self._record([waiting.since for waiting in batch], began, time.perf_counter())
        return results

    def _isolate(self, jobs: Sequence[Any]) -> Sequence[Any]:
        """Each job's result or exception. A batch that fails is run again one job at a time."""
        try:
            return self._run(jobs)
        except Exception as error:
            return [error] if len(jobs) == 1 else [self._isolate([job])[0] for job in jobs]


class Turns(Counter[str]):
    """A first-come lock per key. It counts those who hold each one or wait for it, and drops unused keys."""

    def __init__(self) -> None:
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @asynccontextmanager
    async def __call__(self, key: str, always: bool = False) -> AsyncIterator[None]:
        """`always` waits however long the line is, for work that it is too late to refuse."""
        if not always and self[key] > limits.WAITING_PER_SESSION:
            raise OverloadedError("Too many requests of this session are waiting: send fewer at once.")
        self[key] += 1
        try:
            async with self._locks[key]:
                yield
        finally:
            self[key] -= 1
            if not self[key]:
                del self[key], self._locks[key]


class LoopLag:
    """How far behind the event loop runs. Bins that it has not read yet wait where no queue counts them."""

    TICK_S = 0.05

    def __init__(self) -> None:
        self._delays = deque([0.0], maxlen=10)

    @property
    def lag_s(self) -> float:
        """The least of the last ten delays, so that one pause does not count as overload."""
        return min(self._delays)

    async def run(self) -> None:
        while True:
            due = time.perf_counter() + self.TICK_S
            await asyncio.sleep(self.TICK_S)
            self._delays.append(max(0.0, time.perf_counter() - due))
