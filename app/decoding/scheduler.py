"""When live bins run: each session's in turn, and all sessions' in batches that never wait to fill.

Every queue is bounded, and a full one refuses at once. This is policy alone: it knows nothing of models.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Executor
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
        self._busy = False

    async def submit(self, job: Any, kind: Hashable, size: int) -> Any:
        if len(self._queue) >= self._room:
            raise OverloadedError("More bins are waiting than the decoder can answer in time.")
        loop, now = asyncio.get_running_loop(), time.perf_counter()
        if not self._busy:
            self._busy = True
            loop.call_soon(self._next_batch)
            # The first job of a turn of the loop runs at once. Those behind it make the next batch.
            if self._executor is None:
                [result] = self._run([job])
                loop.call_soon(self._record, [now], now, time.perf_counter())
                return result
        waiting = _Waiting(job, kind, size, now, loop.create_future())
        self._queue.append(waiting)
        return await waiting.answer

    def _next_batch(self) -> None:
        if not self._queue:
            self._busy = False
            return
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
        if self._executor is None:
            self._deliver(batch, self._compute(batch))
        else:
            running = asyncio.get_running_loop().run_in_executor(self._executor, self._compute, batch)
            running.add_done_callback(
                lambda done: None if done.cancelled() else self._deliver(batch, done.result())
            )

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

    def _deliver(self, batch: Sequence[_Waiting], results: Sequence[Any]) -> None:
        for waiting, result in zip(batch, results, strict=True):
            if waiting.answer.done():
                continue
            if isinstance(result, Exception):
                waiting.answer.set_exception(result)
            else:
                waiting.answer.set_result(result)
        asyncio.get_running_loop().call_soon(self._next_batch)


class _Turn(asyncio.Lock):
    """A lock that leaves `turns` once no one holds it or waits for it."""

    def __init__(self, turns: dict[str, "_Turn"], key: str) -> None:
        super().__init__()
        self._turns, self._key, self.users = turns, key, 0

    async def __aenter__(self) -> None:
        self.users += 1
        try:
            await self.acquire()
        except BaseException:
            self._leave()
            raise

    async def __aexit__(self, *_: object) -> None:
        self.release()
        self._leave()

    def _leave(self) -> None:
        self.users -= 1
        if not self.users:
            del self._turns[self._key]


class Turns:
    """A first-come lock per key, which costs nothing for a key that is not in use."""

    def __init__(self) -> None:
        self._turns: dict[str, _Turn] = {}

    def __call__(self, key: str, always: bool = False) -> asyncio.Lock:
        """`always` waits however long the line is, for work that it is too late to refuse."""
        if key not in self._turns:
            self._turns[key] = _Turn(self._turns, key)
        elif not always and self._turns[key].users > limits.WAITING_PER_SESSION:
            raise OverloadedError("Too many requests of this session are waiting: send fewer at once.")
        return self._turns[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._turns)

    def __contains__(self, key: str) -> bool:
        return key in self._turns


class LoopWatch:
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
