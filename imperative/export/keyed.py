"""TorchRec's `KeyedJaggedTensor` as an argument, which a loaded model reads without TorchRec.

The graph takes its values, its lengths as int64 [batch, keys], and its weights if it has any.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...core.errors import InvalidArgumentError
from ..nn.inputs import bags_by_feature, has_bag_per_sample, offsets_from

LENGTHS_LABEL = ".lengths()"


def keyed_tensors(batch: Any, keys: Sequence[str], label: str) -> dict[str, torch.Tensor]:
    """The graph's inputs by their labels, with the features in the order of `keys`.

    With `inverse_indices`, each sample gets its own copy of its bags.
    """
    values, weights, own = batch.values(), batch.weights_or_none(), list(batch.keys())
    lengths = batch.lengths().long()
    if not has_bag_per_sample(batch):
        ids, offsets, *scales = zip(*bags_by_feature(batch, own).values(), strict=True)
        values, lengths = torch.cat(ids).to(values.dtype), torch.stack(offsets).diff().flatten()
        weights = None if weights is None else torch.cat(scales[0]).to(weights.dtype)
    if not own or lengths.numel() % len(own) or lengths.sum() != len(values):
        raise InvalidArgumentError(
            f"{label} has {lengths.numel()} lengths that add up to {lengths.sum()}, for "
            f"{len(own)} keys and {len(values)} values; give each key a length for each sample"
        )
    lengths = lengths.reshape(len(own), lengths.numel() // len(own))
    if own != list(keys):
        order, sizes = list(map(own.index, keys)), lengths.sum(1).tolist()
        parts = torch.arange(len(values), device=values.device).split(sizes)
        places = torch.cat([parts[each] for each in order])
        values, lengths = values[places], lengths[order]
        weights = None if weights is None else weights[places]
    found = {f"{label}.values()": values, label + LENGTHS_LABEL: lengths.T}
    return found if weights is None else found | {f"{label}.weights()": weights}


def keyed_like(example: Any, tensors: Iterator[torch.Tensor], keys: Sequence[str] = ()) -> Any:
    """A batch like `example`, from the next of the graph's inputs, perhaps with other `keys`."""
    values, by_sample = next(tensors), next(tensors)
    lengths = torch.cat(by_sample.unbind(1))
    dtype = example.lengths().dtype
    return _traceable(example.__class__)(
        keys=list(keys or example.keys()),
        values=values,
        weights=None if example.weights_or_none() is None else next(tensors),
        lengths=lengths.to(dtype),
        offsets=offsets_from(lengths).to(dtype),
        stride=by_sample.shape[0],
    )


@functools.cache
def _traceable(kind: Any) -> Any:
    """A subclass that takes its features apart in the graph. TorchRec does that in Python."""
    from torchrec import JaggedTensor

    class Traceable(kind):  # type: ignore[misc]
        def to_dict(self, compute_offsets: bool = True) -> dict[str, Any]:
            dtypes = self.values().dtype, self.lengths().dtype
            return {
                key: JaggedTensor(
                    values.to(dtypes[0]),
                    weights[0] if weights else None,
                    offsets.diff().to(dtypes[1]),
                    offsets.to(dtypes[1]),
                )
                for key, (values, offsets, *weights) in bags_by_feature(self, self.keys()).items()
            }

        def __getitem__(self, key: str) -> Any:
            return self.to_dict()[key]

    return Traceable
