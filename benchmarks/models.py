"""Features of mixed dims, an unpooled history, and TorchRec's DLRM before and after conversion."""

import copy
import itertools
import warnings
from typing import Any

import torch
from contenders import Contender, check_agreement, fbgemm_tables, training_step
from timing import median_ms, print_head, print_row
from workload import EPS, FEATURES, LR, ROWS, Shape, initial_rows, raw_ids_of, row_numbers

import sparseloom as sl

ROUNDS, STEPS = 9, 4
BATCHES = (ROUNDS + 1) * (STEPS + 1) + 1
DIMS = list(itertools.islice(itertools.cycle([8, 16, 32, 64, 128]), len(FEATURES)))


def mixed_dims() -> tuple[Contender, Contender]:
    shape = Shape(0)
    batches, raw_ids = row_numbers(shape, BATCHES, 2), raw_ids_of(shape)
    module = sl.EmbeddingDict(dict(zip(FEATURES, map(sl.Feature, DIMS), strict=True)))
    for table, own in zip(module.tables.values(), raw_ids, strict=True):
        table.put(own, initial_rows(table.dim))
    optimizer = sl.SparseRowwiseAdagrad(module, lr=LR, eps=EPS)
    inputs = [dict(zip(FEATURES, raw_ids.gather(1, rows), strict=True)) for rows in batches]
    grads = [torch.randn(shape.batch, dim) for dim in DIMS]
    tables, joined = fbgemm_tables(shape, dims=DIMS), torch.cat(grads, 1)
    offsets = torch.arange(shape.tables * shape.batch + 1)

    def ours(number: int) -> Any:
        pooled = list(module(inputs[number]).values())
        torch.autograd.backward(pooled, grads)
        optimizer.step()
        return pooled

    def theirs(number: int) -> torch.Tensor:
        pooled = tables(batches[number].flatten(), offsets)
        pooled.backward(joined)
        return pooled

    check_agreement(lambda number: torch.cat(ours(number), 1), theirs)
    return ours, theirs


def history() -> tuple[Contender, Contender]:
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    shape, rows = Shape(64, bag=50, batch=1024, tables=1), initial_rows(64)
    batches = [each.view(shape.batch, shape.bag) for each in row_numbers(shape, BATCHES, 2)]
    raw_ids, grad = raw_ids_of(shape)[0], torch.randn(shape.batch, shape.bag, shape.dim)
    module = sl.EmbeddingDict({"history": sl.Feature(shape.dim, mode=None)})
    module.tables["history"].put(raw_ids, rows)
    plain = torch.nn.Embedding.from_pretrained(rows, freeze=False, sparse=True)
    inputs = [{"history": raw_ids[each]} for each in batches]
    options = {"lr": LR, "initial_accumulator_value": 0.1}
    ours, theirs = (
        sl.SparseAdagrad(module, **options),
        torch.optim.Adagrad([plain.weight], **options),
    )
    steps = (
        training_step(lambda each: module(each)["history"], inputs, grad, ours),
        training_step(plain, batches, grad, theirs),
    )
    check_agreement(*steps)
    return steps


def dlrm() -> tuple[Contender, Contender]:
    import torchrec
    from torchrec.models.dlrm import DLRM

    shape = Shape(16)
    configs = [
        torchrec.EmbeddingBagConfig(ROWS, 16, f"of {f}", feature_names=[f]) for f in FEATURES
    ]
    original = DLRM(torchrec.EmbeddingBagCollection(configs), 13, [64, 16], [256, 64, 1])
    converted = sl.from_torchrec(copy.deepcopy(original))
    # Without this, each of the original's steps would go over all rows.
    for each in original.modules():
        if isinstance(each, torch.nn.EmbeddingBag):
            each.sparse = True
    values = [rows.flatten() for rows in row_numbers(shape, BATCHES, 2)]
    lengths = torch.ones(shape.tables * shape.batch, dtype=torch.int32)
    dense, labels = torch.randn(shape.batch, 13), (torch.rand(shape.batch, 1) < 0.1).float()

    def step_of(model: torch.nn.Module, *sparse: torch.optim.Optimizer) -> Contender:
        optimizers = [torch.optim.SGD(model.parameters(), 0.1), *sparse]

        def step(number: int) -> torch.Tensor:
            model.zero_grad()
            logits = model(
                dense, torchrec.KeyedJaggedTensor(FEATURES, values[number], None, lengths)
            )
            torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
            for each in optimizers:
                each.step()
            return logits

        return step

    steps = step_of(converted, sl.SparseSGD(converted, 0.1)), step_of(original)
    check_agreement(*steps)
    return steps


def main() -> None:
    print_head("Work", "Peer", "Sparseloom, ms", "Peer, ms", "x peer")
    for work, peer, make in (
        ("26 features of dims 8 to 128", "FBGEMM", mixed_dims),
        ("1,024 histories of 50, dim 64", "`nn.Embedding(sparse=True)`", history),
        ("DLRM, batch 4,096", "TorchRec", dlrm),
    ):
        times = median_ms(dict(zip("ab", make(), strict=True)), (1,), ROUNDS, STEPS)
        ours, theirs = (each[1] for each in times.values())
        print_row(work, peer, ours, theirs, theirs / ours)
    print(f"\nDLRM's samples a second: {4096e3 / ours:,.0f}; before, {4096e3 / theirs:,.0f}")
