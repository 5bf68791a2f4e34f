"""Counts and logs how a shard's commits end, and by how much each rank was late for them."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from ...comm.metrics import Metric, counter, gauge
from ..commit.sessions import Session
from ..commit.shard_step import Contribution, Step

_log = logging.getLogger(__name__)


def _lateness(parts: Collection[Contribution]) -> dict[int, float]:
    """How far each rank was behind the first: with its contribution, or at its last progress if
    that is more. `comm/pace.py` says why it takes both. Only this server's clock is compared."""
    ready = {part.rank: part.arrived - part.waited for part in parts}
    first = min(ready.values())
    late = {rank: at - first for rank, at in ready.items()}
    progressed = {
        part.rank: part.arrived - part.progress_ago
        for part in parts
        if part.progress_ago is not None
    }
    first = min(progressed.values(), default=0.0)
    for rank, at in progressed.items():
        late[rank] = max(late[rank], at - first)
    return late


class StepRecord:
    """Knows ranks by their numbers alone, so it does not grow as sessions come and go."""

    def __init__(self) -> None:
        self._applied = self._discarded = 0
        # For each rank, its steps and the seconds by which it was late for them.
        self._ranks: defaultdict[int, tuple[int, float]] = defaultdict(lambda: (0, 0.0))

    def step_applied(self, step: Step) -> None:
        self._applied += 1
        if len(step.contributions) > 1:
            for rank, late in _lateness(step.contributions.values()).items():
                steps, seconds = self._ranks[rank]
                self._ranks[rank] = steps + 1, seconds + late

    def session_ended(self, session: Session, cause: BaseException) -> None:
        name, steps = session.name, session.committed
        if session.step is None:  # as when a job's ranks exit
            _log.debug("session %r has ended after %d steps: %s", name, steps, cause)
        else:
            self._discarded += 1
            _log.warning("step %d of session %r was discarded: %s", steps, name, cause)

    def metrics(self, open_steps: Sequence[tuple[float, list[int]]]) -> Iterator[Metric]:
        """Takes what `Sessions.open_steps` gives. Any thread may call this."""
        yield counter("steps_applied", "Commits that were applied.", self._applied)
        yield counter("steps_discarded", "Commits that were begun and discarded.", self._discarded)
        yield gauge("open_steps", "Commits that have begun and not ended.", len(open_steps))
        oldest = max((seconds for seconds, _ in open_steps), default=0.0)
        yield gauge("open_step_seconds", "Age of the oldest open commit.", oldest)
        awaited = {(str(rank),): age for age, missing in sorted(open_steps) for rank in missing}
        meaning = "Age of the oldest open commit that lacks this rank."
        yield gauge("rank_awaited_seconds", meaning, awaited, "rank")
        ranks = {(str(rank),): sums for rank, sums in sorted(self._ranks.copy().items())}
        steps = {rank: sums[0] for rank, sums in ranks.items()}
        yield counter("rank_steps", "Commits of several ranks with this one.", steps, "rank")
        late = {rank: sums[1] for rank, sums in ranks.items()}
        meaning = "Time by which this rank was behind the first, summed over those commits."
        yield counter("rank_late_seconds", meaning, late, "rank")
