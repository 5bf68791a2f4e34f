"""A server's metrics, and the port at which Prometheus reads them.

Servers count in plain numbers, and make metrics of those only when they are scraped. So nothing is
kept for a table that has gone, and only a server that offers metrics imports prometheus_client.
"""

import errno
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from ..core.checks import check_int
from ..core.errors import InvalidArgumentError
from .hosts import format_address

METRICS_PORT_VARIABLE = "SPARSELOOM_METRICS_PORT"
METRICS_HOST_VARIABLE = "SPARSELOOM_METRICS_HOST"
LOOPBACK = "127.0.0.1"

_RETRY_SECONDS = 0.1
_IDLE_SECONDS = 60.0

_log = logging.getLogger(__name__)

# One number, or one for each combination of the labels' values.
Values = float | Mapping[Any, float]


class Histogram(NamedTuple):
    upper_bounds: Sequence[float]
    counts: Sequence[int]  # of each bucket alone, and then of what lies above the last
    total: float


class Metric(NamedTuple):
    name: str  # without the package's prefix, and a counter's without `_total`
    kind: Literal["counter", "gauge", "histogram"]
    meaning: str
    samples: Mapping[Any, float | Histogram]  # by the tuple of the labels' values
    labels: tuple[str, ...]


def counter(name: str, meaning: str, values: Values, *labels: str) -> Metric:
    return gauge(name, meaning, values, *labels)._replace(kind="counter")


def gauge(name: str, meaning: str, values: Values, *labels: str) -> Metric:
    samples = values if isinstance(values, Mapping) else {(): values}
    return Metric(name, "gauge", meaning, samples, labels)


def metrics_address_in_environment() -> tuple[str, int] | None:
    """The host, and the first of the two ports, at which a job's servers are to offer metrics."""
    if not (text := os.environ.get(METRICS_PORT_VARIABLE)):
        return None
    name = f"the environment variable {METRICS_PORT_VARIABLE}"
    port = check_int(name, int(text) if text.isdecimal() else text, 1, 65_534)
    return os.environ.get(METRICS_HOST_VARIABLE) or LOOPBACK, port


class _Collector:
    def __init__(self, read: Callable[[], Iterable[Metric]]) -> None:
        self._read = read

    def collect(self) -> Iterator[Any]:
        from prometheus_client import core

        families: dict[str, Any] = {
            "counter": core.CounterMetricFamily,
            "gauge": core.GaugeMetricFamily,
            "histogram": core.HistogramMetricFamily,
        }
        for name, kind, meaning, samples, labels in self._read():
            family = families[kind](f"sparseloom_{name}", meaning, labels=labels)
            for key, value in samples.items():
                if isinstance(value, Histogram):
                    bounds = [*map(str, value.upper_bounds), "+Inf"]
                    buckets = list(zip(bounds, accumulate(value.counts), strict=True))
                    family.add_metric(key, buckets, value.total)
                else:
                    family.add_metric(key, value)
            yield family


class MetricsPort:
    """Answers scrapes from construction on, and calls `read` for each on a thread of its own.

    It waits up to `patience` seconds for a port that is taken.
    """

    def __init__(
        self, read: Callable[[], Iterable[Metric]], host: str, port: int, patience: float = 0.0
    ) -> None:
        import prometheus_client

        registry = prometheus_client.CollectorRegistry(auto_describe=True)
        registry.register(_Collector(read))
        prometheus_client.ProcessCollector(registry=registry)
        deadline = time.monotonic() + patience
        while True:
            try:
                self._server, _ = prometheus_client.start_http_server(port, host, registry)
                break
            except (OSError, UnicodeError) as error:
                is_taken = getattr(error, "errno", None) == errno.EADDRINUSE
                if not is_taken or time.monotonic() >= deadline:
                    remedy = "a free port" if is_taken else "an address and port of this machine"
                    raise InvalidArgumentError(
                        f"cannot offer metrics at {format_address(host, port)} ({error}); "
                        f"choose {remedy}"
                    ) from None
                time.sleep(_RETRY_SECONDS)
        # Or a client that vanishes keeps its thread for ever, and each health check that resets
        # its connection prints a traceback.
        server: Any = self._server
        patient = server.RequestHandlerClass
        server.RequestHandlerClass = type("Handler", (patient,), {"timeout": _IDLE_SECONDS})
        server.handle_error = _note_broken_connection
        self.url = f"http://{format_address(host, self._server.server_port)}/metrics"

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def _note_broken_connection(_: object, client: tuple[Any, ...]) -> None:
    _log.debug("a connection from %s for metrics broke: %r", client[0], sys.exception())
