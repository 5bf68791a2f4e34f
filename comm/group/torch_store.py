"""A group's key-value space as the store through which gloo and NCCL find each other."""

import math
from collections.abc import Sequence
from datetime import timedelta

from torch.distributed import Store  # type: ignore[attr-defined]

from ...core.errors import SparseloomError
from .client import GroupClient

_LONGEST_TIMEOUT_SECONDS = 1e9
_DUMP_SIGNAL = "exception_dump"

# torch holds only the C++ half of a store, and calls fail once the Python half is collected.
_kept_alive: list["GroupStore"] = []


class GroupStore(Store):
    """Waits last `client.timeout` until `set_timeout` says otherwise.

    There are no queues, because torch does not pass those calls on to a store written in Python.
    """

    # The base class has this property, but its type stub leaves it out.
    timeout: timedelta

    def __init__(self, client: GroupClient) -> None:
        super().__init__()
        self._client = client
        self.set_timeout(timedelta(seconds=min(client.timeout, _LONGEST_TIMEOUT_SECONDS)))
        _kept_alive.append(self)

    def set(self, key: str, value: str | bytes) -> None:
        self.multi_set([key], [value])

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_set(self, keys: list[str], values: Sequence[str | bytes]) -> None:
        self._client.set_values(keys, [_as_bytes(value) for value in values])

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return self._client.get_values(keys, _as_seconds(self.timeout))

    def add(self, key: str, value: int) -> int:
        return self._client.add(key, value)

    def append(self, key: str, value: str | bytes) -> None:
        self._client.append(key, _as_bytes(value))

    def compare_set(
        self, key: str, expected_value: str | bytes, desired_value: str | bytes
    ) -> bytes:
        return self._client.compare_set(key, _as_bytes(expected_value), _as_bytes(desired_value))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._client.wait_for_keys(keys, _as_seconds(self.timeout if timeout is None else timeout))

    def check(self, keys: list[str]) -> bool:
        try:
            return self._client.has_keys(keys)
        except SparseloomError:
            # NCCL's monitor asks every second, and would log each error of a job that has ended.
            if keys and all(key.endswith(_DUMP_SIGNAL) for key in keys):
                return False
            raise

    def delete_key(self, key: str) -> bool:
        return self._client.delete_key(key)

    def num_keys(self) -> int:
        return self._client.count_keys()

    def list_keys(self) -> list[str]:
        return self._client.list_keys()

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> "GroupStore":
        """torch clones a store to use it from another thread, which this one allows as it is."""
        return self

    # The names under which torch's C++ side looks these two up.
    deleteKey = delete_key
    getNumKeys = num_keys


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value


def _as_seconds(timeout: timedelta) -> float:
    # To torch, zero means no timeout.
    return timeout.total_seconds() or math.inf
