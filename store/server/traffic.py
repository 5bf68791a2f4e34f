"""The rate and latency of each kind of request, for `sparseloom status` and for metrics."""

import time
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...comm.metrics import Histogram, Metric, counter
from ...comm.rpc.wire import Fields

_RATE_SECONDS = 10
_LATENCY_SAMPLES = 1024
_BUCKET_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)


@dataclass
class _Op:
    count: int = 0
    errors: int = 0
    seconds: float = 0.0
    buckets: list[int] = field(default_factory=lambda: [0] * (len(_BUCKET_SECONDS) + 1))
    latencies: deque[float] = field(default_factory=lambda: deque(maxlen=_LATENCY_SAMPLES))
    # The count at the start of each recent second in which there was a request.
    marks: deque[tuple[int, int]] = field(default_factory=lambda: deque(maxlen=_RATE_SECONDS + 1))


class Traffic:
    def __init__(self) -> None:
        self.started = time.monotonic()
        self._ops: defaultdict[str, _Op] = defaultdict(_Op)

    def record(self, name: str, began: float, has_failed: bool) -> None:
        now, op = time.monotonic(), self._ops[name]
        if not op.marks or op.marks[-1][0] != int(now):
            op.marks.append((int(now), op.count))
        op.count += 1
        op.errors += has_failed
        op.seconds += (seconds := now - began)
        op.buckets[bisect_left(_BUCKET_SECONDS, seconds)] += 1
        op.latencies.append(seconds)

    def metrics(self) -> Iterator[Metric]:
        ops = sorted(self._ops.copy().items())
        times = {(name,): Histogram(_BUCKET_SECONDS, op.buckets[:], op.seconds) for name, op in ops}
        yield Metric("request_seconds", "histogram", "Time to handle a request.", times, ("op",))
        errors = {(name,): op.errors for name, op in ops}
        yield counter("request_errors", "Requests that were refused or failed.", errors, "op")

    def describe(self) -> Fields:
        now, described = time.monotonic(), {}
        since = max(int(now) - _RATE_SECONDS + 1, self.started)
        for name, op in sorted(self._ops.copy().items()):
            before = next((count for at, count in op.marks.copy() if at >= int(since)), op.count)
            if latencies := sorted(op.latencies.copy()):
                described[name] = {
                    "count": op.count,
                    "per_second": (op.count - before) / (now - since),
                    "median_ms": 1000 * latencies[len(latencies) // 2],
                    "p99_ms": 1000 * latencies[len(latencies) * 99 // 100],
                }
        return described
