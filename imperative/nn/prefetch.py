"""`prefetch`: readies the rows of coming batches while the present one is computed."""

import contextlib
import functools
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from ...core.checks import check_int
from ...core.dispatch import apply
from ...core.errors import InvalidArgumentError, SparseloomError
from ...core.process.cores import move_to, other_cores
from ...ops.support.gpu.rows import Ahead
from ...ops.table.rows import PrefetchRows
from ..conversion import as_ids
from ..table import Table, references
from .reused_buffers import Contents
from .sending_ahead import sender, sends_ahead
from .table_module import TableModule

T = TypeVar("T")
Ids = list[tuple[Table, torch.Tensor]]

_MOST_DEPTH = 64
# One keeps the disk busy while the other makes room for its rows.
_READERS = 2
# Of these first ones, all is compared before it is yielded. Later only memory that comes again is.
_CHECKED_BATCHES = 4
# The garbage collector may close the generator in a thread that holds a lock for which they wait.
_JOIN_SECONDS = 5.0


class _Task:
    """Work for a thread. The lookup of the batch will meet any fault of ours too, and report it."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work, self._is_done = work, threading.Event()
        self._result: Any = None
        self._failure: Exception | None = None
        # Linux tends to wake a reader on the loop's core, where it holds up the step.
        self._cores = other_cores()

    def run(self, is_wanted: bool) -> None:
        try:
            with contextlib.suppress(SparseloomError):
                if is_wanted:
                    move_to(self._cores)
                    self._result = self._work()
        except Exception as error:
            self._failure = error
        finally:
            self._is_done.set()

    def result(self) -> Any:
        self._is_done.wait()
        if self._failure is not None:
            raise self._failure
        return self._result


class _Job:
    """One batch, whose rows threads are to read from disk, or to send to a GPU."""

    def __init__(self, batch: Any, given: Any, contents: Contents, on_disk: Ids) -> None:
        self.batch, self.given, self.contents = batch, given, contents
        # Copies, since the caller may change a batch while a thread reads it.
        copies = [(table, ids.clone()) for table, ids in on_disk]
        self.reading = _Task(functools.partial(_read_from_disk, copies)) if copies else None
        self.sending: _Task | None = None


def prefetch(
    batches: Iterable[T],
    module: torch.nn.Module | Table,
    *,
    ids: Callable[[T], Any] | None = None,
    depth: int = 2,
) -> Generator[T, None, None]:
    """Yield the batches in order, while threads ready the rows of those to come.

    They read rows from disk, and for a module on a GPU they send it the next batch's rows.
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
        return list(found)

    tables = [owner] if isinstance(owner, Table) else owner._tables_by_prefix().values()
    is_on_disk = any(map(_is_on_disk, tables))
    on_gpu = owner if isinstance(owner, TableModule) and sends_ahead(owner) else None
    if depth and (is_on_disk or on_gpu is not None):
        return _ahead(iter(batches), ids, ids_in, depth, is_on_disk, on_gpu)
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
    is_on_disk: bool,
    on_gpu: TableModule | None,
) -> Generator[T, None, None]:
    reads: SimpleQueue[_Task | None] = SimpleQueue()
    sends: SimpleQueue[_Task | None] = SimpleQueue()
    waiting: deque[_Job] = deque()
    failure: Exception | None = None
    offered: weakref.WeakSet[Ahead] = weakref.WeakSet()
    is_closed, numbers = threading.Event(), itertools.count()
    settings: dict[str, Any] = {"name": "sparseloom-prefetch", "daemon": True}
    queues = [reads] * (_READERS * is_on_disk) + [sends] * (on_gpu is not None)
    threads = [threading.Thread(target=_work, args=(own, is_closed), **settings) for own in queues]

    def job_for(batch: Any, given: Any, number: int) -> _Job:
        def read_ids() -> list[torch.Tensor]:
            return [own for _, own in ids_in(given)]

        others = [each.contents for each in waiting]
        contents = Contents((batch, given), others, read_ids if number < _CHECKED_BATCHES else None)
        found = ids_in(given) if is_on_disk else []
        return _Job(batch, given, contents, [each for each in found if _is_on_disk(each[0])])

    def start_sending(job: _Job) -> None:
        if on_gpu is not None and job.sending is None and (work := sender(on_gpu, job.given)):
            job.sending = _Task(work)
            sends.put(job.sending)

    try:
        for thread in threads:
            thread.start()
        while waiting or failure is None:
            while failure is None and len(waiting) <= depth:
                try:
                    batch = next(batches)
                    given = batch if input_of is None else input_of(batch)
                    waiting.append(job := job_for(batch, given, next(numbers)))
                    if job.reading is not None:
                        reads.put(job.reading)
                except Exception as error:
                    failure = error
            if waiting:
                # The next one too, since it is the first to show that a buffer has come again.
                for each in itertools.islice(waiting, 2):
                    each.contents.require_unchanged()
                job = waiting.popleft()
                if job.reading is not None:
                    job.reading.result()
                # Only one batch ahead: each step in between would make more of its rows stale.
                for each in (job, *itertools.islice(waiting, 1)):
                    start_sending(each)
                for ahead in (job.sending and job.sending.result()) or ():
                    offered.add(ahead)
                    ahead.offer()
                yield job.batch
        if not isinstance(failure, StopIteration):
            raise failure
    finally:
        failure = None
        is_closed.set()
        for ahead in list(offered):
            ahead.withdraw()
        for own in queues:
            own.put(None)
        for thread in threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(_JOIN_SECONDS)


def _is_on_disk(table: Table) -> bool:
    return table._handle.backend.is_tiered


def _read_from_disk(found: Ids) -> None:
    tables, ids = zip(*found, strict=True)
    apply(PrefetchRows(references(tables)), *ids)


def _work(tasks: SimpleQueue[_Task | None], is_closed: threading.Event) -> None:
    for task in iter(tasks.get, None):
        task.run(not is_closed.is_set())
        del task  # or an idle thread would keep its batch
