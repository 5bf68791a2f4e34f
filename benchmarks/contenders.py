"""A training step of the tables alone: ours, FBGEMM's and torch's. Each returns the pooled rows."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from workload import (
    EPS,
    LR,
    Shape,
    filled_collection,
    initial_rows,
    module_inputs,
    random_ids,
    raw_ids_of,
)

import sparseloom as sl

Contender = Callable[[int], torch.Tensor]


def training_step(look_up: Any, inputs: list[Any], grad: torch.Tensor, optimizer: Any) -> Contender:
    def step(number: int) -> torch.Tensor:
        optimizer.zero_grad()
        found = look_up(inputs[number])
        found.backward(grad)
        optimizer.step()
        return found

    return step


def sparseloom_step(
    shape: Shape,
    batches: list[torch.Tensor],
    grad: torch.Tensor,
    optimizer_name: str = "SparseRowwiseAdagrad",
    options: Mapping[str, Any] | None = None,
) -> Contender:
    if shape.ids == "new":
        raw_ids, generator = (
            torch.empty(shape.tables, 0, dtype=torch.int64),
            np.random.default_rng(1),
        )
        ids = [random_ids(generator, *rows.shape) for rows in batches]
    else:
        raw_ids = raw_ids_of(shape)
        ids = [raw_ids.gather(1, rows) for rows in batches]
    collection = filled_collection(shape.dim, raw_ids, **options or {}).to(grad.device)
    optimizer = getattr(sl, optimizer_name)(collection, lr=LR, eps=EPS)
    return training_step(collection, module_inputs(shape, ids), grad, optimizer)


def fbgemm_tables(
    shape: Shape,
    optimizer: str = "EXACT_ROWWISE_ADAGRAD",
    dtype: str = "FP32",
    dims: Sequence[int] = (),
    on_gpu: bool = False,
) -> Any:
    """For a GPU they lie in managed memory, and the GPU caches a fifth of the rows."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
    from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

    place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    if on_gpu:
        place = fbgemm.EmbeddingLocation.MANAGED_CACHING, fbgemm.ComputeDevice.CUDA
    tables = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(shape.rows, dim, *place) for dim in dims or [shape.dim] * shape.tables],
        optimizer=EmbOptimType[optimizer],
        weights_precision=SparseType[dtype],
        learning_rate=LR,
        eps=EPS,
        cache_load_factor=0.2,
    )
    rows = functools.cache(initial_rows)
    for weights in tables.split_embedding_weights():
        weights.copy_(rows(weights.shape[1], shape.rows))
    return tables


def fbgemm_step(
    shape: Shape, batches: list[torch.Tensor], grad: torch.Tensor, *how: str
) -> Contender:
    tables, flat_grad = fbgemm_tables(shape, *how, on_gpu=grad.is_cuda), grad.flatten(1)
    offsets = torch.arange(shape.tables * shape.batch + 1, device=grad.device) * shape.bag

    def step(number: int) -> torch.Tensor:
        pooled = tables(batches[number].flatten().to(grad.device), offsets)
        pooled.backward(flat_grad)
        return pooled.view(grad.shape)

    return step


def torch_step(
    shape: Shape, batches: list[torch.Tensor], grad: torch.Tensor, optimizer_name: str = "Adagrad"
) -> Contender:
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    rows = initial_rows(shape.dim, shape.rows)
    make = functools.partial(torch.nn.EmbeddingBag.from_pretrained, mode="sum", sparse=True)
    bags = [make(rows.clone(), freeze=False) for _ in range(shape.tables)]
    optimizer = getattr(torch.optim, optimizer_name)([bag.weight for bag in bags], lr=LR, eps=EPS)
    offsets = torch.arange(shape.batch) * shape.bag

    def step(number: int) -> torch.Tensor:
        optimizer.zero_grad()
        pairs = zip(bags, batches[number], strict=True)
        pooled = torch.stack([bag(ids, offsets) for bag, ids in pairs], dim=1).to(grad.device)
        pooled.backward(grad)
        optimizer.step()
        return pooled

    return step


def check_agreement(
    ours: Contender, *peers: Callable[[int], Any], tolerance: float = 1e-5
) -> torch.Tensor:
    """All start from the same rows, and have the same ones after a step that changes them.

    Returns the first result.
    """
    results = [[torch.as_tensor(step(0)).detach() for _ in range(2)] for step in (ours, *peers)]
    assert not torch.allclose(*results[0], atol=1e-3)
    for theirs in results[1:]:
        torch.testing.assert_close(theirs, results[0], atol=tolerance, rtol=0)
    return results[0][0]
