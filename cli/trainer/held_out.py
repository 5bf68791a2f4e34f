"""Scores a model on the held-out rows, and finds there how to blend its two parts."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain

import torch
import torch.nn.functional as F

from ... import all_reduce_sum, hash_ids
from ...core.native.arrays import Floats, Words
from ..columns.categories import category_ids
from ..columns.inputs import Inputs
from ..data.batches import BatchReader
from ..data.dataset import VALID, Dataset, ExampleReader
from .metrics import Errors, GroupScores, Scores, group_scores
from .models import Model, score

_STEPS_TO_NETWORK = 20
# Above 1 too, since dropout leaves a strong interaction too weak.
_SHARES = torch.arange(31, dtype=torch.float64) / _STEPS_TO_NETWORK
# In nats. A few hundred rows say little about the share, and on so few the regression is better.
_DOUBT_OF_NETWORK = 5.0
_MOST_ROWS_KEPT = 1 << 22

Outputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""The regression's, the network's, and the labels."""


def held_out_scores(model: Model, reader: BatchReader, dataset: Dataset) -> dict[str, float]:
    """Some fields of an `Epoch`, the same on every rank."""

    def all_outputs() -> Iterator[Outputs]:
        with closing(reader.held_out()) as pieces:
            for examples in pieces:
                yield *_outputs(model, examples.inputs), torch.from_numpy(examples.labels)

    blend, scale, kept = {"network_share": 1.0}, dataset.label_scale, None
    if model.regression is not None:
        kept = list(all_outputs()) if dataset.rows(VALID) <= _MOST_ROWS_KEPT else None
        blend = _find_blend(kept or all_outputs(), dataset)
    totals = Scores() if scale is None else Errors()
    for linear, network, labels in kept or all_outputs():
        totals.add(torch.lerp(linear, network, blend["network_share"]), labels)
    totals.totals = all_reduce_sum(totals.totals)
    if isinstance(totals, Scores):
        return {"log_loss": totals.log_loss, "auc": totals.auc, **blend}
    unit = scale.unit if scale else 1.0
    return {"rmse": unit * totals.rmse, "mae": unit * totals.mae, **blend}


def scores_in_groups(model: Model, share: float, dataset: Dataset, column: str) -> GroupScores:
    """One rank scores all rows, since a group's may be anywhere. Rows without one do not count."""

    def pieces() -> Iterator[tuple[Words, Floats, Floats]]:
        with ExampleReader(dataset, VALID, [column]) as reader:
            for block in filter(lambda block: block.rows[VALID], dataset.blocks):
                table, kinds, rows = reader.text(block)
                examples = reader.encoded(table, kinds, rows)
                groups = category_ids(table.columns[column].take(rows))
                logits = torch.lerp(*_outputs(model, examples.inputs), share).numpy()
                counts = groups != int(hash_ids([""]))
                yield groups[counts], logits[counts], examples.labels[counts]

    return group_scores(pieces(), dataset.rows(VALID))


def _outputs(model: Model, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    network, linear = score(model, inputs, model.bias.device), model.regression
    return network if linear is None else score(linear, inputs, model.bias.device), network


def _find_blend(outputs: Iterable[Outputs], dataset: Dataset) -> dict[str, float]:
    """The share is the posterior mean, which depends less on luck than the best one does."""
    scale, rows = dataset.label_scale, dataset.rows(VALID)
    loss = F.binary_cross_entropy_with_logits if scale is None else F.mse_loss
    mean = torch.tensor(dataset.positive_share).logit() if scale is None else 0
    totals = torch.zeros(len(_SHARES) + 1, dtype=torch.float64)
    for piece in outputs:
        linear, network, labels = (each.double() for each in piece)
        blends = (torch.lerp(linear, network, share) for share in _SHARES)
        for number, blend in enumerate(chain(blends, [torch.zeros_like(labels) + mean])):
            totals[number] += loss(blend, labels, reduction="sum")
    totals = all_reduce_sum(totals)
    losses, of_the_mean, alone = totals[:-1], totals[-1], float(totals[_STEPS_TO_NETWORK])
    nats = losses if scale is None else rows / 2 * losses.clamp(min=1e-30).log()
    # Beyond a network that has learnt nothing, the blend would only turn the regression round.
    nats = nats.masked_fill((_SHARES > 1) & (alone >= of_the_mean), torch.inf)
    share = float((torch.softmax(-nats - _DOUBT_OF_NETWORK * _SHARES, 0) * _SHARES).sum())
    own_loss = alone / rows if scale is None else scale.unit * (alone / rows) ** 0.5
    # Rounded, or the order in which the losses were added would show in the model.
    return {"network_share": round(share, 2), "network_loss": own_loss}
