"""`clip_grad_norm_`, over dense weights and tables together."""

import math

import torch

from ...comm.job import joined_job
from ...core.checks import check_float
from ...core.dispatch import apply
from ...core.errors import InvalidArgumentError
from ...ops.optim.clipping import GradientNorms, ScaleGradients
from ..distributed.sharded_tensors import gathered
from ..gradients import together
from ..nn.table_module import tables_in
from ..table import references


@torch.no_grad()
def clip_grad_norm_(
    model: torch.nn.Module,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """Scale all gradients by one factor, the tables' too.

    In a job all ranks call it, and get one factor: tables count with their gradients averaged over
    the ranks, and the dense weights with the largest rank's norm.

    Args:
        model: The model itself, not its parameters.
        max_norm: The largest joint norm that stays.
        norm_type: The norm's order, which may be `inf`.
        error_if_nonfinite: Raise if the norm is NaN or infinite.

    Returns:
        The norm before, as torch would give it if the tables were dense weights.

    Raises:
        InvalidArgumentError: An argument is out of range, or `error_if_nonfinite` applies.
    """
    found = list(tables_in(model))
    tables = references(found)
    max_norm = max_norm if max_norm == math.inf else check_float("max_norm", max_norm)
    norm_type = math.inf if norm_type in (math.inf, "inf") else check_float("norm_type", norm_type)
    if norm_type == 0:
        raise InvalidArgumentError("norm_type must be above 0, got 0")
    weights = [each for each in model.parameters() if each.grad is not None and each.numel()]
    grads = [each.grad for each in weights if each.grad is not None]
    dense = gathered(torch.nn.utils.get_total_norm(grads, norm_type)).float()
    if (job := joined_job()) is None or job.size == 1:
        (norms,) = apply(GradientNorms(tables, norm_type))
    else:
        dense = together.largest(found, dense)
        norms = together.norms(found, norm_type, each=False) if tables else dense.new_zeros(1)
    total: torch.Tensor = torch.linalg.vector_norm(
        torch.cat([dense.reshape(1), norms.to(dense.device)]), norm_type
    )
    if error_if_nonfinite and not total.isfinite():
        raise InvalidArgumentError(f"the gradients' norm is {total.item()}, and cannot be clipped")
    # A table's overflow must not spoil dense gradients, which `GradScaler` has found finite.
    for_dense = torch.where((max_norm / total).isnan(), dense.to(total.device), total)
    torch.nn.utils.clip_grads_with_norm_(weights, max_norm, for_dense)
    apply(ScaleGradients(tables), (max_norm / (total + 1e-6)).clamp(max=1.0))
    return total
