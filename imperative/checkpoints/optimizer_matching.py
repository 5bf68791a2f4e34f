"""Fits the saved state of optimizers and schedulers to a model that may have changed."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ..optim.base import SparseOptimizer
from ..optim.state_matching import NAMES
from ..table import Table
from .matching import Match
from .rank_state import RankState, State, trained_names

_AFRESH = "starting afresh"
_NO_STATE, _NO_SETTINGS = "without saved optimizer state", "keeping their present settings"
_UNNAMED = (
    "the checkpoint does not name its parameters; to add the names, load it strictly into the old "
    "model and save again"
)
# Of a group: these say what is in it, and all others are settings.
_MEMBERS = ("params", NAMES)

Places = list[int | None]


class OptimizerMatch:
    """Adds what does not fit to the match's `differences`."""

    def __init__(
        self, state: RankState, tables: Mapping[str, Table], saved: State, match: Match
    ) -> None:
        self._objects, self._model, self._match = state.optimizers, state.model, match
        self._own, self._saved = match.own["optimizers"], saved["optimizers"]
        self._names = trained_names(state, tables, match.own["model"])
        self._saved_names = saved.get("parameter_names", {})
        self._scheduled, self._saved_scheduled = state.scheduled(), saved.get("scheduled", {})
        self._is_changed = match.is_renamed or bool(match.differences)

    def states(self) -> State:
        """What each object is to load. Those that start afresh are left out."""
        if self._match.is_strict and not self._is_changed and not self._names_disagree():
            return dict(self._saved)
        places = {name: self._places(name) for name in self._names if name in self._saved}
        origins = {name: self._origins(name, each) for name, each in places.items() if each}
        states, unscheduled = {}, set()
        for name, each in self._objects.items():
            if name not in self._saved:
                self._note(_AFRESH, f"{name} (not saved)")
            if isinstance(each, Optimizer):
                continue
            steered = self._scheduled.get(name, [])
            if name in self._saved and self._fits(name, steered, origins):
                states[name] = self._saved[name]
            else:
                # Most schedulers go on from the present rate, so that must be the first one.
                unscheduled.update(steered)
        for name in origins:
            groups = self._groups(name, origins[name], name in unscheduled)
            states[name] = {**self._saved[name], "param_groups": groups}
            if not isinstance(self._objects[name], SparseOptimizer):
                states[name]["state"] = self._state(name, places[name])
        return states

    def _note(self, way: str, what: str) -> None:
        self._match.differences[way].append(what)

    def _names_disagree(self) -> bool:
        return any(
            own and saved and not self._is_anchor(own) and set(own).isdisjoint(saved)
            for name in self._names
            if not isinstance(self._objects[name], SparseOptimizer)
            for own, saved in zip(self._names[name], self._saved_names.get(name, ()), strict=False)
        )

    def _places(self, name: str) -> Places:
        """Each parameter's or table's place among the saved ones. Empty to start afresh."""
        optimizer, own, match = self._objects[name], self._names[name], self._match
        if name not in self._saved_names:
            return self._unnamed_places(name)
        saved = self._saved_names[name]
        if isinstance(optimizer, SparseOptimizer):
            by_key = {key: place for place, (key,) in enumerate(saved)}
            return [by_key.get(match.sources.get(key)) for (key,) in own]
        by_key = {match.renaming(key): place for place, keys in enumerate(saved) for key in keys}
        # Weights that are now tied were saved with one value, and the last one's state holds.
        places = [next((by_key[k] for k in reversed(keys) if k in by_key), None) for keys in own]
        if match.is_strict and _sizes(self._own[name]) == _sizes(self._saved[name]):
            # Parameters outside the model have only their places, as in any strict load.
            places = [n if not own[n] and not saved[n] else e for n, e in enumerate(places)]
        is_whole = places == list(range(len(saved))) and not any(map(self._is_unloaded, own))
        if not is_whole and not _has_state_by_parameter(optimizer, self._saved[name]):
            self._note(_AFRESH, f"{name} (its state cannot be split by parameter)")
            return []
        return places

    def _unnamed_places(self, name: str) -> Places:
        optimizer, count, match = self._objects[name], len(self._names[name]), self._match
        sizes, saved_sizes = _sizes(self._own[name]), _sizes(self._saved[name])
        if isinstance(optimizer, SparseOptimizer):
            if len(saved_sizes) == len(sizes) == 1:  # only the group's settings are at stake
                return [0] * count
            self._note(_NO_SETTINGS, f"{name} ({_UNNAMED})")
            return []
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        everything = list(self._model.parameters())
        has_all = len(sizes) == 1 and list(map(id, weights)) == list(map(id, everything))
        if (
            match.has_same_order
            and sizes == saved_sizes
            and (has_all or match.is_strict)
            and _has_state_by_parameter(optimizer, self._saved[name])
            and self._has_fitting_shapes(name)
        ):
            return list(range(count))
        self._note(_AFRESH, f"{name} ({_UNNAMED})")
        return []

    def _has_fitting_shapes(self, name: str) -> bool:
        """If not, the old optimizer had its parameters in another order."""
        saved, match = self._saved[name], self._match
        return all(
            each.shape == match.weights[key].shape
            for number, keys in zip(_numbers(saved), self._names[name], strict=True)
            for key in match.loaded.intersection(keys)
            for _, each in _entries(saved["state"].get(number))
            if _may_be_weights(each)
        )

    def _is_anchor(self, keys: list[str]) -> bool:
        """A table module's empty parameter, which is in no state dict."""
        return bool(keys) and keys[0] not in self._match.own["model"]

    def _is_unloaded(self, keys: list[str]) -> bool:
        return bool(keys) and not self._is_anchor(keys) and self._match.loaded.isdisjoint(keys)

    def _origins(self, name: str, places: Places) -> Places:
        """For each group, the saved one whose settings it takes."""
        saved = self._saved[name]["param_groups"]
        group_at = [number for number, group in enumerate(saved) for _ in group["params"]]
        origins: Places = []
        for number, size in enumerate(_sizes(self._own[name])):
            found = {group_at[place] for place in places[:size] if place is not None}
            if not size and number < len(saved) and not saved[number]["params"]:
                found = {number}
            origins.append(found.pop() if len(found) == 1 else None)
            places = places[size:]
        return origins

    def _groups(self, name: str, origins: Places, is_unscheduled: bool) -> list[State]:
        groups = list(self._own[name]["param_groups"])
        for number, origin in enumerate(origins):
            if origin is None or is_unscheduled:
                self._note(_NO_SETTINGS, f"group {number} of {name}")
            else:
                saved = self._saved[name]["param_groups"][origin]
                settings = {key: each for key, each in saved.items() if key not in _MEMBERS}
                members = {key: each for key, each in groups[number].items() if key in _MEMBERS}
                groups[number] = copy.deepcopy(settings) | members
        return groups

    def _state(self, name: str, places: Places) -> dict[Any, Any]:
        own, saved = self._own[name], self._saved[name]
        saved_numbers, used = _numbers(saved), set()
        state = {key: each for key, each in saved["state"].items() if not isinstance(key, int)}
        for number, place, keys in zip(_numbers(own), places, self._names[name], strict=True):
            if place is None or self._is_unloaded(keys):
                if number in own["state"]:  # Adagrad makes its state in advance
                    state[number] = own["state"][number]
                if not self._is_unloaded(keys) and not self._is_anchor(keys):
                    label = keys[0] if keys else f"parameter {number}, outside the model,"
                    self._note(_NO_STATE, f"{label} in {name}")
            elif (entry := saved["state"].get(saved_numbers[place])) is not None:
                # Weights that were tied must not go on sharing their state.
                state[number] = copy.deepcopy(entry) if place in used else entry
                used.add(place)
        return state

    def _fits(self, name: str, steered: list[str], origins: Mapping[str, Places]) -> bool:
        """Whether an object that is no optimizer can take its saved state as it is."""
        optimizer = getattr(self._objects[name], "optimizer", None)
        entries = list(_entries(self._saved[name]))
        if self._is_changed and any(_may_be_weights(each) for _, each in entries):
            self._note(_AFRESH, f"{name} (its tensors may belong to the old model)")
            return False
        if not isinstance(optimizer, Optimizer):
            return True
        # A scheduler lists its rates in the order of the groups.
        counts = {len(each) for key, each in entries if key in ("base_lrs", "min_lrs")}
        before = self._saved_scheduled.get(name) or [e for e in self._saved if e in steered]
        if (
            counts <= {len(optimizer.param_groups)}
            and steered in ([], before)
            and all(origins.get(e) == list(range(len(_sizes(self._saved[e])))) for e in steered)
        ):
            return True
        self._note(_AFRESH, f"{name} (its optimizer's groups are not the saved ones)")
        return False


def _sizes(state: State) -> list[int]:
    return [len(group["params"]) for group in state["param_groups"]]


def _numbers(state: State) -> list[int]:
    return [number for group in state["param_groups"] for number in group["params"]]


def _has_state_by_parameter(optimizer: Optimizer, saved: State) -> bool:
    numbers = set(_numbers(saved))
    is_plain = saved.keys() == {"state", "param_groups"} and saved["state"].keys() <= numbers
    # LBFGS keeps the history of all parameters under the first.
    return is_plain and not isinstance(optimizer, torch.optim.LBFGS)


def _may_be_weights(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 0


def _entries(tree: Any, key: Any = None) -> Iterator[tuple[Any, Any]]:
    """Every value at any depth, with its key."""
    yield key, tree
    if isinstance(tree, (Mapping, list, tuple)):
        for inner, each in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _entries(each, inner)
