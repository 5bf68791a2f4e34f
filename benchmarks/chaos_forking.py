"""Starts the chaos benchmark's Python processes as forks of one that has imported everything.

Most of a restart's time is otherwise spent on imports and on loading kernels. Each process is still
a child of the one that started it, with its own descriptors, session and environment.
"""

import atexit
import ctypes
import gc
import importlib
import inspect
import os
import pickle
import socket
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import fork_server
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature

_PRELOADED = [
    "torch._dynamo",
    "torch.distributed.elastic.rendezvous.registry",
    "sparseloom.cli.main",
    "sparseloom.cli.trainer.local_ranks",
    "sparseloom.comm.group.server",
    "sparseloom.comm.launch.launcher",
    "sparseloom.store.server.table_server",
]
_SET_CHILD_SUBREAPER = 36
_CHECKSUM_BYTES = 32

_execute_child = subprocess.Popen._execute_child


def preload() -> None:
    for name in _PRELOADED:
        importlib.import_module(name)
    for each in gc.get_objects():
        if issubclass(type(each), Dispatcher) and each.stats.cache_path:
            _load_kernel(each)
    gc.freeze()


def _load_kernel(kernel: Any) -> None:
    """For all argument types that are in the cache."""
    name = f"{kernel.__module__.rpartition('.')[2]}.{kernel.__qualname__}"
    for file in Path(kernel.stats.cache_path).glob(f"{name}-*.nbc"):
        try:
            parts = pickle.loads(file.read_bytes()[_CHECKSUM_BYTES:])
        except (ImportError, AttributeError):  # another version of numba has left it
            continue
        for part in parts:
            if isinstance(part, Signature):
                kernel.compile(part.args)


def fork_children() -> None:
    """Makes `subprocess` start Python from a copy of this process as it is now."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork() == 0:
        subprocess.Popen._execute_child = _execute_child
        # Or the copy would keep the pipes of this process open.
        nowhere, connection = os.open(os.devnull, os.O_RDWR), theirs.detach()
        ours.close()
        fork_server.arrange_descriptors({**dict.fromkeys(range(3), nowhere), 3: connection})
        _run(fork_server.serve(socket.socket(fileno=3)))
    theirs.close()
    ours.recv(32)
    lock = threading.Lock()

    def fork_or_execute(process: Any, *arguments: Any) -> None:
        call = inspect.signature(_execute_child).bind(process, *arguments).arguments
        python, *words = map(str, call["args"])
        if python != sys.executable or "-I" in words:  # watchers start in milliseconds
            return _execute_child(process, *arguments)
        flags = [word for word in words[:2] if word in ("-u", "-P")]
        command = SimpleNamespace(
            flags=flags,
            program=words[len(flags) :],
            environment=dict(call["env"] or os.environ),
            folder=os.getcwd(),
            descriptors=[0, 1, 2, *call["pass_fds"]],
            new_session=call["start_new_session"],
        )
        streams = call["p2cread"], call["c2pwrite"], call["errwrite"]
        descriptors = [number if given == -1 else given for number, given in enumerate(streams)]
        with lock:
            _adopt_orphans(True)
            socket.send_fds(ours, [pickle.dumps(command)], [*descriptors, *call["pass_fds"]])
            process.pid, process._child_created = int(ours.recv(32)), True
            _adopt_orphans(False)
        ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        process._close_pipe_fds(*(call[name] for name in ends))

    subprocess.Popen._execute_child = fork_or_execute


def _adopt_orphans(wanted: bool) -> None:
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (wanted, 0, 0, 0)))


def _run(command: SimpleNamespace) -> NoReturn:
    """Ends as Python would, since the callers on this stack are those of another process."""
    status = 0
    try:
        fork_server.become(command)
        if command.program[0] == "-c":  # a server, whose code would import the package again
            from sparseloom.comm.rpc.server_process import serve_owner

            serve_owner(command.program[-1])
        else:
            fork_server.run(command)
    except SystemExit as error:
        status = error.code or 0
    except BaseException:
        status = 1
        traceback.print_exc()
    finally:
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(status)
