"""Translates a PaddlePaddle-style op list into nodes, through the ops' older names."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..core.checks import suggestion
from ..core.dispatch import apply
from ..core.errors import InvalidArgumentError
from ..core.field_types import field_allows
from ..core.older_names import class_once_named, current_fields, in_order
from ..core.op_def import OpDef
from ..core.tensor_spec import TensorSpec
from ..store.catalog import resolve
from ..store.handles import TableReference
from .ir import Value

_KEYS = ("type", "inputs", "outputs", "attrs")
# Paddle puts these on every op. They say where it came from, not what it does.
_BOOKKEEPING = frozenset(
    {"op_callstack", "op_device", "op_namescope", "op_role", "op_role_var", "with_quant_attr"}
)
# The name that Paddle gives a layer's parameter, such as "pull_gpups_sparse_0.w_0".
_PARAMETER_NAME = re.compile(r".+\.w_\d+")


def add_legacy_nodes(
    ops: Sequence[Mapping[str, Any]],
    inputs: Mapping[str, Any],
    outputs: Sequence[str] | None,
    new_input: Callable[[TensorSpec], Value],
) -> list[Value]:
    """Inside a graph's block: declare the inputs, add the nodes, and return the outputs."""
    if not isinstance(ops, list | tuple):
        raise InvalidArgumentError(f"ops is {ops!r:.100}; pass a list with a dict for each op")
    scope = _Scope(_mapping("inputs", inputs), new_input)
    for number, record in enumerate(ops):
        try:
            scope.add(_mapping("it", record))
        except InvalidArgumentError as error:
            kind = f" ({record.get('type')!s:.100})" if isinstance(record, Mapping) else ""
            raise InvalidArgumentError(f"op {number}{kind}: {error}") from error
    wanted = list(scope.unread) if outputs is None else _names("outputs", outputs)
    return [scope.read(name) for name in wanted]


class _Scope:
    """What each variable's name stands for so far. An op may write a name again."""

    def __init__(self, inputs: Mapping[str, Any], new_input: Callable[[TensorSpec], Value]) -> None:
        self.values: dict[str, Value] = {}
        self.tables: dict[str, TableReference] = {}
        self.unread: dict[str, None] = {}  # in the order of writing
        self.pulled_from: dict[str, list[Any]] = {}  # each `W`, by its op's ids and sizes
        for name, given in inputs.items():
            # Not isinstance: this layer cannot import `Table`.
            if isinstance(reference := getattr(given, "_reference", None), TableReference):
                self.tables[name] = reference
            elif isinstance(given, TensorSpec):
                self.values[name] = new_input(given)
            elif isinstance(given, torch.Tensor):
                self.values[name] = new_input(TensorSpec.of(given))
            else:
                raise InvalidArgumentError(
                    f"inputs[{name!r}] is {given!r:.100}; pass a TensorSpec, a tensor or a Table"
                )

    def read(self, name: str) -> Value:
        if name not in self.values:
            raise InvalidArgumentError(
                f"no tensor is named {name!r:.100}{suggestion(name, self.values)}; "
                "declare it in `inputs`, or put the op that writes it first"
            )
        self.unread.pop(name, None)
        return self.values[name]

    def add(self, record: Mapping[str, Any]) -> None:
        op_class = _op_class(record)
        attrs = _mapping("attrs", record.get("attrs", {}))
        fields = {name: value for name, value in attrs.items() if name not in _BOOKKEEPING}
        tensors: dict[str, list[str]] = {}
        for name, variables in _variables(record, "inputs").items():
            if name in current_fields(op_class, {name: None}):
                tensors[name] = variables
            elif name in fields:
                raise InvalidArgumentError(f"{name!r} is an input and an attribute; give it once")
            elif name == "W" and self._is_dummy(variables, fields.get("size")):
                continue
            else:  # an input of the old op that is now a field, such as a table
                tables = [self._table(name, variable) for variable in variables]
                fields[name] = tables[0] if len(tables) == 1 else tables
        self._pair_with_pull(tensors, fields)
        op = _new_op(op_class, current_fields(op_class, fields))
        written = _flat(op_class, "outputs", _variables(record, "outputs"))
        results = apply(op, *map(self.read, _flat(op_class, "inputs", tensors)))
        if written and (len(written) != len(results) or len(set(written)) < len(written)):
            raise InvalidArgumentError(
                f"its outputs are named {written!r:.200}; give {len(results)} distinct names"
            )
        for name, value in zip(written, results, strict=False):
            self.unread.pop(name, None)
            self.values[name], self.unread[name] = value, None

    def _pair_with_pull(self, tensors: Mapping[str, list[str]], fields: dict[str, Any]) -> None:
        """Paddle writes a push without `W`, and means the tables that its slots were read from."""
        slots = repr((tensors.get("Ids"), fields.get("size")))
        pulls = self.pulled_from.setdefault(slots, [])
        if "Out@GRAD" not in tensors:
            pulls.append(fields.get("W"))
        elif not fields.keys() & {"W", "tables"} and any(pulls):
            if any(each != pulls[0] for each in pulls):
                raise InvalidArgumentError(
                    "its slots were pulled from more than one table; name the push's own in W"
                )
            fields["W"] = pulls[0]

    def _is_dummy(self, variables: list[str], sizes: object) -> bool:
        """Whether `W` is the one parameter that Paddle adds so that the op gets a backward pass."""
        variable, *others = variables
        if others or variable in self.tables:
            return False
        if variable in self.values:
            return self.values[variable].dtype.is_floating_point
        is_mixed = isinstance(sizes, list | tuple) and any(size != sizes[0] for size in sizes)
        return is_mixed or (bool(_PARAMETER_NAME.fullmatch(variable)) and not _is_table(variable))

    def _table(self, name: str, variable: str) -> str:
        if variable in self.values:
            raise InvalidArgumentError(
                f"{name} names the tensor {variable!r}, but must name a table; "
                "give a Table for it in `inputs`, or leave it out to use the current store's"
            )
        return self.tables.get(variable, variable)


def _is_table(name: str) -> bool:
    try:
        resolve(name)
    except InvalidArgumentError:
        return False
    return True


def _op_class(record: Mapping[str, Any]) -> Any:
    for key in record:
        if key not in _KEYS:
            raise InvalidArgumentError(
                f"it has the key {key!r:.100}{suggestion(key, _KEYS)}; use only {', '.join(_KEYS)}"
            )
    kind = record.get("type")
    op_class = class_once_named(kind) if isinstance(kind, str) else None
    if op_class is None:
        raise InvalidArgumentError(
            f"no op was ever named {kind!r:.100}; correct its type, "
            "or declare the name with op_trait(YourOp).older_names(...)"
        )
    return op_class


def _new_op(op_class: Any, fields: dict[str, Any]) -> OpDef:
    known = {field.name: field for field in dataclasses.fields(op_class) if field.init}
    for name in fields:
        if name not in known:
            raise InvalidArgumentError(
                f"it has no attribute {name!r:.100}{suggestion(name, known)}; use {list(known)}"
            )
    for name, field in known.items():
        if name not in fields and field.default is field.default_factory is dataclasses.MISSING:
            # An op list leaves out what is None.
            if not field_allows(op_class, name, type(None)):
                raise InvalidArgumentError(f"the attribute {name!r} is missing; add it to attrs")
            fields[name] = None
    op: OpDef = op_class(**fields)
    return op


def _variables(record: Mapping[str, Any], side: str) -> dict[str, list[str]]:
    """An entry with no variables counts as absent."""
    given = _mapping(side, record.get(side, {}))
    named = {name: _names(f"{side}[{name!r}]", each) for name, each in given.items()}
    return {name: variables for name, variables in named.items() if variables}


def _flat(op_class: type, side: str, named: Mapping[str, list[str]]) -> list[str]:
    return [variable for each in in_order(op_class, side, named) for variable in each]


def _names(what: str, given: object) -> list[str]:
    names: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(f"{what} is {given!r:.100}; give a list of variables' names")
    return names


def _mapping(what: str, given: object) -> Mapping[str, Any]:
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise InvalidArgumentError(f"{what} is {given!r:.100}; pass a dict keyed by names")
    return given
