"""What one rank holds outside the tables: dense weights, optimizers and random generators."""

import copy
import random
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from ...comm.job import is_launched
from ...core.errors import InvalidArgumentError
from ...core.torch_private.training import metadata_of, uncompiled, with_metadata
from ..distributed.membership import job_of_all_ranks
from ..distributed.sharded_tensors import is_sharded, shard_like, shard_state
from ..distributed.shared_tables import settle_tables
from ..nn.collection import FeatureModule
from ..nn.embedding import OneTableModule
from ..nn.state_dicts import tables_left_out
from ..nn.table_module import TableModule, tables_in
from ..optim.base import SparseOptimizer
from ..optim.combined import members_of
from ..table import Table

MoreTables: TypeAlias = Mapping[str, Table] | Iterable[Table]

# Starts the key of a table outside the model, which a load need not ask for.
OUTSIDE = "@"


State = dict[str, Any]


class RankState:
    def __init__(self, model: torch.nn.Module, optimizers: Any) -> None:
        self.model = _unwrapped(model)
        self.optimizers = _by_name(optimizers)

    def read(self) -> State:
        """Shares the tensors that are in use."""
        with tables_left_out():
            weights = self.model.state_dict()
        optimizers = {
            name: each._settings_dict() if isinstance(each, SparseOptimizer) else each.state_dict()
            for name, each in self.optimizers.items()
        }
        return {
            "model": weights,
            "module_versions": metadata_of(weights),
            "optimizers": optimizers,
            "random": _random_state(),
        }

    def scheduled(self) -> dict[str, list[str]]:
        """For each scheduler, the names of its optimizer or of that one's members."""
        names = {id(each): name for name, each in self.optimizers.items()}
        return {
            name: [names[id(e)] for e in members_of([each.optimizer]) if id(e) in names]
            for name, each in self.optimizers.items()
            if hasattr(each, "optimizer")
        }

    @torch.inference_mode(False)
    def backup(self) -> State:
        state = self.read()
        is_lazy = torch.nn.parameter.is_lazy
        state["model"] = {key: each for key, each in state["model"].items() if not is_lazy(each)}
        return copy.deepcopy(state)

    def check(self, saved: State) -> None:
        """Raises a ValueError that says how the saved state differs."""
        ours, theirs = self.read()["model"], saved["model"]
        if missing := [key for key in ours if key not in theirs]:
            raise ValueError(f"it lacks {missing!r:.300}")
        if surplus := [key for key in theirs if key not in ours]:
            raise ValueError(f"it has {surplus!r:.300}, which the model lacks")
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        for key, value in ours.items():
            # A module may resize its buffers as it loads them, but not its parameters.
            is_fixed = key in parameters and not torch.nn.parameter.is_lazy(value)
            if is_fixed and (shape := getattr(theirs[key], "shape", ())) != value.shape:
                raise ValueError(
                    f"it has {key} with shape {list(shape)}, and the model's is {list(value.shape)}"
                )
        for name, optimizer in self.optimizers.items():
            if name not in saved["optimizers"]:
                raise ValueError(
                    f"it has no {name}, only {list(saved['optimizers'])}; leave that one out to "
                    "start it afresh"
                )
            if isinstance(optimizer, torch.optim.Optimizer):
                _check_optimizer(name, optimizer, saved["optimizers"][name])

    def write(self, state: State) -> None:
        with tables_left_out():
            own = self.model.state_dict()
            given = {key: shard_like(each, own.get(key)) for key, each in state["model"].items()}
            weights = with_metadata(given, state["module_versions"])
            self.model.load_state_dict(weights, strict=False)
        for name, each in self.optimizers.items():
            if name not in state["optimizers"]:
                continue
            load = (
                each._load_settings if isinstance(each, SparseOptimizer) else each.load_state_dict
            )
            with torch.inference_mode(False):  # or training could not update what it keeps
                load(state["optimizers"][name])
                if isinstance(each, torch.optim.Optimizer):
                    shard_state(each)
        if state["random"] is not None:
            _set_random_state(state["random"])


def _check_optimizer(name: str, optimizer: torch.optim.Optimizer, saved: State) -> None:
    found = [len(group["params"]) for group in saved["param_groups"]]
    wanted = [len(group["params"]) for group in optimizer.param_groups]
    if found != wanted:
        raise ValueError(f"its {name} has groups of the sizes {found}, and this one of {wanted}")


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """So that a checkpoint fits the model with or without DDP and `torch.compile`."""
    if isinstance(model, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)):
        return _unwrapped(model.module)
    inner = uncompiled(model)
    return model if inner is None else _unwrapped(inner)


def _by_name(optimizers: Any) -> dict[str, Any]:
    """Named by class, and among those of one class by order, so that any may be left out."""
    is_one = hasattr(optimizers, "state_dict") or not isinstance(optimizers, Iterable)
    named: dict[str, Any] = {}
    counts: Counter[str] = Counter()
    for each in members_of([optimizers] if is_one else optimizers):
        kind = type(each).__name__
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise InvalidArgumentError(
                "optimizers must be a list of optimizers, schedulers or other objects with "
                f"state_dict and load_state_dict, and one is a {kind}"
            )
        counts[kind] += 1
        named[kind if counts[kind] == 1 else f"{kind}#{counts[kind]}"] = each
    return named


def _random_state() -> State:
    version, words, gauss = random.getstate()
    return {
        "python": [version, np.array(words, np.uint32), gauss],
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def _set_random_state(state: State) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


def named_tables(more: MoreTables) -> list[tuple[str, Table]]:
    """Each under the key that it has if it is outside the model."""
    listed = list(more) if isinstance(more, Iterable) else [more]
    named = list(more.items()) if isinstance(more, Mapping) else [(None, each) for each in listed]
    found = []
    for name, table in named:
        if not isinstance(table, Table):
            raise InvalidArgumentError(f"tables must hold only Tables, got {table!r:.100}")
        found.append((f"{OUTSIDE}{table.name if name is None else name}", table))
    return found


def tables_by_key(state: RankState, more: Iterable[tuple[str, Table]]) -> dict[str, Table]:
    keys = {table: use.path for table, use in tables_in(state.model).items()}
    if isinstance(state.model, OneTableModule):
        keys[state.model.table] = "table"
    named = list(more)
    for optimizer in state.optimizers.values():
        if isinstance(optimizer, SparseOptimizer):
            named += named_tables(optimizer._all_tables())
    for key, table in named:
        keys.setdefault(table, key)
    tables: dict[str, Table] = {}
    for table, key in keys.items():
        if tables.setdefault(key, table) is not table:
            raise InvalidArgumentError(
                f"two tables would be saved as {key!r}; put their modules into the model, or name "
                "them with tables={'name': table}"
            )
    settle_tables(keys)
    return tables


def other_paths(model: torch.nn.Module, tables: Mapping[str, Table]) -> dict[str, list[str]]:
    """For the key of each table that modules or features share, the paths of the other sharers."""
    keys = {table: key for key, table in tables.items()}
    others: dict[str, list[str]] = {}
    for start, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, FeatureModule):
            own = {f"tables.{name}": table for name, table in module.tables.items()}
        else:
            own = dict(module._tables_by_prefix()) if isinstance(module, TableModule) else {}
        for end, table in own.items():
            if (path := f"{start}.{end}".strip(".")) and path != keys[table]:
                others.setdefault(keys[table], []).append(path)
    return others


def trained_names(
    state: RankState, tables: Mapping[str, Table], weights: Collection[str]
) -> dict[str, list[list[str]]]:
    """For each optimizer, the names of each of its parameters or tables.

    Tied weights have several. A parameter that is not among the model's `weights` has none.
    """
    modules = state.model.modules()
    anchors = {id(each.anchor) for each in modules if isinstance(each, TableModule)}
    names = {id(table): [key] for key, table in tables.items()}
    for key, weight in state.model.named_parameters(remove_duplicate=False):
        if key in weights or id(weight) in anchors:
            names.setdefault(id(weight), []).append(key)
    return {
        name: [names.get(id(trained), []) for trained in _trained_by(each)]
        for name, each in state.optimizers.items()
        if isinstance(each, torch.optim.Optimizer)
    }


def _trained_by(optimizer: torch.optim.Optimizer) -> Iterable[object]:
    if isinstance(optimizer, SparseOptimizer):
        return optimizer._all_tables()
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def join_if_collective(model: torch.nn.Module) -> None:
    """Ranks of a process group may each save and load a model of their own, until they join."""
    is_module = isinstance(model, torch.nn.Module)
    if is_launched() or (is_module and any(map(is_sharded, model.parameters()))):
        job_of_all_ranks()
