"""pyarrow's clients for object stores: their settings, and their life across forks and at exit."""

import atexit
import ctypes
import errno
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode

from .errors import InvalidArgumentError

# In these an object appears whole or not at all. pyarrow's clients for Azure and HDFS empty a file
# when they open it, so there a failed write would destroy the manifest that it was to replace.
SCHEMES = "s3", "gs", "gcs"


def _flag(text: str) -> bool:
    return bool(["false", "true", "0", "1"].index(text.lower()) % 2)


def _seconds(text: str) -> float:
    if not 1 <= float(text) <= 86_400:  # the SDK counts whole seconds, and takes 0 for no limit
        raise ValueError(text)
    return float(text)


# Arguments of `pyarrow.fs.S3FileSystem`. Its `from_uri` takes no timeouts.
_S3_OPTIONS: dict[str, Callable[[str], object]] = {
    "anonymous": _flag,
    "connect_timeout": _seconds,
    "endpoint_override": str,
    "force_virtual_addressing": _flag,
    "region": str,
    "request_timeout": _seconds,
    "scheme": str,
    "tls_ca_file_path": str,
}
_S3_DEFAULTS = {"connect_timeout": 10, "request_timeout": 30}
_S3_ATTEMPTS = 5
_GCS_DEFAULTS = {"retry_limit_seconds": "120"}

_clients: dict[object, Any] = {}
# What shuts the AWS SDK down, and the process that started it.
_sdk: tuple[Callable[[], None], int] | None = None
# Each thread holds a lock of its own during a call.
_thread = threading.local()
_locks: "dict[weakref.ref[threading.RLock], None]" = {}
_is_exiting = False


def check_options(name: str, scheme: str, query: str) -> None:
    for option, value in parse_qsl(query, keep_blank_values=True) if scheme == "s3" else ():
        if option not in _S3_OPTIONS:
            raise InvalidArgumentError(
                f"{name} has the option {option!r:.40}; s3:// takes {', '.join(_S3_OPTIONS)}"
            )
        try:
            _S3_OPTIONS[option](value)
        except ValueError:
            raise InvalidArgumentError(
                f"{name} has {option}={value:.40}; a switch is true or false, and a timeout is "
                "from 1 to 86,400 seconds"
            ) from None


@contextmanager
def file_system(scheme: str, login: str, bucket: str, query: str) -> Iterator[Any]:
    """For one short call. A fork or the exit waits for it, since the SDK holds locks meanwhile."""
    with _own_lock():
        if _is_exiting:
            raise OSError(errno.ESHUTDOWN, "Python is exiting")
        settings = frozenset(each for each in os.environ.items() if each[0].startswith("AWS_"))
        # A forked child must not use its parent's connections.
        key = os.getpid(), scheme, login, bucket, query, settings
        if key not in _clients:
            _clients[key] = (_open_s3 if scheme == "s3" else _open_gcs)(login, bucket, query)
        yield _clients[key]


def _open_s3(login: str, bucket: str, query: str) -> Any:
    global _sdk
    from pyarrow import fs

    atexit.unregister(fs.ensure_s3_finalized)
    _sdk = _sdk or (fs.ensure_s3_finalized, os.getpid())
    options: dict[str, Any] = {name: _S3_OPTIONS[name](value) for name, value in parse_qsl(query)}
    if login:
        options["access_key"], _, options["secret_key"] = map(unquote, login.partition(":"))
    endpoint = options.pop("endpoint_override", _setting("ENDPOINT_URL_S3", "ENDPOINT_URL"))
    region = options.pop("region", _setting("REGION", "DEFAULT_REGION"))
    attempts = int(_setting("MAX_ATTEMPTS") or _S3_ATTEMPTS)
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        # Only AWS is asked for a region, and only about its own buckets.
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        retry_strategy=fs.AwsStandardS3RetryStrategy(attempts),
        **_S3_DEFAULTS | options,
    )


def _open_gcs(login: str, bucket: str, query: str) -> Any:
    from pyarrow import fs

    query = urlencode(_GCS_DEFAULTS | dict(parse_qsl(query)))
    return fs.FileSystem.from_uri(f"gs://{login and login + '@'}{bucket}?{query}")[0]


def _setting(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(f"AWS_{name}") for name in names)), None)


def _own_lock() -> "threading.RLock":
    if (lock := getattr(_thread, "lock", None)) is None:
        from .process.locks import fork_safe_lock  # it imports numba, which checks do without

        lock = _thread.lock = fork_safe_lock()
        _locks[weakref.ref(lock, _locks.pop)] = None
    return lock


@atexit.register
def _at_exit() -> None:
    """Registered early, so it runs after the handlers that finish saves."""
    global _is_exiting
    _is_exiting = True
    for reference in list(_locks):
        with reference() or nullcontext():
            pass
    if _sdk and _sdk[1] == os.getpid():
        _clients.clear()  # the SDK can wait for ever for a client that outlives it
        _sdk[0]()


def _after_fork() -> None:
    """A child cannot shut the SDK down, which would join a thread that only its parent has.

    pyarrow's static destructor would warn of that. So the child ends before those that it has
    inherited, as `multiprocessing`'s children do. The C library calls these two, the last first.
    """
    if _sdk and sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc["on_exit"](libc["_exit"], None)
        libc["__cxa_atexit"](libc["fflush"], None, None)


os.register_at_fork(after_in_child=_after_fork)
