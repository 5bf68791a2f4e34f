"""What a rank tells the table servers about its time, so that they can name a slow rank.

When a contribution arrives says little, since a collective before the step makes all ranks as late
as the slowest. So a rank also reports how long it was in our collectives. Torch's own, as under
DDP, cannot be timed from here. For those it reports when backward last reached a table,
which is before DDP waits.
"""

import threading
import time


class Pace:
    """Counts the waits of the thread that steps, since other threads' do not hold up a step.

    It has no lock, and a race can at worst misjudge one step.
    """

    def __init__(self) -> None:
        self._thread: int | None = None
        self._waits_count_from = self._waited = 0.0
        # When that would have been without the waits before it.
        self._progressed_at: float | None = None

    def note_wait(self, started: float) -> None:
        """A collective has ended."""
        if threading.get_ident() == self._thread:
            seconds = time.monotonic() - max(started, self._waits_count_from)
            self._waited += max(seconds, 0.0)

    def note_progress(self) -> None:
        """Backward has reached a table. On a GPU, that happens in a thread of autograd's."""
        self._progressed_at = time.monotonic() - self._waited

    def note_all_arrived(self) -> None:
        """A step has all contributions. A wait until now was for a rank that it has found late."""
        self._waits_count_from, self._waited = time.monotonic(), 0.0

    def report(self) -> dict[str, float]:
        """The fields for a contribution: how long ago it would have been sent without the waits in
        collectives, and the same for the last progress, if there was any since the last report."""
        fields = {"waited": self._waited}
        if self._progressed_at is not None:
            fields["progress_ago"] = time.monotonic() - self._progressed_at
        self._thread, self._waited, self._progressed_at = threading.get_ident(), 0.0, None
        return fields


pace = Pace()
