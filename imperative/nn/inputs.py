"""Brings each form of a collection's input to the bags that a lookup takes.

A feature's bags are `[ids]`, or `[ids, offsets]` and perhaps weights. `(values, offsets)` and a
TorchRec `KeyedJaggedTensor` hold all features, one after another.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...core.checks import suggestion
from ...core.dispatch import apply
from ...core.errors import InvalidArgumentError
from ...ops.aten.guards import RequireOffsets
from ...ops.embedding.features import SplitFeatures
from ...ops.support.tensors import expect
from ..conversion import (
    Data,
    as_ids,
    as_weights,
    even_offsets,
    is_jagged_pair,
    is_nested,
    unnested,
)

BagTensors = list[torch.Tensor]


def is_keyed(batch: Any) -> bool:
    """Whether it is TorchRec's `KeyedJaggedTensor`, without importing that."""
    return hasattr(batch, "offset_per_key") and hasattr(batch, "lengths_or_none")


def bags_of(batch: Any, features: Sequence[str]) -> BagTensors:
    """All features together: `[ids]` shaped [batch, features], or their bags joined."""
    if isinstance(batch, torch.Tensor) and not batch.is_nested:
        return [as_ids(batch)]
    if is_keyed(batch) and list(batch.keys()) == list(features) and has_bag_per_sample(batch):
        return _one_input(batch)
    if is_keyed(batch) or isinstance(batch, Mapping):
        return _join(bags_by_feature(batch, features))
    return _one_input(batch)


def bags_by_feature(batch: Any, features: Sequence[str]) -> dict[str, BagTensors]:
    """Each feature's bags, all for one batch size."""
    if is_keyed(batch):
        found = _keyed_features(batch, features)
    elif isinstance(batch, Mapping):
        found = {feature: _one_input(_item(batch, feature)) for feature in features}
    elif len(whole := _one_input(batch)) == 1:
        expect("ids", whole[0], torch.int64, ("batch", len(features)))
        return {name: [ids] for name, ids in zip(features, whole[0].unbind(1), strict=True)}
    else:
        return dict(zip(features, _split(whole, len(features)), strict=True))
    _check_batch_sizes({feature: _batch_size(feature, bags) for feature, bags in found.items()})
    return found


def with_offsets(feature: str, bags: BagTensors) -> BagTensors:
    ids = bags[0]
    if len(bags) == 1:
        ids = ids[:, None] if ids.ndim == 1 else ids
        expect(f"the ids of {feature!r}", ids, torch.int64, ("batch", "length"))
        return [ids.flatten(), even_offsets(ids)]
    expect(f"the ids of {feature!r}", ids, torch.int64, ("n",))
    if torch.compiler.is_dynamo_compiling():
        torch.ops.sparseloom.require_offsets(bags[1], ids, feature)
    else:
        apply(RequireOffsets(feature), bags[1], ids)
    for weights in bags[2:]:
        expect(f"the weights of {feature!r}", weights, torch.float32, ids.shape)
    return bags


def _one_input(data: Data) -> BagTensors:
    if isinstance(data, torch.Tensor) and not data.is_nested:
        return [as_ids(data)]
    if is_nested(data):
        data = unnested(data)
    elif hasattr(data, "weights_or_none"):
        data = (data.values(), _offsets_of(data), data.weights_or_none())
    if not is_jagged_pair(data):
        return [as_ids(data)]
    values, offsets, *weights = data
    bags = [as_ids(values), as_ids(offsets, "offsets")]
    return bags + [as_weights(each, "weights") for each in weights if each is not None]


def _offsets_of(jagged: Any) -> torch.Tensor:
    """TorchRec would compute them with an operator of FBGEMM, which an export must not need."""
    offsets: torch.Tensor | None = jagged.offsets_or_none()
    return offsets_from(jagged.lengths()) if offsets is None else offsets


def offsets_from(lengths: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def _item(batch: Mapping[str, Data], feature: str) -> Data:
    if feature not in batch:
        keys = [str(key) for key in batch]
        raise InvalidArgumentError(
            f"the input lacks the feature {feature!r}{suggestion(feature, keys)}; "
            f"it has {keys!r:.300}"
        )
    return batch[feature]


def _batch_size(feature: str, bags: BagTensors) -> int:
    if len(bags) > 1:
        expect(f"the offsets of {feature!r}", bags[1], torch.int64, ("batch + 1",))
        return bags[1].shape[0] - 1
    if bags[0].ndim == 0:
        expect(f"the ids of {feature!r}", bags[0], torch.int64, ("batch", "length"))
    return bags[0].shape[0]


def _check_batch_sizes(sizes: dict[str, int]) -> None:
    first, *others = sizes.values()
    if any(size != first for size in others):
        raise InvalidArgumentError(f"every feature needs the same batch size, got {sizes}")


def _split(whole: BagTensors, count: int) -> list[BagTensors]:
    values, offsets, *weights = whole
    expect("ids with offsets", values, torch.int64, ("n",))

    def pieces(words: torch.Tensor) -> Sequence[torch.Tensor]:
        if torch.compiler.is_dynamo_compiling():
            return torch.ops.sparseloom.split_features(words, offsets, count)  # type: ignore[no-any-return]
        return apply(SplitFeatures(count), words, offsets)

    columns = [pieces(values)]
    own = torch.nn.functional.pad(offsets.diff().view(count, -1).cumsum(1), (1, 0))
    columns.append(own.unbind())
    for each in weights:
        expect("the weights", each, torch.float32, values.shape)
        places = pieces(torch.arange(values.shape[0], device=each.device))
        columns.append([each.index_select(0, some) for some in places])
    return [list(bags) for bags in zip(*columns, strict=True)]


def has_bag_per_sample(batch: Any) -> bool:
    """Whether every key of a `KeyedJaggedTensor` has one bag for each sample."""
    return not batch.variable_stride_per_key() and batch.inverse_indices_or_none() is None


def _keyed_features(batch: Any, features: Sequence[str]) -> dict[str, BagTensors]:
    keys, inverse = list(batch.keys()), batch.inverse_indices_or_none()
    if batch.variable_stride_per_key():
        if inverse is None:
            raise InvalidArgumentError(
                "every feature needs the same batch size; pad the others, or give inverse_indices"
            )
        parts = {key: _one_input(each) for key, each in batch.to_dict().items()}
    else:
        parts = dict(zip(keys, _split(_one_input(batch), len(keys)), strict=True)) if keys else {}
    found = {feature: _item(parts, feature) for feature in features}
    if inverse is None:
        return found
    choices = dict(zip(inverse[0], inverse[1].unbind(), strict=True))
    return {name: _chosen(name, bags, _item(choices, name)) for name, bags in found.items()}


def _chosen(feature: str, bags: BagTensors, choice: torch.Tensor) -> BagTensors:
    """Undoes TorchRec's deduplication. Only ids are repeated, and tables count them all."""
    values, offsets, *weights = bags
    choice = as_ids(choice, "inverse_indices")
    try:
        lengths, starts = (each.index_select(0, choice) for each in (offsets.diff(), offsets[:-1]))
    except (IndexError, RuntimeError) as error:
        raise InvalidArgumentError(
            f"the inverse_indices of {feature!r} must be from 0 to below its "
            f"{offsets.shape[0] - 1} bags"
        ) from error
    chosen = offsets_from(lengths)
    shifts = (starts - chosen[:-1]).repeat_interleave(lengths)
    places = shifts + torch.arange(shifts.shape[0], device=shifts.device)
    return [values[places], chosen, *(each[places] for each in weights)]


def _on_one_device(inputs: dict[str, BagTensors]) -> dict[str, BagTensors]:
    """A list or an array arrives on the CPU, so the first other device is the one that is meant."""
    devices = [tensor.device for bags in inputs.values() for tensor in bags]
    if all(each == devices[0] for each in devices):
        return inputs
    device = next((each for each in devices if str(each) != "cpu"), "cpu")
    return {feature: [tensor.to(device) for tensor in bags] for feature, bags in inputs.items()}


def _join(inputs: dict[str, BagTensors]) -> BagTensors:
    inputs = _on_one_device(inputs)
    if all(len(bags) == 1 and bags[0].ndim == 1 for bags in inputs.values()):
        return [torch.stack([bags[0] for bags in inputs.values()], dim=1)]
    parts = [with_offsets(feature, bags) for feature, bags in inputs.items()]
    lengths = torch.cat([bags[1].diff() for bags in parts])
    joined = [torch.cat([bags[0] for bags in parts]), offsets_from(lengths)]
    if any(len(bags) == 3 for bags in parts):
        ones = [torch.ones_like(bags[0], dtype=torch.float32) for bags in parts]
        pairs = zip(parts, ones, strict=True)
        joined.append(torch.cat([bags[2] if len(bags) == 3 else one for bags, one in pairs]))
    return joined
