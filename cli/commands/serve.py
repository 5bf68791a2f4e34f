"""`sparseloom serve`: a server in the foreground."""

import math
import signal
from pathlib import Path

from ...comm.group.server import GroupServer
from ...comm.rpc.server_process import prepare_process
from ...comm.rpc.service import Service
from ...core.errors import InvalidArgumentError
from ...store.server.table_server import TableServer


def serve_group(host: str, port: int) -> None:
    _serve("groups", GroupServer(host, port).service)


def serve_tables(
    host: str, port: int, data_dir: Path | None, seconds: float, disk_dir: Path | None = None
) -> None:
    if not 0 < seconds < math.inf:
        raise InvalidArgumentError(f"--snapshot-seconds must be a number above 0, got {seconds}")
    server = TableServer(host, port)
    try:
        if disk_dir is not None:
            server.use_disk(disk_dir)
        if data_dir is not None:
            server.keep_snapshots(data_dir, seconds)
    except BaseException:
        server.service.close()
        server.finish()
        raise
    try:
        _serve("tables", server.service)
    finally:
        # Further signals only stop the service again, so they cannot cut the snapshot short.
        server.finish()


def _serve(what: str, service: Service) -> None:
    """Runs `service` until SIGINT or SIGTERM."""
    prepare_process(service)
    print(f"Serving {what} at {service.address}", flush=True)
    try:
        service.run()
    finally:
        signal.set_wakeup_fd(-1)
