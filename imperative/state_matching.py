"""Decides which table each entry of a sparse optimizer's state dict belongs to.

A table's name is its path in the model, or `@` and its own name if it was given without a model.
State dicts of the first format have no names. Where names say nothing, entries go by position, and
their ids are held against those of the model's state dict, whichever of the two is loaded first.
"""

import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from ..core.errors import InvalidArgumentError
from .table import Table

ParamGroup: TypeAlias = dict[str, Any]

# The key of a saved group under which torch's own optimizers keep names too.
NAMES = "param_names"
NO_PATH = "@"
_MIXER = 0x2545F4914F6CDD1D

_Fingerprint = tuple[int, int]


class _Load(NamedTuple):
    steps: int  # the table's at that time; with more, the load is long past
    ids: _Fingerprint | None  # None if the state dict lacked the table


# One half of a load, for as long as the other half may follow.
_row_loads: "weakref.WeakKeyDictionary[Table, _Load]" = weakref.WeakKeyDictionary()
_loads_by_position: "weakref.WeakKeyDictionary[Table, _Load]" = weakref.WeakKeyDictionary()


def saved_names(groups: Sequence[ParamGroup]) -> list[str]:
    names = [name for group in groups for name in group.get(NAMES, [""] * len(group["params"]))]
    if len(names) != sum(len(group["params"]) for group in groups):
        raise InvalidArgumentError(f"each saved group's {NAMES!r} must name each of its 'params'")
    return names


def match_groups(
    saved: Sequence[ParamGroup],
    own: Iterable[tuple[ParamGroup, Sequence[Table]]],
    places: Mapping[Table, int],
    keys: Sequence[str],
) -> list[ParamGroup]:
    """Each group with the settings that its tables were saved with, which must agree in `keys`."""
    by_place = [group for group in saved for _ in group["params"]]
    groups = []
    for group, tables in own:
        first, *others = [by_place[places[table]] for table in tables if table in places] or [group]
        if differing := [key for key in keys for other in others if other[key] != first[key]]:
            raise InvalidArgumentError(
                f"the tables {[table.name for table in tables]!r:.300} are in one group, but were "
                f"saved with different values of {differing[0]!r}; group them as they were"
            )
        settings = {key: value for key, value in first.items() if key != NAMES}
        groups.append({**settings, "params": list(range(len(tables)))})
    return groups


def match_names(saved: Sequence[str], own: Sequence[str]) -> dict[int, int]:
    """The place in `saved` of each place in `own` that has one. Equal names pair in order."""
    saved, own = _unwrapped(saved), _unwrapped(own)
    # An optimizer may have been given the whole model, a part of it, or the tables themselves.
    return _equal_names(saved, own) or _equal_names(_without_parent(saved), _without_parent(own))


def match_tables(
    saved: Sequence[str], ids: Mapping[int, torch.Tensor], own: Mapping[Table, str], aligned: bool
) -> dict[Table, int]:
    """Each table's place in `saved`. `ids` has the saved ids by place, for entries with state.

    `aligned` says that both sides have groups of the same sizes.
    """
    tables, names = list(own), list(own.values())
    places = match_names(saved, names)
    if not places and aligned and _lacks_path(*saved, *names):
        places = {place: place for place in range(len(names))}
    loaded = {table: load.ids for table in tables if (load := _current(_row_loads, table))}
    for place in range(len(names) if aligned else 0):
        # A table under a new name shows what it is by having been loaded with the same ids.
        is_free = place not in places and place not in places.values()
        if (
            is_free
            and len(ids.get(place, ()))
            and _fingerprint(ids[place]) == loaded.get(tables[place])
        ):
            places[place] = place
    if not places:
        raise InvalidArgumentError(
            f"the state dict has the tables {list(saved)!r:.300}, and this optimizer has "
            f"{names!r:.300}. If they were only renamed, change the 'param_names' in its "
            "'param_groups'"
            if all(saved)
            else f"the state dict names no tables, so it fits only an optimizer with the same "
            f"{len(saved)} tables in the same groups; load it into such a one, and save it again"
        )
    guessed = {
        tables[place]: ids[other]
        for place, other in places.items()
        if len(tables) > 1 and len(ids.get(other, ()))
        if saved.count(saved[other]) > 1 or _lacks_path(saved[other], names[place])
    }
    for table, its_ids in guessed.items():
        _check_guess(table, own[table], its_ids, loaded)
    _warn_of_unmatched(saved, names, places)
    for table in tables:
        _row_loads.pop(table, None)
        _loads_by_position.pop(table, None)
        if table in guessed and table not in loaded:
            _loads_by_position[table] = _Load(_steps(table), _fingerprint(guessed[table]))
    return {tables[place]: other for place, other in places.items()}


def note_row_load(table: Table, ids: torch.Tensor | None) -> None:
    """A model's state dict has brought these ids, or with None has lacked the table."""
    fingerprint = None if ids is None else _fingerprint(ids)
    earlier = _current(_loads_by_position, table)
    _loads_by_position.pop(table, None)
    _row_loads[table] = _Load(_steps(table), fingerprint)
    if earlier and earlier.ids != fingerprint:
        warnings.warn(
            f"table {table.name!r} got optimizer state by its position alone, and that state is "
            "for other ids than the model's state dict has. If tables were added, dropped or "
            "moved, it is another table's: load both state dicts into a model with the old "
            "tables, and save them again",
            RuntimeWarning,
            stacklevel=2,
        )


def _warn_of_unmatched(saved: Sequence[str], own: Sequence[str], places: dict[int, int]) -> None:
    used = set(places.values())
    missing = [name for place, name in enumerate(own) if place not in places]
    unused = [name for place, name in enumerate(saved) if place not in used]
    if missing or unused:
        warnings.warn(
            "the sparse optimizer's state dict fits only in part. Tables that keep the state they "
            f"have: {missing!r:.300}; saved tables that were left out: {unused!r:.300}",
            RuntimeWarning,
            stacklevel=4,
        )


def _check_guess(
    table: Table, name: str, ids: torch.Tensor, loaded: Mapping[Table, _Fingerprint | None]
) -> None:
    if table not in loaded or (fingerprint := _fingerprint(ids)) == loaded[table]:
        return
    if fingerprint in loaded.values() or not table.contains(ids).all():
        raise InvalidArgumentError(
            f"the state dict does not name its tables, and the state in the place of {name!r} is "
            "for other ids than the model's state dict gave that table. If tables were added, "
            "dropped or moved, load both state dicts into a model with the old tables, and save "
            "them again"
        )


def _lacks_path(*names: str) -> bool:
    return any(not name or name.startswith(NO_PATH) for name in names)


def _current(loads: Mapping[Table, _Load], table: Table) -> _Load | None:
    load = loads.get(table)
    return load if load and load.steps == _steps(table) else None


def _steps(table: Table) -> int:
    return int(table.stats()["steps"])


def _fingerprint(ids: torch.Tensor) -> _Fingerprint:
    """Equal for equal ids in any order."""
    mixed = ids * _MIXER
    return len(ids), int(mixed.bitwise_xor_(mixed >> 32).mul_(_MIXER).sum())


def _equal_names(saved: Sequence[str], own: Sequence[str]) -> dict[int, int]:
    def places_by_name(names: Sequence[str]) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            places.setdefault(name, []).append(place)
        return places

    theirs = places_by_name(saved)
    return {
        place: other
        for name, places in places_by_name(own).items()
        if name and len(places) == len(theirs.get(name, ()))
        for place, other in zip(places, theirs[name], strict=True)
    }


def _unwrapped(names: Sequence[str]) -> list[str]:
    """Without the steps that DDP and `torch.compile` add to a path."""
    return [name.replace("_orig_mod.", "").removeprefix("module.") for name in names]


def _without_parent(names: Sequence[str]) -> list[str]:
    paths = [name.removeprefix(NO_PATH).split(".") for name in names]
    while all(len(path) > 1 and path[0] == paths[0][0] for path in paths) and paths:
        paths = [path[1:] for path in paths]
    return [".".join(path) for path in paths]
