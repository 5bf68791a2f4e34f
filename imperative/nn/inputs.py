"""Brings each form of a collection's input to the bags that a pooled lookup takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...core.checks import suggestion
from ...core.dispatch import apply
from ...core.errors import InvalidArgumentError
from ...ops.aten.guards import RequireOffsets
from ...ops.support.tensors import expect
from ..conversion import Data, as_ids, as_weights

BagTensors = list[torch.Tensor]


def bags_of(batch: Any, features: Sequence[str]) -> BagTensors:
    """`[ids]` shaped [batch, features], or `[ids, offsets]` and perhaps weights."""
    if isinstance(batch, torch.Tensor):
        return [as_ids(batch)]
    if hasattr(batch, "offset_per_key"):  # TorchRec's KeyedJaggedTensor, without importing it
        if batch.variable_stride_per_key():
            raise InvalidArgumentError("every feature needs the same batch size; pad the others")
        if list(batch.keys()) != list(features):
            batch = batch.to_dict()
    if isinstance(batch, Mapping):
        return _join({feature: _feature_of(batch, feature) for feature in features})
    return _one_input(batch)


def _one_input(data: Data) -> BagTensors:
    if hasattr(data, "weights_or_none"):
        data = (data.values(), data.offsets(), data.weights_or_none())
    if not _is_jagged(data):
        return [as_ids(data)]
    values, offsets, *weights = data
    bags = [as_ids(values), as_ids(offsets, "offsets")]
    return bags + [as_weights(each, "weights") for each in weights if each is not None]


def _is_jagged(data: Data) -> bool:
    # A DataLoader turns a tuple of tensors into a list.
    if not isinstance(data, (tuple, list)) or len(data) not in (2, 3):
        return False
    if isinstance(data[0], (torch.Tensor, np.ndarray)):
        return data[0].ndim > 0
    return isinstance(data, tuple) and isinstance(data[0], list)


def _feature_of(batch: Mapping[str, Data], feature: str) -> BagTensors:
    if feature not in batch:
        keys = [str(key) for key in batch]
        raise InvalidArgumentError(
            f"the input lacks the feature {feature!r}{suggestion(feature, keys)}; "
            f"it has {keys!r:.300}"
        )
    return _one_input(batch[feature])


def _with_offsets(feature: str, bags: BagTensors) -> BagTensors:
    ids = bags[0]
    if len(bags) == 1:
        if ids.ndim != 1:
            expect(f"the ids of {feature!r}", ids, torch.int64, ("batch", "length"))
        length = 1 if ids.ndim == 1 else ids.shape[1]
        return [ids.flatten(), torch.arange(ids.shape[0] + 1, device=ids.device) * length]
    offsets = bags[1]
    expect(f"the ids of {feature!r}", ids, torch.int64, ("n",))
    expect(f"the offsets of {feature!r}", offsets, torch.int64, ("batch + 1",))
    if torch.compiler.is_dynamo_compiling():
        torch.ops.sparseloom.require_offsets(offsets, ids, feature)
    else:
        apply(RequireOffsets(feature), offsets, ids)
    for weights in bags[2:]:
        expect(f"the weights of {feature!r}", weights, torch.float32, ids.shape)
    return bags


def _check_batch_sizes(sizes: dict[str, int]) -> None:
    first, *others = sizes.values()
    if any(size != first for size in others):
        raise InvalidArgumentError(f"every feature needs the same batch size, got {sizes}")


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
        _check_batch_sizes({feature: bags[0].shape[0] for feature, bags in inputs.items()})
        return [torch.stack([bags[0] for bags in inputs.values()], dim=1)]
    inputs = {feature: _with_offsets(feature, bags) for feature, bags in inputs.items()}
    _check_batch_sizes({feature: bags[1].shape[0] - 1 for feature, bags in inputs.items()})
    parts = list(inputs.values())
    lengths = torch.cat([bags[1].diff() for bags in parts])
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    joined = [torch.cat([bags[0] for bags in parts]), offsets]
    if any(len(bags) == 3 for bags in parts):
        ones = [torch.ones_like(bags[0], dtype=torch.float32) for bags in parts]
        pairs = zip(parts, ones, strict=True)
        joined.append(torch.cat([bags[2] if len(bags) == 3 else one for bags, one in pairs]))
    return joined
