"""A graph file's description, checked, with no op, table or job looked up yet."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import torch

from ...core.errors import InvalidArgumentError
from ...core.limits import MAX_FIELD_DEPTH, MAX_GRAPH_NODES, MAX_WORLD_SIZE
from ...core.tensor_spec import TensorSpec
from ..ir import Value
from .container import PathLike, damaged, read_container

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
# The numbers of values, in order or by the op's older names for them.
Arguments = list[Count] | dict[str, Count]

_QUANTIZED = (torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4)


class _Record(msgspec.Struct, forbid_unknown_fields=True):
    pass


class ValueRecord(_Record):
    shape: list[Count | str | None] | None
    dtype: str
    device: str

    def spec(self) -> TensorSpec:
        # Not getattr: on torch it imports submodules by name.
        dtype = vars(torch).get(self.dtype)
        if not isinstance(dtype, torch.dtype) or dtype in _QUANTIZED:
            raise InvalidArgumentError(f"{self.dtype!r:.100} is no dtype of a dense tensor")
        return TensorSpec((...,) if self.shape is None else self.shape, dtype, self.device)


class ConstantRecord(_Record):
    value: Count
    storage: Count
    offset: Count
    shape: list[Count]
    strides: list[Count]
    fixed: bool

    def fits(self, spec: TensorSpec, storage_bytes: int) -> bool:
        return (
            len(self.shape) == len(self.strides)
            and spec.accepts(TensorSpec(self.shape, spec.dtype, spec.device), {})
            and (self.offset + span(self.shape, self.strides)) * spec.dtype.itemsize
            <= storage_bytes
        )


class OpRecord(_Record):
    op: str
    fields: dict[str, Any]  # msgspec has no recursive unions, so `_is_field` checks these

    def __post_init__(self) -> None:
        if not all(map(_is_field, self.fields.values())):
            raise InvalidArgumentError("a field nests too deeply, or is not a plain value")


class NodeRecord(_Record):
    op: Count
    inputs: Arguments
    outputs: Arguments
    source: str
    origins: list[Count]
    frees: list[Count]
    disable: bool


class Description(_Record):
    """Every number in it that refers to a value, an op or a storage is in range."""

    world_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_WORLD_SIZE)] | None
    rank: Count | None
    uses_rank: bool
    tables: dict[str, Count]
    values: list[ValueRecord]
    inputs: list[Count]
    outputs: list[Count]
    storages: list[Count]
    constants: list[ConstantRecord]
    ops: list[OpRecord]
    nodes: list[NodeRecord]

    def __post_init__(self) -> None:
        if len(self.nodes) > MAX_GRAPH_NODES:
            raise InvalidArgumentError(
                f"it has {len(self.nodes):,} nodes, over {MAX_GRAPH_NODES:,}"
            )
        if self.rank is not None and self.rank >= (self.world_size or 0):
            raise InvalidArgumentError(f"it is for rank {self.rank} of {self.world_size}")
        values = [*self.inputs, *self.outputs, *(each.value for each in self.constants)]
        ops, storages = [], [each.storage for each in self.constants]
        for node in self.nodes:
            values += [*_listed(node.inputs), *_listed(node.outputs), *node.frees]
            ops += [node.op, *node.origins]
        for part, numbers in (("values", values), ("ops", ops), ("storages", storages)):
            if (last := max(numbers, default=-1)) >= (count := len(getattr(self, part))):
                raise InvalidArgumentError(f"it uses number {last} of {count} {part}")


@dataclass(frozen=True)
class Contents:
    description: Description
    values: list[Value]
    data: memoryview

    def pick(self, numbers: Arguments) -> tuple[Value, ...]:
        return tuple(self.values[number] for number in _listed(numbers))


def read_contents(path: PathLike, content: memoryview | None = None) -> Contents:
    description, data = read_container(path, Description, content)
    sizes = description.storages
    try:
        values = [Value(number, each.spec()) for number, each in enumerate(description.values)]
    except InvalidArgumentError as error:
        raise damaged(path, str(error)) from error
    if sum(sizes) != len(data):
        raise damaged(path, f"it has {len(data):,} bytes of tensors, not {sum(sizes):,}")
    for constant in description.constants:
        value = values[constant.value]
        if not constant.fits(value.spec, sizes[constant.storage]):
            raise damaged(path, f"the constant {value!r:.100} does not fit its type or its storage")
    return Contents(description, values, data)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last."""
    steps = ((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else 1 + sum(steps)


def _listed(numbers: Arguments) -> Iterable[int]:
    return numbers.values() if isinstance(numbers, dict) else numbers


def _is_field(item: object, depth: int = 0) -> bool:
    match item:
        case list():
            return depth < MAX_FIELD_DEPTH and all(_is_field(each, depth + 1) for each in item)
        case {"dtype": str(), **others} | {"table": str(), **others}:
            return not others
    return isinstance(item, int | float | str | None)
