"""`CombinedOptimizer`: dense and sparse optimizers as one."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch.distributed.algorithms.join import Joinable
from torch.optim import Optimizer

from ...core.errors import InvalidArgumentError
from ...core.torch_private.training import CheckedOptimizer
from ..distributed.sharded_tensors import shard_state
from ..gradients.callers import caller_in, refuse_checkpoint_helpers
from ..tracing.context import current_capture
from .base import JoinableOptimizer, SparseOptimizer
from .member_views import Listing, MemberGroup, MembersState
from .state_matching import ParamGroup


class CombinedOptimizer(CheckedOptimizer, JoinableOptimizer):
    """Dense and sparse optimizers as one, for schedulers, scalers and harnesses that take one.

    `param_groups` has the groups of all, in order. After an overflow in any of them, on any rank,
    `GradScaler` leaves out the whole step.

    Args:
        *optimizers: Each trains weights or tables of its own.

    Attributes:
        optimizers: The members.

    Raises:
        InvalidArgumentError: There is none, two train the same thing, or one needs a closure.

    Example:
        >>> model = torch.nn.Sequential(sl.Embedding(4), torch.nn.Linear(4, 1))
        >>> dense, sparse = torch.optim.Adam(model.parameters()), sl.SparseAdagrad(model)
        >>> optimizer = sl.CombinedOptimizer(dense, sparse)
        >>> model(torch.tensor([7])).sum().backward()
        >>> optimizer.step()
        >>> len(model[0].table)
        1
    """

    optimizers: tuple[Optimizer, ...]

    def __init__(self, *optimizers: Optimizer) -> None:
        members = members_of(optimizers)
        _check_members(members)
        first, *others = [each.defaults for each in members]
        common = {key: each for key, each in first.items() if all(key in o for o in others)}
        # torch's own constructor would make groups and state, which here are the members'.
        self.__setstate__({"optimizers": tuple(members), "defaults": common})

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "defaults": self.defaults}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        Joinable.__init__(self)
        for each in self._sparse_members():
            each._overflow.is_combined = True

    def _sparse_members(self) -> list[SparseOptimizer]:
        return [each for each in self.optimizers if isinstance(each, SparseOptimizer)]

    @property
    def param_groups(self) -> list[Any]:
        """The members' groups. A change of a setting reaches its member."""
        tables = {table for each in self._sparse_members() for table in each._all_tables()}
        return Listing(
            MemberGroup(each, number, tables)
            for each in self.optimizers
            for number in range(len(each.param_groups))
        )

    @param_groups.setter
    def param_groups(self, groups: Iterable[Any]) -> None:
        for own, group in zip(self.param_groups, [dict(each) for each in groups], strict=True):
            own.update(group)

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Any, Any]:
        """The state of each dense parameter. A table keeps its own beside its rows."""
        refuse_checkpoint_helpers(caller_in(sys._getframe(1)))
        return MembersState(self.optimizers)

    @state.setter
    def state(self, state: Mapping[Any, Any]) -> None:
        entries = dict(state)
        for each in self.optimizers:
            each.state.clear()
        MembersState(self.optimizers).update(entries)

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Refuse, since it is not known which member should get the group.

        Args:
            param_group: Give it to one of `optimizers` instead.

        Raises:
            InvalidArgumentError: Always.
        """
        raise InvalidArgumentError(
            "a CombinedOptimizer cannot tell which member a new group is for; call "
            "add_param_group on one of its .optimizers"
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients of all members.

        Args:
            set_to_none: As in torch.
        """
        for each in self.optimizers:
            each.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step all members. The sparse ones go first, so that servers work during the dense step.

        Args:
            closure: Computes the loss and its gradients first, once for all.

        Returns:
            The closure's result.

        Raises:
            CommitError: As for a sparse optimizer. The dense ones have then not stepped.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if capture := current_capture():
            capture.begin_step(self)
        for each in self._sparse_members():
            each.step()
        for member in self.optimizers:
            if not isinstance(member, SparseOptimizer):
                member.step()
        return loss

    def wait(self) -> None:
        """Return when the last step of the tables is visible everywhere.

        Raises:
            CommitError: That step failed.
        """
        for each in self._sparse_members():
            each.wait()

    def state_dict(self) -> dict[str, Any]:
        """Return the members' `state` and `param_groups`, numbered through, and `optimizers`."""
        self._before_saving()
        state: dict[Any, Any] = {}
        groups: list[ParamGroup] = []
        members = []
        for each in self.optimizers:
            saved, start = dict(each.state_dict()), sum(len(g["params"]) for g in groups)
            own_state, own_groups = _renumbered(
                saved.pop("state"), saved.pop("param_groups"), start
            )
            state.update(own_state)
            groups += own_groups
            members.append({**saved, "class": type(each).__name__, "groups": len(own_groups)})
        return self._after_saving({"state": state, "param_groups": groups, "optimizers": members})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict()` gave.

        Args:
            state_dict: From a `CombinedOptimizer` with members of the same classes and order.

        Raises:
            InvalidArgumentError: It has other members.
        """
        state_dict = self._before_loading(state_dict)
        members = state_dict.get("optimizers", [])
        saved, own = (
            [each["class"] for each in members],
            [type(e).__name__ for e in self.optimizers],
        )
        if saved != own:
            raise InvalidArgumentError(
                f"the state dict combines {saved}, and this optimizer {own}; combine the same "
                "ones in the same order, or load a single optimizer's state dict into its member"
            )
        groups, start = state_dict["param_groups"], 0
        for each, member in zip(self.optimizers, members, strict=True):
            own_groups, groups = groups[: member["groups"]], groups[member["groups"] :]
            numbers = {number for group in own_groups for number in group["params"]}
            state = {key: value for key, value in state_dict["state"].items() if key in numbers}
            state, own_groups = _renumbered(state, own_groups, -start)
            rest = {key: value for key, value in member.items() if key not in ("class", "groups")}
            each.load_state_dict({**rest, "state": state, "param_groups": own_groups})
            shard_state(each)
            start += len(numbers)
        self._after_loading()


def members_of(things: Iterable[Any]) -> list[Any]:
    """The same, with each `CombinedOptimizer` replaced by its members."""
    return [
        each
        for thing in things
        for each in (thing.optimizers if isinstance(thing, CombinedOptimizer) else [thing])
    ]


def _renumbered(
    state: dict[Any, Any], groups: list[ParamGroup], shift: int
) -> tuple[dict[Any, Any], list[ParamGroup]]:
    if odd := [key for key in state if not isinstance(key, int)]:
        raise InvalidArgumentError(
            f"a member keeps the state {odd!r:.100}, which belongs to no parameter; save the "
            "state dict of each of .optimizers"
        )
    moved = [{**group, "params": [n + shift for n in group["params"]]} for group in groups]
    return {key + shift: each for key, each in state.items()}, moved


def _check_members(members: list[Any]) -> None:
    if not members or not all(isinstance(each, Optimizer) for each in members):
        kinds = [type(each).__name__ for each in members]
        raise InvalidArgumentError(
            f"give one or more optimizers, as in CombinedOptimizer(dense, sparse); got {kinds}"
        )
    trained: set[object] = set()
    for each in members:
        closure = inspect.signature(type(each).step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise InvalidArgumentError(
                f"{type(each).__name__} calls its closure several times in a step, which would add "
                "up the tables' gradients; it cannot be combined"
            )
        is_sparse = isinstance(each, SparseOptimizer)
        weights = [weight for group in each.param_groups for weight in group["params"]]
        own = set(each._all_tables() if is_sparse else weights)
        if not trained.isdisjoint(own):
            raise InvalidArgumentError(
                "two of the optimizers train the same parameter or table; give each to only one"
            )
        trained |= own
