"""The ops that the optimising pass makes of several pooled lookups, or of their gradients."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import torch

from ...core.checks import check_int
from ...core.dispatch import apply
from ...core.errors import InvalidArgumentError
from ...core.process.locks import cached_attribute
from ...core.tensor_spec import TensorSpec
from ...core.trait import Values, op_trait, trait_of
from ...store.bags import Bags
from ...store.catalog import resolve
from ...store.table_set import TableSet
from ..support.effects import reads_rows, writes_gradients
from ..support.gpu.downloaded import remember_download
from ..support.on_tables import OnTables
from ..support.pooling import pool_beside, pool_each, record_gradient
from ..support.tensors import Typed, expect, to_ids
from .lookup import PooledLookup, Pooling, RecordGradient, note_backward

P = TypeVar("P", bound=Pooling)
T = TypeVar("T")

# Up to this many floats for each member, copying them costs less than a call of its own.
_MOST_JOINED_FLOATS = 1 << 14
_MOST_JOINED_MEMBERS = 1 << 10
_MOST_MEMBER_INPUTS = 5


class Merged(OnTables):
    """`tables` lists the tables of all members. Each of `parts` is one member's number of tables,
    its number of inputs, and then its other fields. Inputs come member by member."""

    parts: tuple[tuple[Any, ...], ...]

    @classmethod
    def of(cls, members: Sequence[tuple[Pooling, int]]) -> Self:
        """From each member and its number of inputs."""
        parts = [
            (len(op.tables), count, *(getattr(op, f.name) for f in dataclasses.fields(op)[1:]))
            for op, count in members
        ]
        return cls(tuple(table for op, _ in members for table in op.tables), tuple(parts))

    def unpack(self, kind: type[P]) -> list[P]:
        members, start = [], 0
        try:
            for features, count, *fields in self.parts:
                check_int("a member's number of inputs", count, 1, _MOST_MEMBER_INPUTS)
                check_int("a member's number of tables", features, 1, len(self.tables) - start)
                members.append(kind(self.tables[start : start + features], *fields))
                start += features
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"bad parts {self.parts!r:.100}: {error}") from error
        if not members or start != len(self.tables):
            raise InvalidArgumentError(f"parts {self.parts!r:.100} must cover all of the tables")
        return members

    def split(self, inputs: Sequence[T]) -> list[Sequence[T]]:
        """Each member's inputs."""
        shares, start = [], 0
        for part in self.parts:
            shares.append(inputs[start : start + part[1]])
            start += part[1]
        if start != len(inputs):
            raise InvalidArgumentError(
                f"{type(self).__name__} takes {start} inputs, got {len(inputs)}"
            )
        return shares


def can_join(members: Sequence[Pooling], ids: Sequence[torch.Tensor], dim: int) -> bool:
    """Whether members with one id in each bag had best run as the features of a single op."""
    first, batch = ids[0], ids[0].shape[:1]
    return (
        len(members) <= _MOST_JOINED_MEMBERS
        # On a GPU, each member's backward pass takes over what its own lookup has left.
        and first.is_cpu
        and first.ndim == 2
        and batch[0] * dim * sum(len(op.tables) for op in members)
        <= _MOST_JOINED_FLOATS * len(members)
        and all(
            op.padding_id == members[0].padding_id
            and each.shape == (*batch, len(op.tables))
            and each.dtype == torch.int64
            and each.device == first.device
            for op, each in zip(members, ids, strict=True)
        )
    )


class MergedRecords(Merged):
    """Takes the inputs of each `RecordGradient`, and gives its output."""

    @cached_attribute
    def members(self) -> list[RecordGradient]:
        return self.unpack(RecordGradient)


def _can_join_records(op: MergedRecords, tables: TableSet, inputs: Sequence[torch.Tensor]) -> bool:
    grads, ids, dim = inputs[::2], inputs[1::2], tables.handles[0].dim
    return (
        all(part[1] == 2 for part in op.parts)
        # The sums of a table that comes twice depend on the order of its gradients.
        and len(tables.distinct) == len(tables.handles)
        and len(tables.dims) == 1
        and can_join(op.members, ids, dim)
        and all(
            grad.shape == (*each.shape, dim)
            and grad.dtype == torch.float32
            and grad.device == each.device
            for grad, each in zip(grads, ids, strict=True)
        )
    )


def _run_records(op: MergedRecords, *inputs: torch.Tensor) -> list[torch.Tensor]:
    members, shares = op.members, op.split(inputs)
    tables = op.table_set()
    if not _can_join_records(op, tables, inputs):
        pairs = zip(members, shares, strict=True)
        return [trait_of(member).run(member, tuple(share))[0] for member, share in pairs]
    bags = Bags(
        to_ids(torch.cat(inputs[1::2], 1)), len(op.tables), padding_id=members[0].padding_id
    )
    record_gradient(tables, bags, torch.cat(inputs[::2], 1))
    for member in members:
        note_backward(resolve(member.tables[0]))
    return [torch.empty(0, dtype=each.anchor_dtype, device=each.anchor_device) for each in members]


def _infer_records(op: MergedRecords, *inputs: TensorSpec) -> list[TensorSpec]:
    pairs = zip(op.members, op.split(inputs), strict=True)
    return [trait_of(member).infer(member, tuple(share))[0] for member, share in pairs]


(
    op_trait(MergedRecords)
    .table_fields("tables")
    .apply_on_physical_tensor(_run_records)
    .infer_output_attrs(_infer_records)
    .effects(writes_gradients)
    .fallback()
)


class MergedLookups(Merged):
    """Takes the bags of each `PooledLookup`, and gives its pooled rows, which have no gradient."""

    @cached_attribute
    def members(self) -> list[PooledLookup]:
        return self.unpack(PooledLookup)


class LookupResult(Pooling):
    """Takes a lookup's anchor, its bags and its pooled rows, and gives those rows its gradient.

    With one for each member, a loss that uses only some of the lookups trains only their tables.
    """

    frozen: bool = False


def _run_lookups(op: MergedLookups, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
    members, shares = op.members, op.split(inputs)
    tables = op.table_set()
    if (
        len(inputs) == len(members)
        and len(tables.dims) == 1
        and len(tables.readers().sources) == 1
        and can_join(members, inputs, tables.handles[0].dim)
    ):
        bags = Bags(to_ids(torch.cat(inputs, 1)), len(op.tables), padding_id=members[0].padding_id)
        (pooled,) = pool_beside(inputs[0], tables, bags)
        return torch.split_with_sizes_copy(pooled, [part[0] for part in op.parts], 1)  # type: ignore[func-returns-value,return-value]
    pairs = zip(members, shares, strict=True)
    requests = [(own[0], each.checked_tables(), each.bags(own), each.trains) for each, own in pairs]
    for member, share, (beside, own, bags, trains) in zip(members, shares, requests, strict=True):
        if trains and not beside.is_cpu:
            remember_download(own, member, share, bags)
    return pool_each(requests)


def _pooled_spec(op: Pooling, bags: Sequence[Typed]) -> TensorSpec:
    shape = (op.check_bags(bags), len(op.tables), op.dim)
    return TensorSpec(shape, torch.float32, bags[0].device)


def _infer_lookups(op: MergedLookups, *inputs: TensorSpec) -> list[TensorSpec]:
    return list(map(_pooled_spec, op.members, op.split(inputs)))


def _require_rows(inputs: Sequence[Typed]) -> None:
    if len(inputs) < 3:
        raise InvalidArgumentError(
            f"LookupResult takes an anchor, bags and pooled rows, got {len(inputs)} tensors"
        )


def _pass_on(op: LookupResult, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
    _require_rows(inputs)
    # Autograd would forbid changes in place to an input that is given back as it is.
    return (inputs[-1].detach(),)


def _infer_result(op: LookupResult, *inputs: TensorSpec) -> tuple[TensorSpec]:
    _require_rows(inputs)
    expect("the pooled rows", inputs[-1], torch.float32, _pooled_spec(op, inputs[1:-1]).shape)
    return (inputs[-1],)


def _backward(op: LookupResult, inputs: Values, outputs: Values, grads: Values) -> list[Any]:
    anchor, *bags, _ = inputs
    result: list[Any] = [*[None] * (len(inputs) - 1), grads[0]]
    if anchor is not None and not op.frozen:
        record = op.recording(anchor.dtype, str(anchor.device))
        (result[0],) = apply(record, grads[0], *bags)
    return result


(
    op_trait(MergedLookups)
    .table_fields("tables")
    .apply_on_physical_tensor(_run_lookups)
    .infer_output_attrs(_infer_lookups)
    .backward(lambda op, inputs, outputs, grads: [None] * len(inputs), saves=lambda *_: ())
    .effects(lambda op: reads_rows(*op.tables))
    .fallback()
)
(
    op_trait(LookupResult)
    .table_fields("tables")
    .apply_on_physical_tensor(_pass_on)
    .infer_output_attrs(_infer_result)
    .backward(_backward, saves=lambda op, inputs, outputs: inputs[1:-1], anchored=True)
    .fallback()
)
