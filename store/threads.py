"""The store's threads: helpers that share a kernel's tasks, and those that complete commits.

Helpers claim tasks from one counter until none is left. The caller starts at once and never waits
for a helper that has not begun, so a busy machine costs little.

numba's own pool is not used: its layers are either unsafe under fork or unsafe
when two threads call in. Nor is `concurrent.futures`, whose `submit` Ctrl-C can cut in two.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from ..comm.hosts import usable_cores
from ..core.native.arrays import packed
from ..core.process.cgroups import cpu_quota

# Below this much work for each thread, waking one costs more than it saves.
_BYTES_PER_THREAD = 1 << 20
# Finding an id costs about as much as moving this many bytes.
_BYTES_PER_ID = 64


_MOST_IDLE = 4
_idle: list[SimpleQueue[Callable[[], None]]] = []
os.register_at_fork(after_in_child=_idle.clear)


class _Job:
    """A helper works only while it holds its lock and the job is open."""

    def __init__(self, kernel: Callable[..., None], arguments: tuple[Any, ...], helpers: int):
        self.kernel, self.arguments = kernel, arguments
        self.locks = [threading.RLock() for _ in range(helpers)]
        self.open = True
        self.failure: BaseException | None = None

    def help(self, helper: int) -> None:
        if not self.locks[helper].acquire(blocking=False):
            return
        try:
            if self.open:
                self.kernel(*self.arguments)
        except BaseException as error:
            self.failure = error
        finally:
            self.locks[helper].release()

    def close(self) -> None:
        """Wait even through Ctrl-C: helpers are using memory that only the caller keeps alive."""
        while True:
            try:
                self.open = False
                for lock in self.locks:
                    lock.acquire()  # for good, and perhaps for the second time
                break
            except BaseException as interruption:
                self.failure = interruption
        failure, self.failure = self.failure, None
        if failure is not None:
            raise failure


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._calls: SimpleQueue[tuple[_Job, int]] = SimpleQueue()
        self._size = 0

    def offer(self, job: _Job) -> None:
        # If no more threads can be made, it goes on with fewer.
        with contextlib.suppress(RuntimeError, MemoryError):
            while self._size < len(job.locks):
                threading.Thread(target=self._serve, name="sparseloom", daemon=True).start()
                self._size += 1
        for helper in range(min(len(job.locks), self._size)):
            self._calls.put((job, helper))

    def _serve(self) -> None:
        while True:
            _Job.help(*self._calls.get())


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)


def _thread_limit() -> int:
    if "torch" in sys.modules:
        # torch's default counts the machine's cores, whatever the container may use.
        return min(int(sys.modules["torch"].get_num_threads()), cpu_quota() or sys.maxsize)
    wanted = os.environ.get("OMP_NUM_THREADS", "")  # as torch would
    return min(usable_cores(), (wanted.isdecimal() and int(wanted)) or sys.maxsize)


def threads_for(ids: int, dim: int) -> int:
    """How many threads this much work deserves, at most `torch.get_num_threads()`."""
    deserved = ids * (4 * dim + _BYTES_PER_ID) // _BYTES_PER_THREAD
    return min(deserved, _thread_limit()) if deserved > 1 else 1


def one_thread_ids(dim: int) -> int:
    """Up to so many ids never get a second thread."""
    return (2 * _BYTES_PER_THREAD - 1) // (4 * dim + _BYTES_PER_ID)


def run_tasks(kernel: Callable[..., None], threads: int, *arguments: Any) -> int:
    """Call `kernel(cursor, *arguments)` on up to `threads` threads.

    The cursor is the address of two zero words: one counts the tasks, and the other is the result.
    """
    words = packed((0, 0))
    cursor = words.address
    if threads <= 1:
        kernel(cursor, *arguments)
        return int(words[1])
    job = _Job(kernel, (cursor, *arguments), threads - 1)
    try:
        _pool.offer(job)
        kernel(cursor, *arguments)
        job.close()
    except BaseException:
        job.close()  # perhaps again: Ctrl-C can fall into the first call before it has begun
        raise
    return int(words[1])


def in_background(work: Callable[[], None]) -> None:
    """Start at once, on an idle thread or a new one: such work may wait for other work."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(
            target=_serve, args=(inbox,), name="sparseloom-commit", daemon=True
        ).start()
    inbox.put(work)


def _serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        inbox.get()()
        if len(_idle) >= _MOST_IDLE:
            return
        _idle.append(inbox)
