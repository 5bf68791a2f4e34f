"""Pairs a checkpoint's weights and tables with those of a model that may have changed."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, TypedDict

import torch

from ..table import Table
from .rank_state import OUTSIDE, RankState, State, other_paths
from .renaming import Rename, Renaming
from .ties import have_one_value, tied_weights

MISSING, LEFT_OVER, OTHER_SHAPE = "missing", "left over", "of another shape"
_MOVED = "features in new places, which matters to layers that read them by position"


class TableOutline(TypedDict):
    """What every rank must know of a saved table."""

    paths: list[str]
    dim: int
    count: bool


class Match:
    """Raises a ValueError if it is not clear what goes where.

    Attributes:
        sources: For the key of each table to load, its key in the checkpoint.
        loaded: The keys of the dense weights that the checkpoint gives.
        weights, module_versions: The model's state dict as it is to be.
        has_same_order: Both sides have the same modules and dense weights in the same order.
        differences: The names of all that does not fit, by the way in which it does not.
    """

    def __init__(
        self,
        state: RankState,
        tables: Mapping[str, Table],
        asked_for: Mapping[str, Table],
        saved: State,
        saved_tables: Mapping[str, TableOutline],
        rename: Rename,
        strict: bool,
    ) -> None:
        """`asked_for` has the caller's `tables`, by the keys that they have outside a model."""
        self.own, self.is_strict, self.is_renamed = state.read(), strict, bool(rename)
        self.differences: dict[str, list[str]] = defaultdict(list)
        others = other_paths(state.model, tables)
        paths = {key: [key, *others.get(key, [])] for key in tables}
        owners = {path: key for key, each in saved_tables.items() for path in each["paths"]}
        own_paths = [*self.own["model"], *(path for each in paths.values() for path in each)]
        features = _feature_names(owners, saved["module_versions"])
        saved_paths = [*saved["model"], *owners]
        self.renaming = Renaming(rename, saved_paths, dict.fromkeys(own_paths), features)
        owners = self.renaming.of_keys(owners)
        for key, table in tables.items():
            outside = [e for e in asked_for if asked_for[e] is table and e not in tables]
            _refuse_joined_tables([*paths[key], *outside], owners)
        if strict and not rename:
            self.sources = {key: key for key in tables}
            for key in filter(saved_tables.__contains__, tables):
                self._match_counts(key, tables[key], saved_tables[key])
        else:
            self.sources = self._match_tables(tables, paths, saved_tables, owners)
        self._match_weights(state.model, saved["model"])
        self._match_modules(saved["module_versions"])
        self.has_same_order = all(
            list(map(self.renaming, saved[part])) == list(self.own[part])
            for part in ("model", "module_versions")
        )

    def describe(self) -> str:
        return "; ".join(f"{way}: {', '.join(names)}" for way, names in self.differences.items())

    def _match_tables(
        self,
        tables: Mapping[str, Table],
        paths: Mapping[str, list[str]],
        saved: Mapping[str, TableOutline],
        owners: Mapping[str, str],
    ) -> dict[str, str]:
        sources, met = {}, set()
        for key, table in tables.items():
            found = {owners[path]: path for path in paths[key] if path in owners}
            source = next(iter(found), None)
            if source is None or (self.is_strict and source in met):
                self.differences[MISSING].append(key)
                continue
            met.add(source)
            if (dim := saved[source]["dim"]) != table.dim:
                self.differences[OTHER_SHAPE].append(f"{key} (dim {dim}, now {table.dim})")
                continue
            own = [path for path in saved[source]["paths"] if path in paths[key]]
            if dropped := [path for path in own if self.renaming(path) is None]:
                raise ValueError(
                    f"rename leaves out {dropped}, but its table is also {found[source]!r}; rename "
                    f"all of {own} to None, or none of them"
                )
            sources[key] = source
            self._match_counts(key, table, saved[source])
        for source in dict.fromkeys(owners.values()):
            if source not in met and not source.startswith(OUTSIDE):
                kept = (path for path in saved[source]["paths"] if self.renaming(path) is not None)
                self._leave_over(next(kept))
        return sources

    def _leave_over(self, old: str) -> None:
        new = self.renaming(old)
        self.differences[LEFT_OVER].append(old if new == old else f"{old} (renamed to {new})")

    def _match_counts(self, key: str, table: Table, saved: TableOutline) -> None:
        if (counts := table._handle.buffer.is_counted) != saved["count"]:
            self.differences[MISSING if counts else LEFT_OVER].append(f"the counts of {key}")

    def _match_weights(self, model: torch.nn.Module, saved: State) -> None:
        own, is_lazy = self.own["model"], torch.nn.parameter.is_lazy
        olds = self.renaming.of_keys({key: key for key in saved})
        fixed = {key for key, _ in model.named_parameters(remove_duplicate=False)}
        # Some modules resize their buffers as they load them, but most would refuse.
        if not self.is_strict:
            fixed |= {key for key, _ in model.named_buffers(remove_duplicate=False)}
        ties, given = tied_weights(model), {}
        found = set(olds).union(*(group for group in ties if any(key in olds for key in group)))
        for key, value in own.items():
            if key not in found:
                self.differences[MISSING].append(key)
            if key not in olds:
                continue
            shape = getattr(saved[olds[key]], "shape", ())
            if key in fixed and not is_lazy(value) and shape != value.shape:
                shapes = f"{list(shape)}, now {list(value.shape)}"
                self.differences[OTHER_SHAPE].append(f"{key} ({shapes})")
            else:
                given[key] = saved[olds[key]]
        for key in olds:
            if key not in own:
                self._leave_over(olds[key])
        for group in ties:
            if not have_one_value(group, given):
                raise ValueError(
                    f"{[olds[key] for key in group if key in given]} are tied in the model, but "
                    "were saved with different values; rename all but one of them to None"
                )
        self.loaded = set(given)
        # A module's loading hooks may count on all of its keys.
        self.weights = {key: each for key, each in own.items() if not is_lazy(each)} | given

    def _match_modules(self, saved: Mapping[str, dict[str, Any]]) -> None:
        own = self.own["module_versions"]
        self.module_versions = dict(own)
        # The renamed ones last, since they may take the place of others.
        for old in sorted(saved, key=lambda path: self.renaming(path) != path):
            if (new := self.renaming(old)) not in own:
                continue
            notes = self.module_versions[new] = dict(saved[old])
            if "features" in notes and "features" in own[new]:
                self._match_features(old, str(new), notes, own[new]["features"])

    def _match_features(self, old: str, new: str, notes: dict[str, Any], own: list[str]) -> None:
        """A collection warns of moved features by itself, which would be a second warning."""
        before, after = _features_of(old), _features_of(new)
        saved = [(self.renaming(before + e) or "").removeprefix(after) for e in notes["features"]]
        notes["features"] = saved if self.is_strict else own
        for place, name in enumerate(own):
            if not self.is_strict and name in saved and saved.index(name) != place:
                self.differences[_MOVED].append(after + name)


def _features_of(module: str) -> str:
    """The start of the paths of a module's features."""
    return f"{module}.tables.".removeprefix(".")


def _feature_names(tables: Collection[str], modules: Collection[str]) -> dict[str, str]:
    """By the paths of those tables that belong to features."""
    # A model may also have a submodule that is called `tables`.
    starts = [start for start in map(_features_of, modules) if start[:-1] not in modules]
    return {e: e.removeprefix(start) for start in starts for e in tables if e.startswith(start)}


def _refuse_joined_tables(sharers: list[str], owners: Mapping[str, str]) -> None:
    found = {owners[path]: path for path in sharers if path in owners}
    if len(found) > 1:
        raise ValueError(
            f"{list(found.values())} share a table in the model, but were saved with "
            "different ones; rename all but one of them to None"
        )
