"""What a captured call did to Python's state, and whether a graph's calls can do the same."""

import functools
import gc
import types
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ....core.errors import TraceError
from ..context import Varying, gravest
from ..sizes import SYMBOLIC, settled
from .guard import is_unchanged
from .kinds import is_a, is_immutable, is_stand_in
from .places import MISSING, Contents, Place, Reading, Watched, cache_reading, cached_results, same
from .watch import Watch
from .writes import Writes


class Changes:
    """Three kinds of change are repeated after each call: an assignment, the first filling of
    something, and a count that the function does not look at. Any other is a `fault`."""

    def __init__(self, watch: Watch, has_formatted: bool, writes: Writes) -> None:
        self.fault: str | None = None
        self.error: TraceError | None = None
        self.fills_cache: str | None = None  # with a tensor, which only an eager call can
        self.first_time_only: str | None = None  # this change cannot be made a second time
        self.has_left_stand_ins = False
        self._watch, self._has_formatted = watch, has_formatted
        self._writes = writes
        self._changed: dict[Watched, Any] = {}
        self._faulty: set[Watched] = set()
        everything = [each for each in watch.watched.values() if not is_stand_in(each.before)]
        self._counts = set(_counts(everything))
        self._moved = {each: each.now() for each in everything if not is_unchanged(each)}
        for each, now in self._moved.items():
            self._judge(each, now)
        self.guarded = [each for each in everything if each not in self._counts]
        for cache, name in watch.caches:
            if self._stand_ins_in(cached_results(cache)):
                cache.cache_clear()
                self.fills_cache, self.has_left_stand_ins = name, True
            self.guarded.append(cache_reading(name, cache))

    def undo(self) -> None:
        # Where two overlap, the one that was found first has the earlier state.
        for each in reversed(self._changed):
            assert each.put is not None
            each.put(each.before)

    def lasting(self) -> list[Watched]:
        """The state that eager calls will leave alone, as far as this call shows."""
        moving = {id(each.holder) for each in self._faulty if isinstance(each, Place)}

        def lasts(each: Watched) -> bool:
            if isinstance(each, Place):
                is_written = each.may_be_written or each in self._moved
                return each not in self._faulty and (_is_flag(each.before) or not is_written)
            return each not in self._faulty and id(getattr(each, "container", each)) not in moving

        return list(filter(lasts, self.guarded))

    def counts(self) -> dict[Place, Any]:
        """What was added to each, which may be a symbolic size."""
        changed = (each for each in self._counts if each in self._changed)
        return {each: self._changed[each] - each.before for each in changed}

    def assignments(self) -> Iterator[tuple[Watched, Callable[[], object]]]:
        """Actions that make the other changes again. They tie the graph to any stored size."""
        for each, now in self._changed.items():
            if each not in self._counts and not isinstance(each, Reading):
                yield each, functools.partial(each.put, settled(now))

    def _judge(self, watched: Watched, now: Any) -> None:
        if isinstance(watched, Reading):
            if watched.put is not None:
                self._changed[watched] = now
                self._find_fault(watched, Varying(f"changes and reads `{watched.name}`"))
            return
        is_own = (
            watched.may_be_written
            if isinstance(watched, Place)
            else self._writes.explain(watched, now, self._watch)
        )
        if not is_own and not self._stand_ins_in([now]):
            # Another thread did this, or a library that fills in an attribute when first asked.
            self.first_time_only = watched.name
            return
        self._changed[watched] = now
        if isinstance(watched, Place):
            if watched in self._counts:
                self.has_left_stand_ins |= type(now) is not int
            else:
                self._judge_value(watched, watched.name, watched.before, now, watched.is_read)
        elif issubclass(watched.base, dict):
            old, new = watched.as_dict(watched.before), watched.as_dict(now)
            for key in old | new:
                pair = old.get(key, MISSING), new.get(key, MISSING)
                if not same(*pair):
                    self._judge_value(watched, watched.name_of(key), *pair, is_read=True)
            self._judge_value(watched, watched.name, MISSING, tuple(new.keys() - old.keys()), False)
        elif watched.base is set and set(watched.before) < set(now):
            self._judge_value(watched, watched.name, MISSING, now, is_read=False)
        elif self._stand_ins_in(now):
            self._judge_value(watched, watched.name, watched.before, now, is_read=False)
        elif same(watched.before, now[: len(watched.before)]):
            self._find_fault(watched, f"adds to `{watched.name}`")
        else:
            self._find_fault(watched, Varying(f"changes and reads `{watched.name}`"))

    def _judge_value(
        self, watched: Place | Contents, name: str, old: Any, new: Any, is_read: bool
    ) -> None:
        stand_ins = self._stand_ins_in([new])
        self.has_left_stand_ins |= bool(stand_ins)
        if FakeTensor in stand_ins:
            if is_read and (old is None or old is MISSING):
                self.fills_cache = name
                return
            if watched.refuses_tensors and not is_read:
                self.error = TraceError(
                    f"the function changes {name.rpartition('.')[2]!r}: it stores a tensor in "
                    f"`{name}`, which a graph cannot repeat; change tensors in place, or return "
                    "the tensor and store it outside"
                )
            fault = f"stores a tensor in `{name}`"
            self._find_fault(
                watched, Varying(fault) if is_read and isinstance(watched, Place) else fault
            )
        elif is_read and not _is_flag(old):
            self._find_fault(watched, Varying(f"changes and reads `{name}`"))
        elif (stand_ins and not _is_sizes(new)) or isinstance(watched, Contents) & bool(stand_ins):
            self._find_fault(watched, f"stores a size in `{name}`")
        elif self._has_formatted and not _is_flag(new) and not is_a(new, (int, float)):
            self._find_fault(watched, f"may store the text of a tensor or a size in `{name}`")
        elif not (
            stand_ins or new is MISSING or is_immutable(new) or id(new) in self._watch.reached
        ):
            self.first_time_only = name  # each call would need a new object

    def _find_fault(self, watched: Watched, fault: str) -> None:
        self.fault = gravest(self.fault, fault)
        self._faulty.add(watched)

    def _stand_ins_in(self, values: Collection[Any]) -> set[type]:
        """The classes of the fake tensors and symbolic sizes in objects that the function made."""
        waiting, seen, found = list(values), set(), set()
        while waiting:
            value = waiting.pop()
            if id(value) in seen or id(value) in self._watch.reached:
                continue
            seen.add(id(value))
            if is_a(value, (FakeTensor, *SYMBOLIC)):
                found.add(type(value))
            elif is_a(value, tuple):  # the collector does not see into a `torch.Size`
                waiting += tuple.__iter__(value)
            elif type(value) is types.FunctionType:
                waiting += [*(value.__closure__ or ()), value.__defaults__]
            elif not is_a(value, (type, types.ModuleType, types.FrameType, torch.Tensor)):
                waiting += gc.get_referents(value)
        return found


def _counts(everything: list[Watched]) -> Iterator[Place]:
    """The integers that the function only adds to, and cannot see in any other way."""
    whole = {id(each.container) for each in everything if isinstance(each, Contents)}
    places = [each for each in everything if isinstance(each, Place)]
    # `counts[0]` may be `counts[-1]`.
    in_lists = Counter(id(each.holder) for each in places if type(each.key) is int)
    for each in places:
        is_alone = id(each.holder) not in whole and in_lists[id(each.holder)] < 2
        is_integer = type(each.before) is int and type(each.now()) in (int, torch.SymInt)
        if is_alone and is_integer and each.is_only_counted and each.may_be_written:
            yield each


def _is_flag(value: Any) -> bool:
    return value is MISSING or value is None or type(value) is bool


def _is_sizes(value: Any) -> bool:
    """Whether `settled` makes a constant of it."""
    if type(value) in (tuple, torch.Size):
        return all(map(_is_sizes, value))
    return is_a(value, SYMBOLIC) or is_immutable(value)
