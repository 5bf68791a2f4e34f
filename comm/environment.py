"""The variables of a launched job: where its ranks register, under which key, and how long."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..core.checks import check_seconds

GROUP_VARIABLE = "SPARSELOOM_GROUP"
JOB_VARIABLE = "SPARSELOOM_JOB"
# Set by `sparseloom run` on several hosts, whose counts of restarts may differ.
ATTEMPT_VARIABLE = "SPARSELOOM_ATTEMPT"
# The name of the first attempt, in a job on several hosts that has no --rdzv-id.
FIRST_ATTEMPT_VARIABLE = "SPARSELOOM_FIRST_ATTEMPT"
# Set for a host's first rank: the file in which it tells its launcher where the tables are.
SERVERS_FILE_VARIABLE = "SPARSELOOM_SERVERS_FILE"
# The seconds that launchers wait for a host to come, or to come back.
HOST_TIMEOUT_VARIABLE = "SPARSELOOM_HOST_TIMEOUT"
_HOST_TIMEOUT = 600.0


def job_key(environ: Mapping[str, str]) -> str:
    """A restarted job is a new group."""
    job = environ.get(JOB_VARIABLE) or environ.get("TORCHELASTIC_RUN_ID") or "job"
    attempt = environ.get(ATTEMPT_VARIABLE) or environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return f"{job}/{attempt}"


def host_timeout() -> float:
    value: float | str = os.environ.get(HOST_TIMEOUT_VARIABLE) or _HOST_TIMEOUT
    with suppress(ValueError):
        value = float(value)
    return check_seconds(f"the environment variable {HOST_TIMEOUT_VARIABLE}", value)


def report_servers(group: str, tables: Sequence[str]) -> None:
    """Does nothing in a rank that no launcher has asked."""
    if path := os.environ.get(SERVERS_FILE_VARIABLE):
        draft = Path(f"{path}.draft")
        with suppress(OSError):  # a full disk or a dead launcher must not fail the job here
            draft.write_text(json.dumps([group, list(tables)]))
            draft.replace(path)
