"""Who does the parts of a save or a load. A job spreads them over its hosts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# Takes a task's details. None says that this process does not see the folder, and has done nothing.
Work = Callable[[Any], Any | None]


class Task(NamedTuple):
    """Best done beside this shard of this table. Details and results are plain data."""

    key: str
    shard: int
    details: Any


class Team:
    """This process alone."""

    def share(self, tasks: Sequence[Task], work: Work) -> list[Any]:
        """Returns each task's result. This process does those that no other can."""
        return [work(task.details) for task in tasks]

    def report_progress(self) -> None:
        """Whoever works calls this often, since the others wait only while something happens."""


ALONE = Team()
