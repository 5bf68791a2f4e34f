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
from ...core.process.cores import move_to, other_cores
from ...ops.table.rows import PrefetchRows
from ..conversion import as_ids
from ..table import Table, references
from .table_module import TableModule

T = TypeVar("T")
Ids = list[tuple[Table, torch.Tensor]]

_MOST_DEPTH = 64
# One keeps the disk busy while the other makes room for its rows.
_READERS = 2
# A loader that writes its batches into one buffer does so from the start.
_CHECKED_BATCHES = 4
# The garbage collector may close the generator in a thread that holds a lock for which they wait.
_JOIN_SECONDS = 5.0


class _Job:
    """One batch, whose rows a thread is to read."""

    def __init__(self, batch: Any, given: Any, found: Ids) -> None:
        self.batch, self.given, self.is_ready = batch, given, threading.Event()
        # Copies, since the caller may change a batch while a thread reads it.
        self.found = [(table, ids.clone()) for table, ids in found]
        self.failure: Exception | None = None
        # Linux tends to wake a reader on the loop's core, where it holds up the step.
        self.cores = other_cores()

    def require_unchanged(self, found: Ids) -> None:
        if not all(torch.equal(a, b) for (_, a), (_, b) in zip(found, self.found, strict=False)):
            raise InvalidArgumentError(
                "a batch was overwritten before its turn, since prefetch takes several ahead; "
                "have the loader yield a copy of its buffer, or pass depth=0"
            )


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
        InvalidArgumentError: An argument is unsuitable, a batch is no input of the module, or the
            loader overwrites the batches that it has yielded.

    Example:
        >>> items = sl.Embedding(4, disk="scratch", memory_rows=1000)
        >>> batches = [(torch.tensor([1, 2]), "a"), (torch.tensor([3]), "b")]
        >>> [items(ids).shape for ids, _ in sl.prefetch(batches, items, ids=lambda each: each[0])]
        [torch.Size([2, 4]), torch.Size([1, 4])]
    """
    depth, owner = check_int("depth", depth, 0, _MOST_DEPTH), _owner_in(module)
    if ids is not None and not callable(ids):
        raise InvalidArgumentError(f"ids must be a function of a batch, got {ids!r:.100}")

    def ids_in(given: Any) -> Ids:
        try:
            found = [(owner, as_ids(given))] if isinstance(owner, Table) else owner._ids_in(given)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(
                f"prefetch cannot find the ids in a batch: {error}. Pass ids=, a function that "
                "gives the module's input"
            ) from error
        return [(table, own) for table, own in found if table._handle.backend.is_tiered]

    tables = [owner] if isinstance(owner, Table) else owner._tables_by_prefix().values()
    if depth and any(table._handle.backend.is_tiered for table in tables):
        return _ahead(iter(batches), ids, ids_in, depth)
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
    batches: Iterator[T],
    input_of: Callable[[T], Any] | None,
    ids_in: Callable[[Any], Ids],
    depth: int,
) -> Generator[T, None, None]:
    jobs: SimpleQueue[_Job | None] = SimpleQueue()
    waiting: deque[_Job] = deque()
    failure: Exception | None = None
    is_closed, unchecked = threading.Event(), _CHECKED_BATCHES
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
                    batch = next(batches)
                    given = batch if input_of is None else input_of(batch)
                    waiting.append(_Job(batch, given, ids_in(given)))
                    jobs.put(waiting[-1])
                except Exception as error:
                    failure = error
            if waiting:
                job = waiting.popleft()
                if (unchecked := unchecked - 1) >= 0:
                    job.require_unchanged(ids_in(job.given))
                job.is_ready.wait()
                if job.failure is not None:
                    raise job.failure
                yield job.batch
        if not isinstance(failure, StopIteration):
            raise failure
    finally:
        failure = None
        is_closed.set()
        for _ in readers:
            jobs.put(None)
        for reader in readers:
            if reader.is_alive() and reader is not threading.current_thread():
                reader.join(_JOIN_SECONDS)


def _read_rows(jobs: SimpleQueue[_Job | None], is_closed: threading.Event) -> None:
    for job in iter(jobs.get, None):
        try:
            # The lookup of the batch will meet the same fault, and report it.
            with contextlib.suppress(SparseloomError):
                if job.found and not is_closed.is_set():
                    move_to(job.cores)
                    tables, ids = zip(*job.found, strict=True)
                    apply(PrefetchRows(references(tables)), *ids)
        except Exception as error:
            job.failure = error
        finally:
            job.is_ready.set()
            del job  # or an idle thread would keep its batch
