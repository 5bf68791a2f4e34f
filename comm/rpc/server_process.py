"""Runs a server in a process of its own, which ends once it is neither owned nor in use.

The owner writes one line of JSON settings to the child's stdin and keeps that pipe open. The child
answers with one line on stdout: its address, or an error. An empty line releases it, and so does
the end of the pipe, which tells the child's guard (`server_guard.py`) that the owner has gone.
The line `null` takes away its metrics port. Any other line is JSON for the server's `hear_owner`.

Once it has answered, the server logs to its owner's standard error.
"""

import contextlib
import fcntl
import importlib
import io
import json
import logging
import os
import resource
import select
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

from ...core.errors import PeerLostError, SparseloomError
from ...core.logs import level_in_environment, logging_to_stderr
from ..hosts import parse_address, usable_cores
from ..metrics import MetricsPort, metrics_address_in_environment
from . import server_guard, wire
from .encryption import is_encryption_on
from .service import Service

_ROOT_PACKAGE = __name__.partition(".")[0]
# The server imports the owner's copy of the package, which its own search path may not lead to.
_BOOTSTRAP = f"""
import importlib.util, sys
spec = importlib.util.spec_from_file_location({_ROOT_PACKAGE!r}, sys.argv[1] + "/__init__.py")
sys.modules[spec.name] = root = importlib.util.module_from_spec(spec)
spec.loader.exec_module(root)
from {__name__} import serve_owner
serve_owner(sys.argv[2])
"""
_ANSWER_MARK = b"\nstarted: "
_START_SECONDS = 120.0
_STOP_SECONDS = 5.0
_USE_CHECK_SECONDS = 0.25
# After a restart, the earlier server may need a moment to give up the metrics port.
_PORT_SECONDS = 5.0
# Whoever reads the owner's standard error waits for its end, so a server that outlives its owner
# lets go of it. This is long enough to log that the owner was lost.
_LAST_WORDS_SECONDS = 2.0

_log = logging.getLogger(__name__)
_owner_pipes: set[IO[bytes]] = set()
# By module, the server that this process last gave the metrics port.
_with_metrics: dict[str, "ServerProcess"] = {}


def _close_owner_pipes() -> None:
    while _owner_pipes:
        _owner_pipes.pop().close()


# Otherwise a DataLoader worker that outlives the owner would keep the server alive.
os.register_at_fork(after_in_child=_close_owner_pipes)


class ServerProcess:
    """The owner's handle. In a forked child of the owner its methods do nothing."""

    def __init__(self, process: subprocess.Popen[bytes], address: str) -> None:
        self.address = address
        self.pid = process.pid
        self._process = process
        self._owner = os.getpid()
        self._reaper = threading.Thread(target=self._reap, name="sparseloom-reaper", daemon=True)
        self._reaper.start()

    def release(self) -> None:
        """Lets the server end as soon as nobody uses it."""
        self._write_line("")

    def tell(self, text: str) -> None:
        """Unlike a request, this can only have come from the owner."""
        self._write_line(json.dumps(text))

    def end_metrics(self) -> None:
        self._write_line("null")

    def _write_line(self, line: str) -> None:
        assert self._process.stdin
        # The pipe is closed in a forked child, and once the server has ended.
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(line.encode() + b"\n")

    def stop(self) -> None:
        """Ends the server now, in use or not, and waits for that."""
        if os.getpid() == self._owner:
            self._process.terminate()
            self._process.send_signal(signal.SIGCONT)
            self._reaper.join(_STOP_SECONDS)
            self._process.kill()
            self._reaper.join()

    def _reap(self) -> None:
        self._process.wait()
        _close_owner_pipe(self._process)


def start_server(
    module: str,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    token: str | None = None,
    metrics: bool = True,
) -> ServerProcess:
    """Starts `make_service(host, port, token)` of a module such as "comm.group.server".

    What that returns has a `.service` to run, and says through `.in_use()` whether it is needed.
    With `metrics` it offers its `.metrics()`, if SPARSELOOM_METRICS_PORT asks for that.
    """
    settings: dict[str, Any] = {
        "arguments": [host, port, wire.resolve_token(token)],
        "log_level": level_in_environment() or "warning",
        "metrics": metrics_address_in_environment() if metrics else None,
    }
    # The server of an earlier job lives on for as long as that job's model does.
    if settings["metrics"] and (earlier := _with_metrics.pop(module, None)):
        earlier.end_metrics()
    with _copy_of_stderr() as stderr:
        settings["stderr"] = stderr.fileno()
        process = _spawn(module, stderr.fileno())
    assert process.stdin and process.stdout
    _owner_pipes.add(process.stdin)
    try:
        # If the child has died already, its output says why.
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(settings).encode() + b"\n")
        server = ServerProcess(process, _read_address(process.stdout, module))
    except BaseException:
        _close_owner_pipe(process)
        process.kill()
        process.wait()
        raise
    finally:
        process.stdout.close()
    if settings["metrics"]:
        _with_metrics[module] = server
    return server


def _copy_of_stderr() -> IO[bytes]:
    """Its number is above those of the standard streams, which the child gets anew."""
    # In a process that has no standard error, descriptor 2 may be any other file.
    has_none = sys.__stderr__ is None or sys.__stderr__.closed
    with open(os.devnull, "wb") as nowhere:
        return io.FileIO(fcntl.fcntl(nowhere if has_none else 2, fcntl.F_DUPFD_CLOEXEC, 3), "w")


def _spawn(module: str, stderr: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOTSTRAP, str(Path(__file__).parents[2]), module],
        # Or numpy starts a thread for each of the machine's cores, which a server never uses.
        # OMP_NUM_THREADS is one rank's share of the cores, and the server works for all ranks.
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": str(usable_cores())},
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[stderr],
        start_new_session=True,
    )


def _close_owner_pipe(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin
    process.stdin.close()
    _owner_pipes.discard(process.stdin)


def _read_address(pipe: IO[bytes], module: str) -> str:
    deadline = time.monotonic() + _START_SECONDS
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    output = b""
    while not output.partition(_ANSWER_MARK)[2].endswith(b"\n"):
        is_ready = poller.poll(max(deadline - time.monotonic(), 0) * 1000)
        if not is_ready or not (chunk := pipe.read(65_536)):
            raise PeerLostError(
                f"the server {module} did not start; check the installation. "
                f"Its output: {wire.shorten(output.decode(errors='replace')).strip() or 'none'}"
            )
        output += chunk
    answer = json.loads(output.partition(_ANSWER_MARK)[2].splitlines()[0])
    if "address" not in answer:
        raise wire.error_from(answer)
    return str(answer["address"])


def serve_owner(module: str) -> None:
    """The child's main function."""
    reader, to_guard = os.pipe()
    guard = subprocess.Popen(
        [sys.executable, "-I", "-S", server_guard.__file__, str(os.getpid()), str(reader)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[reader],
        start_new_session=True,
    )
    try:
        _serve(module, to_guard)
    finally:
        # Reaped here, since a container may have no init process that reaps orphans.
        guard.kill()
        guard.wait()


def _serve(module: str, to_guard: int) -> None:
    pipe = io.FileIO(sys.stdin.fileno(), closefd=False)  # a buffer would hide lines from the poll
    settings = json.loads(pipe.readline())
    make_service = importlib.import_module(f"{_ROOT_PACKAGE}.{module}").make_service
    try:
        server = make_service(*settings["arguments"])
        metrics = settings["metrics"] and _offer_metrics(server, *settings["metrics"])
    except SparseloomError as error:
        _answer_owner(wire.error_fields(error))
        return
    service: Service = server.service
    os.write(to_guard, b"%d" % parse_address(service.address)[1])

    def stop_when_unused() -> None:
        if server.in_use():
            service.call_later(_USE_CHECK_SECONDS, stop_when_unused)
        else:
            service.stop()

    def end_metrics() -> None:
        if metrics:  # closing takes up to half a second, which requests should not wait for
            threading.Thread(target=metrics.close, daemon=True).start()

    def read_line() -> None:
        line = pipe.readline()
        if not line:
            service.unwatch(pipe.fileno())
            end_metrics()  # a restarted job needs the port, whoever still uses this server
            service.call_later(_LAST_WORDS_SECONDS, lambda: _silence(sys.stderr))
        if not line.strip():
            stop_when_unused()
        elif (text := json.loads(line)) is None:
            end_metrics()
        else:
            server.hear_owner(text)

    service.watch(pipe.fileno(), read_line)
    prepare_process(service)
    _answer_owner({"address": service.address})
    os.dup2(settings["stderr"], sys.stderr.fileno())
    os.close(settings["stderr"])
    with logging_to_stderr(settings["log_level"]):
        run_logged(service, metrics)


def _offer_metrics(server: Any, host: str, first_port: int) -> MetricsPort:
    port = first_port + server.metrics_port_offset
    try:
        return MetricsPort(server.metrics, host, port, _PORT_SECONDS)
    except SparseloomError as error:
        server.service.close()
        raise type(error)(
            f"the job's {server.service.name} server {error}. A job takes the port in "
            "SPARSELOOM_METRICS_PORT (--metrics-port) and the next one"
        ) from None


def run_logged(service: Service, metrics: MetricsPort | None) -> None:
    how = ", encrypted" if is_encryption_on() else ", in clear"
    how += f", with metrics at {metrics.url}" if metrics else ""
    _log.info("the %s server has started at %s%s", service.name, service.address, how)
    service.run()
    _log.info("the %s server at %s has stopped", service.name, service.address)


def _answer_owner(answer: dict[str, Any]) -> None:
    sys.stdout.flush()
    os.write(sys.stdout.fileno(), _ANSWER_MARK + json.dumps(answer).encode() + b"\n")
    _silence(sys.stdout)
    _silence(sys.stderr)


def _silence(stream: IO[str]) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def prepare_process(service: Service) -> None:
    """Makes SIGINT and SIGTERM stop `service`, and raises the limit on open files."""
    signal.set_wakeup_fd(service.wakeup_fd)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: service.stop())
    # Each client takes a descriptor, and the usual soft limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
