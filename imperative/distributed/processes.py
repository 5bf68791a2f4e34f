"""`share_memory()`: tables that child processes train together with their parent."""

import functools
import pickle
import secrets
import weakref
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from ...comm.rpc.connection import DEFAULT_TIMEOUT
from ...comm.rpc.server_process import start_server
from ...core.errors import InvalidArgumentError
from ...store.client.cluster import Cluster
from ...store.client.remote_catalog import RemoteCatalog
from ...store.handles import TableHandle
from ..table import Table, table_for
from .shared_tables import copy_to

# The address and token of each such table's server.
_servers: "weakref.WeakKeyDictionary[Table, tuple[str, str]]" = weakref.WeakKeyDictionary()


@functools.cache
def _catalog(address: str, token: str) -> RemoteCatalog:
    return RemoteCatalog(Cluster([address], token, "auto", DEFAULT_TIMEOUT, False))


@functools.cache
def _own_server() -> tuple[str, str]:
    token = secrets.token_hex(32)
    server = start_server("store.server.table_server", token=token, metrics=False)
    try:
        _catalog(server.address, token)
    finally:
        server.release()  # it now lives for as long as it has clients
    return server.address, token


def share_with_children(tables: Iterable[Table]) -> None:
    """Moves a module's own tables to a server on this host, whose memory all processes map."""
    for table in tables:
        if table._handle.is_private:
            table._handle.move_to(copy_to(_catalog(*_own_server()), table.name, table))
            _servers[table] = _own_server()
        elif not table._handle.is_served:
            raise InvalidArgumentError(
                f"table {table.name!r} is in an embedded store, which other processes cannot "
                "reach; let the module make its own table, or use a store from connect()"
            )


def _reopen(address: str, token: str, uid: str) -> Table:
    table = next((each for each in _servers if each._handle.uid == uid), None)
    table = table or table_for(TableHandle(_catalog(address, token).hold(uid)))
    _servers[table] = address, token
    return table


def _reduce(table: Table) -> Any:
    if table in _servers:
        return _reopen, (*_servers[table], table._handle.uid)
    # As bytes: torch would send its tensors as shared memory, and free that before it arrives.
    return pickle.loads, (pickle.dumps(table),)


# As for torch's shared tensors, multiprocessing sends the table itself, and other pickles a copy.
ForkingPickler.register(Table, _reduce)
