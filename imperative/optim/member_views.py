"""The groups and state of a `CombinedOptimizer`, which are those of its members."""

import itertools
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

from torch.optim import Optimizer

from ...core.errors import InvalidArgumentError
from ..gradients.anchors import tables_of
from ..table import Table
from ..tracing.context import current_capture
from .base import SparseOptimizer
from .state_matching import NAMES, ParamGroup


class Listing(list[Any]):
    """A copy, so that a change to it would be lost."""

    def _refuse(self, *_: object) -> Any:
        raise InvalidArgumentError("to add or remove groups or parameters, change a member's own")

    append = extend = insert = remove = pop = clear = _refuse
    __setitem__ = __delitem__ = __iadd__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class MembersState(MutableMapping[Any, Any]):
    """Each parameter's entry in the state of the member that trains it."""

    def __init__(self, members: Iterable[Optimizer]) -> None:
        self._members = members

    def _owner(self, weight: Any) -> Any:
        for each in self._members:
            if weight in each.state:
                return each.state
        for each in self._members:
            if any(own is weight for group in each.param_groups for own in group["params"]):
                return each.state
        raise KeyError(weight)

    def __contains__(self, weight: object) -> bool:
        return any(weight in each.state for each in self._members)

    def __getitem__(self, weight: Any) -> Any:
        return self._owner(weight)[weight]

    def __setitem__(self, weight: Any, state: Any) -> None:
        self._owner(weight)[weight] = state

    def __delitem__(self, weight: Any) -> None:
        del self._owner(weight)[weight]

    def __iter__(self) -> Iterator[Any]:
        return iter([weight for each in self._members for weight in each.state])

    def __len__(self) -> int:
        return sum(len(each.state) for each in self._members)


class MemberGroup(MutableMapping[str, Any]):
    """A member's group, without the anchors of tables that have stand-ins in another group."""

    def __init__(self, optimizer: Optimizer, number: int, tables: set[Table]) -> None:
        self._optimizer, self._number, self._tables = optimizer, number, tables

    @property
    def _real(self) -> ParamGroup:
        return self._optimizer.param_groups[self._number]

    def _shown(self) -> list[bool]:
        weights = self._real["params"]
        if isinstance(self._optimizer, SparseOptimizer):
            return [True] * len(weights)
        return [not (own := tables_of(each)) or not self._tables >= {*own} for each in weights]

    def __getitem__(self, key: str) -> Any:
        value = self._real[key]
        if key in ("params", NAMES):
            return Listing(itertools.compress(value, self._shown()))
        if capture := current_capture():
            capture.note_setting(self._optimizer, key)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        if key in ("params", NAMES):
            shown, new = self._shown(), iter(value)
            if len(value) != sum(shown):
                raise InvalidArgumentError(f"to add or remove {key}, change the member's own group")
            pairs = zip(self._real.get(key, [""] * len(shown)), shown, strict=True)
            value = [next(new) if is_shown else old for old, is_shown in pairs]
        self._real[key] = value

    def __delitem__(self, key: str) -> None:
        del self._real[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._real)

    def __len__(self) -> int:
        return len(self._real)

    def __repr__(self) -> str:
        return repr(dict(self))
