"""Addresses, and this host: which it is, its cores, and the interface that reaches another."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
import sys
from pathlib import Path

from ..core.errors import InvalidArgumentError
from ..core.process.cgroups import cpu_quota

_GET_INTERFACE_ADDRESS = 0x8915


def host_identity() -> str:
    """Equal for processes that can hand each other shared memory over a Unix socket."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}/{os.geteuid()}"
    except OSError:
        return socket.gethostname()


def usable_cores() -> int:
    """The cores that this process may run on, or its container's quota if that is lower."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, cpu_quota() or sys.maxsize)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def resolve(host: str) -> str:
    try:
        return str(socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)[0][4][0])
    except OSError as error:
        raise InvalidArgumentError(f"cannot find the host {host!r}: {error}") from error


def address_towards(ip: str) -> str:
    """This host's own address on the way there. Connecting a datagram socket sends nothing."""
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((ip, 9))
        return str(probe.getsockname()[0])


def interface_towards(ip: str) -> str | None:
    """The name of the network interface that leads there, or None if that is not known."""
    if sys.platform != "linux" or ":" in ip:
        return "lo" if sys.platform == "linux" and is_loopback(ip) else None
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        own = socket.inet_aton(address_towards(ip))
        for _, name in socket.if_nameindex():
            request = struct.pack("40s", name.encode())
            with contextlib.suppress(OSError):  # it has no address
                if fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, request)[20:24] == own:
                    return name
    return None


def parse_address(address: str) -> tuple[str, int]:
    """The host and port of `host:port`, `tcp://host:port` or `[::1]:port`."""
    if isinstance(address, str):
        host, _, port = address.strip().removeprefix("tcp://").rpartition(":")
        if host.startswith("[") and host.endswith("]"):
            host = host[1:-1]
        host_is_plain = host and all(letter.isalnum() or letter in ".-_:%" for letter in host)
        if host_is_plain and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 2**16:
            return host, int(port)
    raise InvalidArgumentError(
        f"an address must be host:port with a port from 1 to 65535, got {address!r:.100}"
    )


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def socket_copy(descriptor: int) -> socket.socket:
    """For a socket that a library owns. Closing the copy leaves the descriptor open."""
    copy = os.dup(descriptor)
    try:
        return socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
