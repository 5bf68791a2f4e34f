"""`FeatureLookups`: features of any dims and poolings in one call, with a result for each."""

import itertools
from collections.abc import Sequence
from operator import is_
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ...core.checks import check_choice, check_int
from ...core.dispatch import apply
from ...core.errors import InvalidArgumentError
from ...core.op_def import OpDef
from ...core.process.locks import cached_attribute
from ...core.tensor_spec import TensorSpec
from ...core.trait import Values, op_trait
from ...store.bags import Bags, check_id_count, checked_offsets
from ...store.kernels.bags import MODES
from ...store.table_set import TableSet
from ..support.effects import reads_rows, writes_gradients
from ..support.on_tables import OnTables
from ..support.pooling import pool_by_feature, pools_on_gpu, record_gradient
from ..support.tensors import Typed, expect, on_host, to_array, to_arrays
from .lookup import note_backward

T = TypeVar("T")


class _Group(NamedTuple):
    """Features that the kernels can take together."""

    features: list[int]
    tables: TableSet
    bags: Bags


class _Grouped(NamedTuple):
    """A lookup's groups, which spare its backward pass from joining the same inputs again."""

    inputs: Sequence[torch.Tensor]
    groups: list[_Group]


class OnFeatures(OnTables):
    """Each field has an entry for each feature, and the inputs come feature by feature.

    `arity` is the number of a feature's inputs: 1 for ids of any shape, which are not pooled; 2 for
    ids [n] and offsets [bags + 1]; 3 with weights [n] too. A `padding_ids` counts where `padded`.
    """

    modes: tuple[str, ...]
    arity: tuple[int, ...]
    padded: tuple[bool, ...]
    padding_ids: tuple[int, ...]

    def __post_init__(self) -> None:
        lists = self.tables, self.modes, self.arity, self.padded, self.padding_ids
        if not self.tables or len(set(map(len, lists))) > 1:
            raise InvalidArgumentError("each of one or more features needs all of its settings")
        for mode, count, padding_id in zip(self.modes, self.arity, self.padding_ids, strict=True):
            check_choice("mode", mode, MODES)
            check_int("a feature's number of inputs", count, 1, 3 if mode == "sum" else 2)
            check_int("padding_id", padding_id, -(2**63), 2**63 - 1)

    @cached_attribute
    def with_winners(self) -> list[int]:
        """The features under max pooling."""
        return [n for n, mode in enumerate(self.modes) if mode == "max" and self.arity[n] > 1]

    def split(self, inputs: Sequence[T]) -> list[Sequence[T]]:
        if len(inputs) != sum(self.arity):
            raise InvalidArgumentError(f"the bags are {sum(self.arity)} tensors, got {len(inputs)}")
        bounds = itertools.pairwise(itertools.accumulate(self.arity, initial=0))
        return [inputs[start:stop] for start, stop in bounds]

    def shapes(self, inputs: Sequence[Typed]) -> list[tuple[Any, ...]]:
        """Checks the inputs, and gives the shape of each result."""
        shapes = []
        for handle, (ids, *more) in zip(self.table_set().handles, self.split(inputs), strict=True):
            expect("ids", ids, torch.int64, ("n",) if more else None)
            if not more:
                shapes.append((*ids.shape, handle.dim))
                continue
            expect("offsets", more[0], torch.int64, ("bags + 1",))
            for weights in more[1:]:
                expect("the weights", weights, torch.float32, ids.shape)
            count: Any = more[0].shape[0]
            is_known = count is not None and not isinstance(count, str)
            shapes.append((count - 1 if is_known else None, handle.dim))
        return shapes

    def groups(self, inputs: Sequence[torch.Tensor]) -> list[_Group]:
        check_id_count(max(map(torch.Tensor.numel, inputs)))
        if all(tensor.is_cpu for tensor in inputs):
            arrays = self.split([to_array(tensor, contiguous=False) for tensor in inputs])
        else:
            arrays = self.split(to_arrays(*inputs))
        whole, alike = self.table_set(), {}  # type: ignore[var-annotated]
        for feature, (handle, own) in enumerate(zip(whole.handles, arrays, strict=True)):
            mode = self.modes[feature] if len(own) > 1 else "sum"
            padding_id = self.padding_ids[feature] if self.padded[feature] else None
            size = own[len(own) > 1].size
            alike.setdefault((mode, padding_id, handle.dim, len(own), size), []).append(feature)
        return [
            _Group(features, whole.part(features), _joined([arrays[n] for n in features], *key[:2]))
            for key, features in alike.items()
        ]


def _joined(arrays: Sequence[Sequence[Any]], mode: str, padding_id: int | None) -> Bags:
    ids, *more = zip(*arrays, strict=True)
    check_id_count(sum(each.size for each in ids))
    if not more:
        return Bags(
            np.stack([each.reshape(-1) for each in ids], 1), len(ids), padding_id=padding_id
        )
    sizes, offsets = np.array(list(map(len, ids))), np.stack(more[0])
    if not offsets.size or offsets[:, 0].any() or (offsets[:, -1] != sizes).any():
        for own, size in zip(offsets, sizes, strict=True):
            checked_offsets(own, 1, size)
    joined = np.append(offsets[:, :-1] + (sizes.cumsum() - sizes)[:, None], sizes.sum())
    weights = np.concatenate(more[1]) if len(more) > 1 else None
    return Bags(np.concatenate(ids), len(ids), joined, weights, mode, padding_id)


class RecordFeatureGradients(OnFeatures):
    """Takes each feature's gradient, the inputs, and the winners. Gives the anchor's gradient."""

    anchor_dtype: torch.dtype = torch.float32
    anchor_device: str = "cpu"

    def parts(self, inputs: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        count, end = len(self.tables), len(self.tables) + sum(self.arity)
        if len(inputs) != end + len(self.with_winners):
            raise InvalidArgumentError(
                f"it takes {end + len(self.with_winners)} tensors, got {len(inputs)}"
            )
        return inputs[:count], inputs[count:end], inputs[end:]


def _infer_record(op: RecordFeatureGradients, *inputs: Typed) -> tuple[TensorSpec]:
    grads, bags, winners = op.parts(inputs)
    shapes = op.shapes(bags)
    for grad, shape in zip(grads, shapes, strict=True):
        expect("the gradient", grad, torch.float32, shape)
    for feature, own in zip(op.with_winners, winners, strict=True):
        expect("winners", own, torch.int32, shapes[feature])
    return (TensorSpec((0,), op.anchor_dtype, op.anchor_device),)


def _record(op: RecordFeatureGradients, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
    _infer_record(op, *inputs)
    grads, bags, winners = op.parts(inputs)
    known: _Grouped | None = op.__dict__.pop("_grouped", None)
    groups = known.groups if known and all(map(is_, known.inputs, bags)) else op.groups(bags)
    best = dict(zip(op.with_winners, winners, strict=True))
    if all(map(pools_on_gpu, grads)):
        for features, tables, own in groups:
            by_sample = (own.batch, tables.handles[0].dim)
            grad = torch.stack([grads[n].reshape(by_sample) for n in features], 1)
            chosen = torch.stack([best[n] for n in features], 1) if features[0] in best else None
            record_gradient(tables, own, grad, chosen)
    else:
        with on_host(*grads, contiguous=False) as arrays, op.table_set().locks.held():
            for features, tables, own in groups:
                gradients = [arrays[n].reshape(-1, tables.handles[0].dim) for n in features]
                tables.gradients.add(
                    own, gradients, [to_array(best[n]) for n in features if n in best]
                )
    note_backward(op.table_set().handles[0])
    return (torch.empty(0, dtype=op.anchor_dtype, device=op.anchor_device),)


class FeatureLookups(OnFeatures):
    """Takes an anchor and then the features' inputs. Gives each one's rows, and then the winners of
    those under max pooling. Weights get no gradient. `frozen` and `trains` are `PooledLookup`'s."""

    frozen: bool = False
    trains: bool = False

    def requests(self, inputs: Sequence[torch.Tensor]) -> list[tuple[TableSet, Bags]]:
        self.shapes(inputs)
        return [(group.tables, group.bags) for group in self.groups(inputs)]

    def recording(self, used: tuple[int, ...], anchor: Typed) -> RecordFeatureGradients:
        key = used, anchor.dtype, str(anchor.device)
        known, op = self.__dict__.get("_recording", (None, None))
        if op is None or known != key:
            lists = self.tables, self.modes, self.arity, self.padded, self.padding_ids
            op = RecordFeatureGradients(*(tuple(each[n] for n in used) for each in lists), *key[1:])  # type: ignore[arg-type,call-arg]
            self.__dict__["_recording"] = key, op
        return op  # type: ignore[no-any-return]


def _beside(anchor: T, inputs: Sequence[T]) -> T:
    """What lies on the results' device: the first that is not on the CPU."""
    on_gpus = (each for each in (anchor, *inputs) if str(each.device) != "cpu")  # type: ignore[attr-defined]
    return next(on_gpus, anchor)


def _infer(op: FeatureLookups, anchor: TensorSpec, *inputs: TensorSpec) -> list[TensorSpec]:
    expect("the anchor", anchor, anchor.dtype, (0,))
    shapes, device = op.shapes(inputs), _beside(anchor, inputs).device
    winners = [TensorSpec(shapes[n], torch.int32, device) for n in op.with_winners]
    return [TensorSpec(shape, torch.float32, device) for shape in shapes] + winners


def _run(op: FeatureLookups, anchor: torch.Tensor, *inputs: torch.Tensor) -> list[torch.Tensor]:
    expect("the anchor", anchor, anchor.dtype, (0,))
    shapes, groups = op.shapes(inputs), op.groups(inputs)
    if op.trains:
        op.__dict__["_grouped"] = _Grouped(inputs, groups)
    beside = next((each for each in (anchor, *inputs) if not each.is_cpu), anchor)
    requests = [(tables, bags, [shapes[n] for n in features]) for features, tables, bags in groups]
    results: dict[int, list[torch.Tensor]] = {}
    for group, own in zip(groups, pool_by_feature(beside, requests, op.trains), strict=True):
        results.update(zip(group.features, own, strict=True))
    return [results[n][0] for n in range(len(shapes))] + [results[n][1] for n in op.with_winners]


def _backward(op: FeatureLookups, inputs: Values, outputs: Values, grads: Values) -> list[Any]:
    """A feature that the loss has not used records nothing, as a module of its own would not."""
    anchor, count = inputs[0], len(op.tables)
    result: list[Any] = [None] * len(inputs)
    used = tuple(n for n in range(count) if grads[n] is not None)
    if anchor is not None and used and not op.frozen:
        bags, winners = op.split(inputs[1:]), zip(op.with_winners, outputs[count:], strict=True)
        tensors = [grads[n] for n in used] + [each for n in used for each in bags[n]]
        tensors += [each for n, each in winners if n in used]
        record, known = op.recording(used, anchor), op.__dict__.pop("_grouped", None)
        # Autograd has made sure that the inputs are unchanged.
        if len(used) == count and "_table_set" in op.__dict__:
            record.__dict__["_grouped"] = known
        (result[0],) = apply(record, *tensors)
    return result


(
    op_trait(RecordFeatureGradients)
    .table_fields("tables")
    .apply_on_physical_tensor(_record)
    .infer_output_attrs(_infer_record)
    .effects(writes_gradients)
    .fallback()
)
(
    op_trait(FeatureLookups)
    .table_fields("tables")
    .apply_on_physical_tensor(_run)
    .infer_output_attrs(_infer)
    .backward(
        _backward,
        saves=lambda op, inputs, outputs: (*inputs[1:], *outputs[len(op.tables) :]),
        anchored=True,
        skips_unused=True,
    )
    .effects(lambda op: reads_rows(*op.tables))
    .torch_op(
        "feature_lookups",
        *("anchor", "*inputs", "tables", "modes", "arity", "padded", "padding_ids"),
        *("frozen", "trains"),
        returns="Tensor[]",
    )
    .fallback()
)


class SplitFeatures(OpDef):
    """Takes int64 values and `features * batch + 1` offsets. Gives each feature's values.

    Slicing would read the offsets in Python, which no graph can repeat.
    """

    features: int

    def __post_init__(self) -> None:
        check_int("features", self.features, 1, 2**31)


def _infer_split(op: SplitFeatures, values: Typed, offsets: Typed) -> list[TensorSpec]:
    expect("ids with offsets", values, torch.int64, ("n",))
    expect("offsets", offsets, torch.int64, ("features * batch + 1",))
    return [TensorSpec((None,), torch.int64, str(values.device))] * op.features


def _split(op: SplitFeatures, values: torch.Tensor, offsets: torch.Tensor) -> list[torch.Tensor]:
    _infer_split(op, values, offsets)
    checked = checked_offsets(to_array(offsets), op.features, len(values))
    starts = checked[np.arange(op.features + 1) * ((len(checked) - 1) // op.features)]
    return torch.split_with_sizes_copy(values, np.diff(starts).tolist())  # type: ignore[func-returns-value,return-value]


(
    op_trait(SplitFeatures)
    .apply_on_physical_tensor(_split)
    .infer_output_attrs(_infer_split)
    .torch_op("split_features", "values", "offsets", "features", returns="Tensor[]")
    .fallback()
)
