"""`Store`: tables by name."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, Self

from ..comm.rpc.connection import DEFAULT_TIMEOUT
from ..core.checks import check_choice, check_seconds
from ..core.errors import InvalidArgumentError
from ..core.memory.allocator import allocate
from ..store.catalog import Catalog, current_catalog, use_catalog
from ..store.client.cluster import Cluster
from ..store.client.remote_catalog import RemoteCatalog
from ..store.client.shards import TRANSPORTS
from ..store.names import check_table_name, seed_from_name
from ..store.options import parse_options
from .table import Table, table_for

_stores: "weakref.WeakValueDictionary[Catalog, Store]" = weakref.WeakValueDictionary()


class Store:
    """Named tables in this process's memory, or from `connect` on servers.

    As a context manager, it closes at the end.

    Example:
        >>> with sl.Store() as store:
        ...     users = store.create_table("users", 16, optimizer="adagrad", max_rows=1000)
        ...     store.table_names()
        ['users']
    """

    def __init__(self) -> None:
        self._bind(Catalog())

    @property
    def addresses(self) -> list[str]:
        """Each server's `host:port` in shard order, as `connect` takes them; empty if embedded."""
        if not isinstance(self._catalog, RemoteCatalog):
            return []
        return [shard.address for shard in self._catalog.cluster.shards]

    def create_table(
        self,
        name: str,
        dim: int,
        *,
        optimizer: str = "sgd",
        lr: float = 0.01,
        init: str = "normal",
        init_scale: float = 0.01,
        seed: int | None = None,
        exist_ok: bool = False,
        **options: Any,
    ) -> Table:
        """Make an empty table.

        Args:
            name: Printable, and not starting with `@`.
            dim: The number of values in a row.
            optimizer: sgd, adagrad, rowwise_adagrad, adam or ftrl.
            lr: The rate of updates that bring none.
            init, init_scale: How initial values are drawn: normal, uniform or zeros.
            seed: Decides those values; by default it comes from the name.
            exist_ok: Return a table of that name, if it has the same options.
            **options: `dtype`, `admit_after`, `max_rows`, `evict`, `count`, `max_norm`, `disk`,
                `memory_rows` and `cache_rows`, and the optimizer's, such as `weight_decay`.

        Returns:
            The table.

        Raises:
            InvalidArgumentError: The name is taken, or an option is unknown or out of range.
        """
        name = check_table_name(name)
        options.update(optimizer=optimizer, lr=lr, init=init, init_scale=init_scale)
        parsed = parse_options(dim, seed=seed_from_name(name) if seed is None else seed, **options)
        return table_for(self._catalog.create(name, *parsed, exist_ok))

    def table(self, name: str) -> Table:
        """Open a table.

        Args:
            name: As given to `create_table`, by any client.

        Returns:
            The table.

        Raises:
            InvalidArgumentError: There is no such table.
        """
        return table_for(self._catalog.get(name, fresh=True))

    def table_names(self) -> list[str]:
        """Return the names of the store's tables, sorted."""
        return self._catalog.names()

    def drop_table(self, name: str) -> None:
        """Free a table. Whoever still holds it gets an error on the next use.

        Args:
            name: The table's name.

        Raises:
            InvalidArgumentError: There is no such table, or the store is read-only.
        """
        self._catalog.drop(name)
        allocate.trim()

    def close(self) -> None:
        """Drop every embedded table. Tables on servers stay there."""
        self._catalog.close()
        allocate.trim()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return "Store(closed)" if self._catalog.closed else f"Store(tables={self.table_names()})"

    def __getstate__(self) -> NoReturn:
        raise InvalidArgumentError(
            "a Store cannot be copied or pickled; copy its tables one by one, or in another "
            "process call connect() or current_store()"
        )

    def _bind(self, catalog: Catalog) -> None:
        self._catalog = catalog
        _stores[catalog] = self


def _store_for(catalog: Catalog) -> Store:
    store = _stores.get(catalog)
    if store is None:
        store = Store.__new__(Store)
        store._bind(catalog)
    return store


def connect(
    addresses: str | Sequence[str],
    *,
    token: str | None = None,
    transport: str = "auto",
    read_only: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Store:
    """Open the store on table servers.

    Args:
        addresses: A server's `host:port`, or a list of shards, always in the same order.
        token: The servers' secret; by default `SPARSELOOM_TOKEN`.
        transport: shm, tcp, or auto: shared memory with the servers on this host.
        read_only: Refuse every write.
        timeout: The seconds that a request waits for a server that is alive.

    Returns:
        The store. Closing it leaves its tables on the servers.

    Raises:
        PeerLostError: A server does not answer.
        AuthenticationError: The token is wrong, or only one end encrypts.
        InvalidArgumentError: The list is not the one that the tables were made with.

    Example:
        >>> store = sl.connect(["host-a:7000", "host-b:7000"])  # doctest: +SKIP
    """
    listed = addresses.split(",") if isinstance(addresses, str) else addresses
    if not isinstance(listed, (list, tuple)):
        raise InvalidArgumentError(f"addresses must be a string or a list, got {addresses!r:.100}")
    transport = check_choice("transport", transport, TRANSPORTS)
    timeout = check_seconds("timeout", timeout)
    return _store_for(RemoteCatalog(Cluster(listed, token, transport, timeout, bool(read_only))))


def current_store() -> Store:
    """Return the store in which names are looked up: embedded at first, the job's after `init`."""
    return _store_for(current_catalog())


@contextmanager
def use_store(store: Store) -> Iterator[Store]:
    """Make `store` the current one inside the block, for this thread or async task.

    Args:
        store: From `Store()` or `connect`.

    Yields:
        That store.

    Raises:
        InvalidArgumentError: It is no `Store`.
    """
    if not isinstance(store, Store):
        raise InvalidArgumentError(f"use_store needs a Store, got {store!r:.100}")
    with use_catalog(store._catalog):
        yield store
