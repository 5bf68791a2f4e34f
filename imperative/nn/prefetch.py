"""`prefetch`: readies the rows of coming batches while the present one is computed."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from ...core.checks import check_int
from ...core.dispatch import apply
from ...core.errors import InvalidArgumentError, SparseloomError
from ...ops.table.rows import PrefetchRows
from ..conversion import as_ids
from ..table import Table, references
from .table_module import TableModule

T = TypeVar("T")
Ids = list[tuple[Table, torch.Tensor]]

_MOST_DEPTH = 64
# One keeps the disk busy while the other makes room for its rows.
_READERS = 2


def prefetch(
    batches: Iterable[T],
    module: torch.nn.Module | Table,
    *,
    ids: Callable[[T], Any] | None = None,
    depth: int = 2,
) -> Generator[T, None, None]:
    """Yield the batches in order, while threads read the rows of those to come from disk.

    It is a hint, which changes no result and is right for every kind of table.

    Args:
        batches: Any iterable, such as a DataLoader. Call this again for each epoch. An error of it
            is raised after the batches that came before.
        module: One of our modules, a model that has just one, or a `Table`.
        ids: Gives that module's input from a batch. By default the batch is that input.
        depth: How many batches it takes ahead of the present one.

    Returns:
        A generator. Its threads end with it, also after a `break` or an exception.

    Raises:
        InvalidArgumentError: An argument is unsuitable, or a batch is no input of the module.

    Example:
        >>> items = sl.Embedding(4, disk="scratch", memory_rows=1000)
        >>> batches = [(torch.tensor([1, 2]), "a"), (torch.tensor([3]), "b")]
        >>> [items(ids).shape for ids, _ in sl.prefetch(batches, items, ids=lambda each: each[0])]
        [torch.Size([2, 4]), torch.Size([1, 4])]
    """
    depth, owner = check_int("depth", depth, 0, _MOST_DEPTH), _owner_in(module)
    if ids is not None and not callable(ids):
        raise InvalidArgumentError(f"ids must be a function of a batch, got {ids!r:.100}")

    def ids_of(batch: T) -> Ids:
        given = batch if ids is None else ids(batch)
        try:
            found = [(owner, as_ids(given))] if isinstance(owner, Table) else owner._ids_in(given)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(
                f"prefetch cannot find the ids in a batch: {error}. Pass ids=, a function that "
                "gives the module's input"
            ) from error
        # Copies, since the caller may change a batch while a thread reads it.
        return [(table, own.clone()) for table, own in found if table._handle.backend.is_tiered]

    tables = [owner] if isinstance(owner, Table) else owner._tables_by_prefix().values()
    if depth and any(table._handle.backend.is_tiered for table in tables):
        return _ahead(iter(batches), ids_of, depth)
    return (batch for batch in batches)


def _owner_in(module: object) -> TableModule | Table:
    if isinstance(module, Table):
        return module
    found = module.modules() if isinstance(module, torch.nn.Module) else ()
    owners = [each for each in found if isinstance(each, TableModule)]
    if len(owners) != 1:
        raise InvalidArgumentError(
            f"prefetch needs one module with tables, and {type(module).__name__} has "
            f"{len(owners)}; pass that module, and wrap one prefetch in another for several"
        )
    return owners[0]


def _ahead(
    batches: Iterator[T], ids_of: Callable[[T], Ids], depth: int
) -> Generator[T, None, None]:
    jobs: SimpleQueue[tuple[Ids, threading.Event] | None] = SimpleQueue()
    waiting: deque[tuple[T, threading.Event]] = deque()
    failure: Exception | None = None
    is_closed = threading.Event()
    settings: dict[str, Any] = {"name": "sparseloom-prefetch", "daemon": True}
    readers = [
        threading.Thread(target=_read_rows, args=(jobs, is_closed), **settings)
        for _ in range(_READERS)
    ]
    try:
        for reader in readers:
            reader.start()
        while waiting or failure is None:
            while failure is None and len(waiting) <= depth:
                try:
                    batch, is_ready = next(batches), threading.Event()
                    jobs.put((ids_of(batch), is_ready))
                    waiting.append((batch, is_ready))
                except Exception as error:
                    failure = error
            if waiting:
                waiting[0][1].wait()
                yield waiting.popleft()[0]
        if not isinstance(failure, StopIteration):
            raise failure
    finally:
        failure = None
        is_closed.set()
        for _ in readers:
            jobs.put(None)
        for reader in readers:
            if reader.is_alive() and reader is not threading.current_thread():
                reader.join()


def _read_rows(
    jobs: SimpleQueue[tuple[Ids, threading.Event] | None], is_closed: threading.Event
) -> None:
    for found, is_ready in iter(jobs.get, None):
        try:
            # The lookup of the batch will meet the same fault, and report it.
            with contextlib.suppress(SparseloomError):
                if found and not is_closed.is_set():
                    tables, ids = zip(*found, strict=True)
                    apply(PrefetchRows(references(tables)), *ids)
        finally:
            is_ready.set()
