"""`sparseloom serve`: a server in the foreground."""

import contextlib
import math
import signal
from pathlib import Path

from ...comm.group.server import GroupServer
from ...comm.metrics import MetricsPort
from ...comm.rpc.server_process import prepare_process, run_logged
from ...comm.rpc.service import Service
from ...core.errors import InvalidArgumentError
from ...store.server.table_server import TableServer

HostAndPort = tuple[str, int]


def serve_group(host: str, port: int, metrics_at: HostAndPort | None = None) -> None:
    server = GroupServer(host, port)
    with contextlib.ExitStack() as stack:
        try:
            metrics = _offer_metrics(stack, server, metrics_at)
        except BaseException:
            server.service.close()
            raise
        _serve("groups", server.service, metrics)


def serve_tables(
    host: str,
    port: int,
    data_dir: Path | None,
    seconds: float,
    disk_dir: Path | None = None,
    metrics_at: HostAndPort | None = None,
) -> None:
    if not 0 < seconds < math.inf:
        raise InvalidArgumentError(f"--snapshot-seconds must be a number above 0, got {seconds}")
    server = TableServer(host, port)
    with contextlib.ExitStack() as stack:
        # Further signals only stop the service again, so they cannot cut the snapshot short.
        stack.callback(server.finish)
        try:
            # First, so that a taken port shows before a long load.
            metrics = _offer_metrics(stack, server, metrics_at)
            if disk_dir is not None:
                server.use_disk(disk_dir)
            if data_dir is not None:
                server.keep_snapshots(data_dir, seconds)
        except BaseException:
            server.service.close()
            raise
        _serve("tables", server.service, metrics)


def _offer_metrics(
    stack: contextlib.ExitStack, server: GroupServer | TableServer, address: HostAndPort | None
) -> MetricsPort | None:
    if address is None:
        return None
    return stack.enter_context(contextlib.closing(MetricsPort(server.metrics, *address)))


def _serve(what: str, service: Service, metrics: MetricsPort | None) -> None:
    """Runs `service` until SIGINT or SIGTERM."""
    prepare_process(service)
    # In one piece, since a script may close the pipe once it has the first line.
    second_line = f"Serving metrics at {metrics.url}\n" if metrics else ""
    print(f"Serving {what} at {service.address}\n{second_line}", end="", flush=True)
    try:
        run_logged(service, metrics)
    finally:
        signal.set_wakeup_fd(-1)
