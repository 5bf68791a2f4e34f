"""One start of a host's ranks: their environment, group server and output, and how they end."""

import contextlib
import json
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import SparseloomError
from ..environment import (
    ATTEMPT_VARIABLE,
    FIRST_ATTEMPT_VARIABLE,
    GROUP_VARIABLE,
    JOB_VARIABLE,
    SERVERS_FILE_VARIABLE,
    job_key,
)
from ..group.client import announce_departure
from ..group.discovery import start_group_server
from ..hosts import usable_cores
from ..rpc.server_process import ServerProcess
from ..rpc.wire import TOKEN_VARIABLE
from .failures import Failure, reported_failures, silent_failure
from .output import Relay, SharedStream
from .server_notice import ServerNotice
from .worker import SEARCH_PATH_FILE

# After a failure, the time that other ranks get to notice it and end by themselves.
_SURVIVOR_SECONDS = 2.0
# The same, if the only errors so far say that a rank was lost: its own may still be on the way.
_CAUSE_SECONDS = 5.0


@dataclass(frozen=True)
class RankOptions:
    one_host: bool
    prefix_output: bool
    search_path: Sequence[str] | None
    stop_seconds: int
    quiet: bool


class Attempt:
    def __init__(self, options: RankOptions, parent_folder: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=parent_folder))
        (self.folder / SEARCH_PATH_FILE).write_text(json.dumps(options.search_path))
        self.failures: dict[int, Failure] = {}
        # What the ranks get on top of torchrun's variables.
        self.variables = {ATTEMPT_VARIABLE: "", FIRST_ATTEMPT_VARIABLE: ""}
        self._options = options
        self._resources = contextlib.ExitStack()
        self._streams = SharedStream(sys.stdout), SharedStream(sys.stderr)
        self._notice = ServerNotice(self.folder, None if options.quiet else self._streams[1])
        self._group_server: ServerProcess | None = None
        self._environment: dict[str, str] = {}
        self._ended: set[int] = set()
        self._last_poll = time.monotonic()

    def close(self) -> None:
        self._resources.close()
        if self._group_server is not None:
            self._group_server.stop()

    def start_group_server(self, master: str | None) -> str:
        """Unless the user names one. `master` is this host's name, if other hosts must reach it."""
        if address := os.environ.get(GROUP_VARIABLE):
            return address
        if not (token := os.environ.get(TOKEN_VARIABLE)):
            token = self.variables[TOKEN_VARIABLE] = secrets.token_hex(32)
            self._notice.keep_token(token)
        self._group_server, address = start_group_server(master, token)
        return address

    def release_group_server(self) -> None:
        """It then ends with its last member, which may be a rank on another host."""
        if self._group_server is not None:
            self._group_server.release()
            self._group_server = None

    def prepare(self, environments: Sequence[dict[str, str]]) -> None:
        """Adds our variables to each rank's environment."""
        added = self.variables
        if not os.environ.get("OMP_NUM_THREADS"):
            added["OMP_NUM_THREADS"] = str(max(1, usable_cores() // len(environments)))
        if self._options.one_host:
            added[JOB_VARIABLE] = environments[0]["TORCHELASTIC_RUN_ID"]
            added[GROUP_VARIABLE] = self.start_group_server(None)
            if sys.platform == "linux" and "GLOO_SOCKET_IFNAME" not in os.environ:
                added["GLOO_SOCKET_IFNAME"] = "lo"
        for environment in environments:
            environment.update(added, **{SERVERS_FILE_VARIABLE: ""})
        environments[0][SERVERS_FILE_VARIABLE] = str(self._notice.report_file)
        self._environment = {**os.environ, **environments[0]}

    def output_paths(self, rank: int) -> list[str]:
        """Where a rank's standard output and error go. An empty path means the launcher's own."""
        if not self._options.prefix_output:
            return ["", ""]
        relays = [Relay(stream, f"[rank {rank}] ") for stream in self._streams]
        for relay in relays:
            self._resources.callback(relay.close)
        return [relay.path for relay in relays]

    def observe(self, statuses: Mapping[int, int | None]) -> None:
        """Records each rank's exit status, which is None while it runs."""
        previous_poll, self._last_poll = self._last_poll, time.monotonic()
        self._notice.show_news()
        self.failures |= {failure.rank: failure for failure in reported_failures(self.folder)}
        is_server_silent = False
        for rank, status in statuses.items():
            if status is None or rank in self._ended:
                continue
            self._ended.add(rank)
            if status != 0:
                self.failures.setdefault(rank, silent_failure(rank, status, previous_poll))
            # A server that does not answer would cost seconds for each rank.
            if not is_server_silent and (None in statuses.values() or not self._options.one_host):
                is_server_silent = not self._announce_departure(rank)

    def is_grace_period_over(self) -> bool:
        failures = self.failures.values()
        if any(failure.is_of_a_host for failure in failures):
            return True
        cause_known = not all(failure.secondary for failure in failures)
        waited = time.monotonic() - min(failure.time for failure in failures)
        return waited > (_SURVIVOR_SECONDS if cause_known else _CAUSE_SECONDS)

    def _announce_departure(self, rank: int) -> bool:
        """Whether the group server answered. It cannot see the end of a rank that never joined."""
        environment = self._environment
        if not (address := environment.get(GROUP_VARIABLE)):
            return False
        error = self.failures[rank].summary if rank in self.failures else None
        with contextlib.suppress(SparseloomError):  # the ranks report a lost server themselves
            token, size = environment.get(TOKEN_VARIABLE), int(environment["WORLD_SIZE"])
            return announce_departure(address, token, job_key(environment), size, rank, error)
        return False
