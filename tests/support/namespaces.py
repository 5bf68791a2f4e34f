"""Hosts for tests: network namespaces that reach each other and nothing else."""

import contextlib
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest


class Traffic(NamedTuple):
    sent: int
    received: int


class Host(NamedTuple):
    ip: str
    pid: int

    @property
    def prefix(self):
        """Put before a command, runs it on this host under the same process id."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def configure(self, *commands):
        """Each command is a line for `ip`. The cable to the other hosts is called `wire`."""
        run = [*self.prefix, "ip", "-batch", "-"]
        subprocess.run(run, input="\n".join(commands), text=True, capture_output=True, check=True)

    def processes(self):
        """The ids of all that were started on this host and still run."""
        network, found = os.readlink(f"/proc/{self.pid}/ns/net"), []
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with contextlib.suppress(OSError):  # it has ended
                if os.readlink(link) == network and int(link.parts[2]) != self.pid:
                    found.append(int(link.parts[2]))
        return found

    def traffic(self):
        """The bytes that have crossed this host's cable so far. Loopback does not count."""
        counters = Path(f"/proc/{self.pid}/net/dev").read_text().partition("wire:")[2].split()
        return Traffic(sent=int(counters[8]), received=int(counters[0]))


def _new_host(stack, ip):
    # The namespace has no name, and ends with this process, which ends when its input does.
    command = ["unshare", "--net", "sh", "-c", "echo ready; exec cat"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    holder = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
    if not holder.stdout.readline():
        raise OSError(holder.stderr.read().strip())
    return Host(ip, holder.pid)


@contextlib.contextmanager
def linked_hosts(count=2):
    """`count` hosts on one bridge. Skips the test where they cannot be made."""
    with contextlib.ExitStack() as stack:
        try:
            # In a namespace of its own, so that it carries on whichever host is cut off.
            switch = _new_host(stack, None)
            switch.configure("link add name bridge0 type bridge", "link set bridge0 up")
            hosts = [_new_host(stack, f"192.0.2.{n + 1}") for n in range(count)]
            for n, host in enumerate(hosts):
                switch.configure(
                    f"link add name port{n} type veth peer name wire netns {host.pid}",
                    f"link set port{n} master bridge0 up",
                )
                host.configure(
                    "link set lo up", f"address add {host.ip}/24 dev wire", "link set wire up"
                )
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {getattr(error, 'stderr', error)}")
        yield hosts
