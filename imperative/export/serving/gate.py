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
        while self.due:
            self.callers.discard(get_ident())
            self.change()
            self.callers.add(get_ident())
