"""What `/metrics` reports."""

from prometheus_client import Counter, Gauge, Histogram

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1.0)

QUEUE_SECONDS = Histogram(
    "cortexserve_queue_seconds", "Time that live bins wait for a batch", buckets=_SECONDS
)
COMPUTE_SECONDS = Histogram("cortexserve_compute_seconds", "Time that a live batch takes", buckets=_SECONDS)
BATCH_SIZE = Histogram("cortexserve_batch_size", "Requests in a live batch", buckets=[2**n for n in range(9)])
BINS = Counter("cortexserve_bins", "Bins decoded")
LATE_BINS = Counter("cortexserve_late_bins", "Bins answered later than their own duration")
MISSED_BINS = Counter("cortexserve_missed_bins", "Bins skipped with on_gap=continue")
SESSIONS = Gauge("cortexserve_sessions", "Sessions in memory")
LOOP_LAG_SECONDS = Gauge("cortexserve_loop_lag_seconds", "How far the event loop is behind")
_REFUSALS = Counter("cortexserve_refusals", "Requests and frames refused", ["code"])


def count_refusal(code: str) -> None:
    _REFUSALS.labels(code).inc()
