"""One step of training, and its optimizers."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from ... import SparseAdagrad, average_gradients, get_world_size, trace
from ..columns.inputs import Ids
from .models import Model

DENSE_LR = 2e-3
WEIGHTS_LR = 0.2
VECTORS_LR = 0.05
# Adagrad's first step is as large for an id seen once as for one seen a thousand times. Starting
# its sums at a few rows' worth of squared gradient keeps rare ids close to zero.
WEIGHTS_PRIOR = 2.0
VECTORS_PRIOR = 1.0
# So a squared error curves as the log-loss does at even odds.
_SQUARES_PER_NAT = 8


def make_optimizers(model: Model, divisor: int) -> tuple[torch.optim.Adam, SparseAdagrad]:
    """A batch's summed loss is divided by `divisor`, which is usually the batch size."""
    dense = torch.optim.Adam([model.bias, *model.interaction.parameters()], DENSE_LR, fused=True)
    tables = SparseAdagrad(
        [
            {"params": module, "lr": lr, "initial_accumulator_value": prior / divisor**2}
            for module, lr, prior in (
                (model.weights, WEIGHTS_LR, WEIGHTS_PRIOR),
                (model.vectors, VECTORS_LR, VECTORS_PRIOR),
            )
        ],
        lr=VECTORS_LR,
    )
    return dense, tables


def make_step(
    model: Model,
    dense: torch.optim.Adam,
    tables: SparseAdagrad,
    divisor: int,
    is_numeric: bool,
    eager: bool,
) -> Callable[..., torch.Tensor]:
    """Return a function that trains on the tensors of a `Batch` and returns their summed loss."""
    # Not the mean: the rows of a short batch or share must not weigh more than the others.
    # Gradients are averaged over the ranks, which does the rest of the division.
    own_divisor = divisor / get_world_size() * (_SQUARES_PER_NAT if is_numeric else 1)
    loss_of = F.mse_loss if is_numeric else F.binary_cross_entropy_with_logits

    def step(
        ids: Ids, numbers: torch.Tensor, mask: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        dense.zero_grad()
        tables.zero_grad()
        loss = loss_of(model(ids, numbers, mask), labels, reduction="sum")
        torch.autograd.backward(loss / own_divisor)
        average_gradients(model)
        dense.step()
        tables.step()
        return loss.detach()

    return step if eager else trace(step, state=[model, dense, tables])
