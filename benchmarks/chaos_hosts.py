"""The chaos benchmark's hosts, which are network namespaces. Making them needs root."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# The tests have the namespaces and the forking server.
sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

from namespaces import Host, linked_hosts

_NEW_MOUNTS, _NEW_NETWORK = 0x20000, 0x40000000


@contextmanager
def hosts_for(count: int) -> Iterator[list[Host]]:
    """A job of one host needs none."""
    if count == 1:
        yield []
        return
    with linked_hosts(count) as hosts:
        yield hosts


def enter(host: Host, hidden: Path | None) -> None:
    """Moves this process, and its later children. They see an empty folder for `hidden`."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open(f"/proc/{host.pid}/ns/net") as network:
        if libc.setns(network.fileno(), _NEW_NETWORK) or libc.unshare(_NEW_MOUNTS):
            raise OSError(ctypes.get_errno(), "cannot enter a namespace")
    if hidden:
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "none", hidden], check=True)


def power_off(host: Host) -> None:
    """The cable goes first, so that the others hear nothing of it."""
    host.configure("link set wire down")
    for pid in sorted(host.processes(), key=lambda pid: pid == os.getpid()):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def power_on(host: Host) -> None:
    host.configure("link set wire up")
