"""Gradients that a device has summed, and that may still be on their way to the host.

Backward does not wait for them. Whatever next looks at a table's gradient adds them to it first.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ..core.native.arrays import Floats, Words
from .distinct_ids import DistinctIds
from .gradients import GradientBuffer, add_sums, frozen

# Each holds a pinned buffer, so with more the oldest is added now. It has arrived long since.
_MOST_WAITING = 4


class Arrival(NamedTuple):
    """Once `wait` has returned, `sums` has a row for each distinct id, then one of their norm."""

    distinct: DistinctIds
    starts: list[int]
    """Those of `distinct`, before adding any of its lists has changed it."""
    sums: Floats
    occurrences: Words | None
    wait: Callable[[], None]


class Recipient(Protocol):
    """The part of `TableHandle` that is needed here."""

    buffer: GradientBuffer
    arrivals: deque[tuple[Arrival, int]]


# So that a step need not ask each of its tables.
arriving: "weakref.WeakSet[Recipient]" = weakref.WeakSet()


def announce(arrival: Arrival, recipients: Sequence[Recipient]) -> None:
    """There is a recipient for each list of ids. The caller holds their locks."""
    while full := [each for each in recipients if len(each.arrivals) >= _MOST_WAITING]:
        _add_oldest(full)
    for number, each in enumerate(recipients):
        if each.buffer not in frozen:
            each.arrivals.append((arrival, number))
    arriving.update(each for each in recipients if each.arrivals)


def take_in(recipients: Sequence[Recipient]) -> None:
    """Adds all that is on its way, in the order in which it came. The caller holds their locks."""
    while waiting := [each for each in recipients if each.arrivals]:
        _add_oldest(waiting)
    arriving.difference_update(recipients)


def _add_oldest(recipients: Sequence[Recipient]) -> None:
    """The first one's oldest, also for the others whose oldest it is."""
    arrival = recipients[0].arrivals[0][0]
    own = [each for each in recipients if each.arrivals[0][0] is arrival]
    numbers = None
    try:
        arrival.wait()
        numbers = [each.arrivals[0][1] for each in own]
        add_sums([each.buffer for each in own], numbers, *arrival[:-1])
        for each in own:
            each.arrivals.popleft()
    except BaseException as error:
        # After Ctrl-C the wait can go on. Otherwise no step must take the rest for the whole.
        if numbers is not None or isinstance(error, Exception):
            for each in recipients:
                each.buffer.spoil()
                each.arrivals.clear()
        raise
