"""What `/metrics` reports."""

from collections.abc import Sequence

from prometheus_client import Counter, Gauge, Histogram

from cortexserve.recording.record.writer import Writer

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1.0)
_BY = ["decoder"]

_QUEUE = Histogram("cortexserve_queue_seconds", "Time that live bins wait for a batch", _BY, buckets=_SECONDS)
_COMPUTE = Histogram("cortexserve_compute_seconds", "Time that a live batch takes", _BY, buckets=_SECONDS)
_SIZE = Histogram("cortexserve_batch_size", "Requests in a live batch", _BY, buckets=[2**n for n in range(9)])
_BINS = Counter("cortexserve_bins", "Bins decoded", _BY)
_LATE = Counter("cortexserve_late_bins", "Bins answered later than their own duration", _BY)
_MISSED = Counter("cortexserve_missed_bins", "Bins skipped with on_gap=continue", _BY)
_REFUSALS = Counter("cortexserve_refusals", "Requests and frames refused", ["code"])
SESSIONS = Gauge("cortexserve_sessions", "Sessions in memory", _BY)
LOOP_LAG_SECONDS = Gauge("cortexserve_loop_lag_seconds", "How far the event loop is behind")
_RECORD_LAG = Gauge("cortexserve_record_lag_seconds", "How long recorded bins have been waiting for the disk")
_RECORD_LOST = Gauge("cortexserve_record_lost_bins", "Bins left out of records since the start")


class DecoderMetrics:
    def __init__(self, name: str) -> None:
        self._queue, self._compute, self._size = (each.labels(name) for each in (_QUEUE, _COMPUTE, _SIZE))
        self._bins, self._late, self._missed = (each.labels(name) for each in (_BINS, _LATE, _MISSED))

    def count_batch(self, arrivals: Sequence[float], began: float, ended: float) -> None:
        self._compute.observe(ended - began)
        self._size.observe(len(arrivals))
        for arrival in arrivals:
            self._queue.observe(began - arrival)

    def count_bins(self, bins: int, late: int, missed: int) -> None:
        self._bins.inc(bins)
        if late:
            self._late.inc(late)
        if missed:
            self._missed.inc(missed)


def count_refusal(code: str) -> None:
    _REFUSALS.labels(code).inc()


def watch_records(writer: Writer | None) -> None:
    _RECORD_LAG.set_function(lambda: writer.lag_s() if writer else 0)
    _RECORD_LOST.set_function(lambda: writer.lost_bins if writer else 0)
