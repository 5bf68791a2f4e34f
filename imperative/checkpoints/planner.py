"""`LoadPlanner`: tables in `torch.distributed.checkpoint`."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

Path = tuple[str | int, ...]

# The entries whose length is a table's number of rows, and the entry that they come with.
_SIZED = {"seed": ("ids", "rows"), "steps": ("ids", "values")}
# Only the state dicts of our optimizers have one of these.
_OPTIMIZER_KEYS = {"optimizer", "optimizers"}


class LoadPlanner:
    """Lets `torch.distributed.checkpoint.load` fill tables whose saved size is not their present.

    It also loads the state that a sparse or combined optimizer does not have before its first step.

    Args:
        *args, **kwargs: Those of torch's `DefaultLoadPlanner`, of which every instance is one.

    Example:
        >>> import torch.distributed.checkpoint as dcp
        >>> saved, fresh = sl.Embedding(2), sl.Embedding(2)
        >>> saved.table.put([7], [[1.0, 2.0]])
        >>> _ = dcp.save({"model": saved}, checkpoint_id="run")
        >>> dcp.load({"model": fresh}, checkpoint_id="run", planner=sl.LoadPlanner())
        >>> len(fresh.table)
        1
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(_with_torchs_base(cls))  # type: ignore[arg-type]

    def set_up_planner(
        self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        """Make room in `state_dict` for what was saved. torch calls this.

        Args:
            state_dict, metadata, is_coordinator: As in torch.
        """
        saved = metadata.state_dict_metadata
        for path, entries in _dicts_in(state_dict, ()):
            _resize_tables(path, entries, saved)
            if {"state", "param_groups"} <= entries.keys() and _OPTIMIZER_KEYS & entries.keys():
                _add_state((*path, "state"), entries["state"], metadata)
        super().set_up_planner(state_dict, metadata, is_coordinator)  # type: ignore[misc]


@functools.cache
def _with_torchs_base(kind: type) -> type:
    """That base takes a second to import, which programs without it should not pay."""
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

    if issubclass(kind, DefaultLoadPlanner):
        return kind
    return type(kind.__name__, (kind, DefaultLoadPlanner), {})


def _dicts_in(tree: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, Mapping):
        yield path, tree
        for key, each in tree.items():
            yield from _dicts_in(each, (*path, str(key)))
    elif isinstance(tree, list):
        for number, each in enumerate(tree):
            yield from _dicts_in(each, (*path, number))


def _empty_like(saved: Any) -> torch.Tensor:
    return torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")


def _resize_tables(path: Path, entries: dict[Any, Any], saved: Mapping[str, Any]) -> None:
    for last, names in _SIZED.items():
        prefixes = [key.removesuffix(last) for key in map(str, entries) if key.endswith(last)]
        for keys in ([prefix + name for name in names] for prefix in prefixes):
            if all(isinstance(entries.get(key), torch.Tensor) for key in keys):
                for key in [*keys, keys[0].removesuffix("ids") + "counts"]:
                    found: Any = saved.get(".".join(map(str, (*path, key))))
                    if (
                        key in entries
                        and hasattr(found, "size")
                        and found.size != entries[key].shape
                    ):
                        entries[key] = _empty_like(found)


def _add_state(path: Path, state: dict[Any, Any], metadata: Any) -> None:
    """torch loads only the entries that exist, and says nothing of the others."""
    for name, where in (metadata.planner_data or {}).items():
        if tuple(where[:-2]) == path:
            saved = metadata.state_dict_metadata[name]
            own = state.setdefault(int(where[-2]), {})
            if where[-1] not in own:
                own[where[-1]] = _empty_like(saved) if hasattr(saved, "size") else None
