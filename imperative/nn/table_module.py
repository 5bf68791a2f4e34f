"""The base of modules that look up tables."""

import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from ...core.checks import check_choice, check_int, check_word
from ...core.dispatch import apply, is_recording
from ...core.errors import InvalidArgumentError, PeerLostError, TraceError
from ...core.limits import MAX_DIM
from ...core.op_def import OpDef
from ...core.torch_private.autograd import is_vmapped
from ...core.torch_private.training import ModuleWithOwnKeys, metadata_of
from ...ops import PooledLookup
from ...ops.embedding.features import FeatureLookups
from ...store.kernels.bags import MODES
from ..distributed.shared_tables import change_together
from ..gradients.anchors import adopt, tables_of
from ..store import current_store
from ..table import Table, draw_seed, references
from .copies import AveragingWatch
from .state_dicts import KEYS, empty_table, load_tables, save_tables

_NOT_COPIED = ("_linked", "_watch", "_is_averaged")


class _KeptOps(dict[type[OpDef], tuple[Any, OpDef]]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle gets none, however the module is copied: its tables are other ones."""
        return tuple, ()


class Lookup(NamedTuple):
    feature: str
    mode: str
    padding_id: int | None
    bags: list[torch.Tensor]


class TableModule(ModuleWithOwnKeys):
    """Its one parameter, `anchor`, is empty and stands for the tables. Autograd reaches them
    through it, freezing it freezes them, its `.grad` is theirs, and its dtype is the output's."""

    _own_keys = (*KEYS, "tables")
    # The anchor that it has last linked to its tables. torch may put another in its place.
    _linked: torch.Tensor | None = None
    # Those that it has made, by prefix, each with whether its seed was drawn. None in old pickles.
    _made: dict[str, bool] | None = None
    _watch: AveragingWatch | None = None
    _is_averaged = False

    def __init__(self, device: Any) -> None:
        super().__init__()
        self.anchor = torch.nn.Parameter(torch.empty(0, device=device))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (*KEYS, "weight") and isinstance(value, torch.Tensor) and self._is_built_in():
            raise InvalidArgumentError(
                f"a table's rows are no tensor, so {name!r} cannot be assigned, tied or swapped in "
                "by functional_call. Use load_state_dict, table.put or the argument table="
            )
        self.__dict__.pop("_kept_ops", None)  # they would keep a replaced table alive
        super().__setattr__(name, value)
        if name in ("table", "_tables") or (name == "anchor" and self._linked is not None):
            self._link_anchor()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: each for name, each in state.items() if name not in _NOT_COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._link_anchor()

    def _is_built_in(self) -> bool:
        """A subclass may have attributes of any name."""
        return type(self).__module__ == __name__.partition(".")[0]

    def _link_anchor(self) -> None:
        vars(self)["_linked"] = self.anchor
        adopt(self.anchor, self._tables_by_prefix().values())
        vars(self)["_watch"] = watch = self._watch or AveragingWatch(self)
        watch.restart()

    _after_conversion = _link_anchor

    def _meet(self, anchor: torch.Tensor) -> None:
        """Another tensor has been swapped in for the anchor, and tables do not come with it."""
        theirs, own = tables_of(anchor), (*self._tables_by_prefix().values(),)
        if theirs not in ((), own) or (not theirs and is_vmapped(anchor)):
            raise InvalidArgumentError(
                "this module has been given another module's anchor, as by functional_call, but "
                "tables do not come with the parameters; call that other module"
            )
        if isinstance(anchor, torch.nn.Parameter):
            adopt(anchor, own)
        else:
            warnings.warn(
                "this module's parameters have been swapped for plain tensors, as by "
                "functional_call or the first FSDP. It still looks up its own present rows, and "
                "their gradients are out of reach of the model's zero_grad and of clipping",
                RuntimeWarning,
                stacklevel=1,
            )

    def __prepare_scriptable__(self) -> NoReturn:
        raise TraceError("torch.jit.script cannot take tables; use sl.trace or sl.export")

    def reset_parameters(self) -> None:
        """Empty the tables that this module has made, unless by `from_pretrained`.

        They get new seeds, unless it was given one. In a job, every rank calls this once the tables
        are shared.
        """
        tables = self._tables_by_prefix()
        made = self._made
        if made is None:
            made = {prefix: True for prefix, each in tables.items() if each._handle.is_private}
        for prefix, table in tables.items():
            if prefix in made:
                seed = draw_seed() if made[prefix] else table.seed
                change_together([table], functools.partial(empty_table, table, seed))

    def _tables_by_prefix(self) -> Mapping[str, Table]:
        """Each distinct table, under the prefix of its keys in this module's state dict."""
        raise NotImplementedError

    def _ids_in(self, given: Any) -> Iterable[tuple[Table, torch.Tensor]]:
        """The ids that a call with this input would look up, by feature."""
        raise NotImplementedError

    def _arguments_in(self, given: Any) -> Sequence[Any]:
        """Those of `forward`, from what `prefetch` takes to be the module's input."""
        return (given,)

    def _live_anchor(self, is_compiling: bool) -> torch.Tensor:
        if (self._is_averaged or not is_compiling) and self._watch is not None:
            self._watch.check()
        anchor = self.anchor
        if not is_compiling:
            if anchor is not self._linked and not is_recording():
                self._meet(anchor)
            if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
                raise TraceError("torch.jit.trace would freeze this lookup's result; use sl.trace")
        return anchor

    def _pool(
        self, features: Iterable[Any], mode: str, padding_id: int | None, *bags: torch.Tensor
    ) -> torch.Tensor:
        """[batch, features, dim], for features of one dim."""
        is_compiling = torch.compiler.is_compiling()
        anchor, tables = self._live_anchor(is_compiling), self._tables_of(features)
        frozen = not anchor.requires_grad
        weights_grad = _has_learned_weights(bags)
        distinct_rows = weights_grad
        trains = self.training and not frozen and torch.is_grad_enabled()
        settings = (mode, padding_id, frozen, weights_grad, distinct_rows, trains)
        pooled: torch.Tensor
        if is_compiling and torch.compiler.is_dynamo_compiling():
            keys = [table._handle.key for table in tables]
            pooled = torch.ops.sparseloom.pooled_lookup(anchor, list(bags), keys, *settings)[0]
        elif anchor.is_meta:
            pooled = _on_meta(
                anchor, PooledLookup(references(tables), *settings).pooled_shape(bags)
            )
        else:
            pooled = apply(self._op(PooledLookup, tables, *settings), anchor, *bags)[0]
        return pooled if anchor.dtype == torch.float32 else pooled.to(anchor.dtype)

    def _look_up_each(self, lookups: Sequence[Lookup]) -> list[torch.Tensor]:
        """In one call, except for a feature whose weights need a gradient, and so its rows."""
        fused = [each for each in lookups if not _has_learned_weights(each.bags)]
        results = iter(self._fused(fused) if fused else ())
        return [
            self._pool([each.feature], each.mode, each.padding_id, *each.bags).squeeze(1)
            if _has_learned_weights(each.bags)
            else next(results)
            for each in lookups
        ]

    def _fused(self, lookups: Sequence[Lookup]) -> Sequence[torch.Tensor]:
        is_compiling = torch.compiler.is_compiling()
        features, modes, paddings, bags = zip(*lookups, strict=True)
        anchor, tables = self._live_anchor(is_compiling), self._tables_of(features)
        frozen, inputs = not anchor.requires_grad, [tensor for own in bags for tensor in own]
        settings = (
            *(modes, tuple([len(own) for own in bags])),
            *(tuple([e is not None for e in paddings]), tuple([e or 0 for e in paddings])),
            *(frozen, self.training and not frozen and torch.is_grad_enabled()),
        )
        if is_compiling and torch.compiler.is_dynamo_compiling():
            keys = [table._handle.key for table in tables]
            found = torch.ops.sparseloom.feature_lookups(anchor, inputs, keys, *settings)
        elif anchor.is_meta:
            shapes = FeatureLookups(references(tables), *settings).shapes(inputs)
            found = [_on_meta(anchor, shape) for shape in shapes]
        else:
            found = apply(self._op(FeatureLookups, tables, *settings), anchor, *inputs)
        rows: Sequence[torch.Tensor] = found[: len(lookups)]
        return rows if anchor.dtype == torch.float32 else [each.to(anchor.dtype) for each in rows]

    def _tables_of(self, features: Iterable[Any]) -> tuple[Table, ...]:
        raise NotImplementedError

    def _op(self, kind: type[OpDef], tables: tuple[Table, ...], *settings: Any) -> OpDef:
        """The last op of this kind if it still fits, since one that has run before is faster."""
        # A tracer would take the kept ops for state that the function changes.
        kept = _KeptOps() if is_recording() else self.__dict__.get("_kept_ops")
        if type(kept) is not _KeptOps:
            kept = self.__dict__["_kept_ops"] = _KeptOps()
        key, op = kept.get(kind, (None, None))
        if op is None or key != (tables, settings):
            if key and key[0] != tables:
                kept.clear()
            op = kind(references(tables), *settings)  # type: ignore[call-arg]
            kept[kind] = (tables, settings), op
        return op

    def _describe(self, *details: str) -> str:
        rows = "rows=" + _count_rows(self._tables_by_prefix().values())
        return ", ".join([*details, rows, *["frozen"] * (not self.anchor.requires_grad)])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (dtype := destination.pop(prefix + "anchor").dtype) != torch.float32:
            notes = metadata_of(destination).setdefault(prefix[:-1], {})
            notes["dtype"] = str(dtype).removeprefix("torch.")
        saved_rows = save_tables(self._tables_by_prefix(), destination, prefix)
        if self._watch is not None:
            self._watch.hand_out(saved_rows)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *rest: Any
    ) -> None:
        # torch hands over a copy, from which the tables' keys may be taken.
        self._link_anchor()  # rows that are about to be replaced need not catch up
        anchor = self.anchor
        # With `assign=True`, a module on the meta device becomes real.
        if anchor.is_meta and metadata.get("assign_to_params_buffers"):
            dtype = _saved_dtype(state_dict, prefix, metadata) or anchor.dtype
            anchor = torch.nn.Parameter(torch.empty(0, dtype=dtype, device="cpu"))
        load_tables(self._tables_by_prefix(), state_dict, prefix, missing)
        state_dict[prefix + "anchor"] = anchor
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)
        self._link_anchor()


class OneDimModule(TableModule):
    """All of its features have the same settings."""

    def __init__(self, dim: int, mode: str, padding_id: int | None, device: Any = None) -> None:
        super().__init__(device)
        self.dim = check_int("dim", dim, 1, MAX_DIM)
        self.mode = check_choice("mode", mode, MODES)
        self.padding_id = None if padding_id is None else check_word("padding_id", padding_id)

    def _existing(self, table: Table | str) -> Table:
        table = table if isinstance(table, Table) else current_store().table(table)
        if table.dim != self.dim:
            raise InvalidArgumentError(
                f"table {table.name!r} has dim {table.dim}, but the module's is {self.dim}"
            )
        return table

    def _describe(self, *details: str) -> str:
        padding = [] if self.padding_id is None else [f"padding_id={self.padding_id}"]
        return super()._describe(f"dim={self.dim}", *details, *padding)


def _saved_dtype(state_dict: Any, prefix: str, metadata: Any) -> torch.dtype | None:
    """Of the output. Rows are saved as float32, unless they were cast."""
    for key, each in state_dict.items():
        dtype: torch.dtype = getattr(each, "dtype", torch.float32)
        if key.startswith(prefix) and key.endswith(("rows", "weight")) and dtype != torch.float32:
            return dtype
    return getattr(torch, metadata["dtype"]) if metadata.get("dtype") else None


def _has_learned_weights(bags: Sequence[torch.Tensor]) -> bool:
    return len(bags) == 3 and bags[2].requires_grad and torch.is_grad_enabled()


def _on_meta(anchor: torch.Tensor, shape: Any) -> torch.Tensor:
    return anchor.sum().float().expand(shape).contiguous()


def _count_rows(tables: Iterable[Table]) -> str:
    try:
        return str(sum(map(len, tables)))
    except InvalidArgumentError:
        return "dropped"
    except PeerLostError:
        return "lost"


class Use(NamedTuple):
    path: str  # of the first module that uses the table
    is_trained: bool
    has_path: bool  # if not, `path` is the table's own name


def tables_in(module: torch.nn.Module) -> dict[Table, Use]:
    """Each table under `module`, once and in order."""
    if not isinstance(module, torch.nn.Module):
        raise InvalidArgumentError(
            f"expected the model itself, got {type(module).__name__}; tables are not among "
            "its parameters()"
        )
    found: dict[Table, Use] = {}
    for path, each in module.named_modules():
        if isinstance(each, TableModule):
            for prefix, table in each._tables_by_prefix().items():
                table._bring_up_to_date()
                whole = f"{path}.{prefix}".strip(".")
                use = found.get(table) or Use(whole or table.name, False, bool(whole))
                found[table] = use._replace(is_trained=use.is_trained or each.anchor.requires_grad)
    return found
