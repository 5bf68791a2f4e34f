"""Tells the user where a job's servers are, as a `sparseloom status` command to paste."""

import json
import logging
import shlex
from pathlib import Path

from ..rpc.encryption import ENCRYPT_VARIABLE, is_encryption_on
from ..rpc.wire import TOKEN_VARIABLE
from .output import SharedStream

_log = logging.getLogger(__name__)


class ServerNotice:
    """Only this user can open `folder`, which ends with the job. Without a stream, it logs."""

    def __init__(self, folder: Path, stream: SharedStream | None) -> None:
        self.report_file = folder / "servers.json"
        self._token_file, self._stream = folder / "token", stream

    def keep_token(self, token: str) -> None:
        """The command reads it from a file, since a job's output often goes to shared logs."""
        self._token_file.touch(0o600)
        self._token_file.write_text(token)

    def show_news(self) -> None:
        """Shows what a rank has reported with `report_servers` since the last call."""
        try:
            report = self.report_file.replace(self.report_file.with_suffix(".shown"))
        except FileNotFoundError:
            return
        group, tables = json.loads(report.read_text())
        command = shlex.join(["sparseloom", "status", *tables])
        if is_encryption_on():
            command = f"{ENCRYPT_VARIABLE}=1 {command}"
        if self._token_file.exists():
            command = f"{TOKEN_VARIABLE}=$(cat {shlex.quote(str(self._token_file))}) {command}"
        where = f"the job's group server is at {group}; " if group else ""
        line = f"{where}to see the job's table servers: {command}"
        if self._stream is None:
            _log.info("%s", line)
        else:
            self._stream.write("", line + "\n")
