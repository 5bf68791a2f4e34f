"""Keeps calls apart from the change to a new version. Calls take no lock while none is due."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from threading import get_ident

from ....core.process.locks import fork_safe_lock

_POLL_SECONDS = 0.00005


class Gate:
    """A call adds its thread to `callers`, then calls `let_pass` if any steps are `due`.

    Whoever finds steps due does them, so Ctrl-C or an error in one leaves no change half made.
    Each step must therefore bear being done twice.
    """

    def __init__(self) -> None:
        self.callers: set[int] = set()
        self.due: deque[Callable[[], object]] = deque()
        self._lock = fork_safe_lock()
        self._passing: set[int] = set()

    def is_in_call(self) -> bool:
        """Whether this thread is. A signal's handler may find it so."""
        return get_ident() in self.callers or get_ident() in self._passing

    def forget_other_threads(self) -> None:
        """After a fork, since a new thread may get the number of one that is gone."""
        self.callers &= {get_ident()}
        self._passing &= {get_ident()}

    def change(self, steps: Iterable[Callable[[], object]] = ()) -> None:
        """Wait for the running calls, and do these steps after any that are due."""
        with self._lock:
            self.due.extend(steps)
            while self.due and self.callers - {get_ident()}:
                time.sleep(_POLL_SECONDS)
            while self.due:
                self.due[0]()
                self.due.popleft()

    def let_pass(self) -> None:
        thread = get_ident()
        try:
            self._passing.add(thread)
            while self.due:
                self.callers.discard(thread)
                self.change()
                self.callers.add(thread)
        finally:
            self._passing.discard(thread)
