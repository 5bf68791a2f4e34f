"""Clipping, measuring and `Join` on ranks, beside one process of plain torch."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from helpers import assert_close
from ranks import Ranks, on_every_rank
from recipe import (
    Net,
    PlainNet,
    batches,
    by_norm,
    by_value,
    combined,
    in_groups,
    loss_of,
    optimizers_of,
    plain_training,
    weights,
)
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel

import sparseloom as sl

CLIPS = {
    "none": lambda parameters: None,
    "norm": by_norm,
    "value": by_value,
    "one by one": lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, 0.5, foreach=False),
    "largest": lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, 0.1, math.inf),
}


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as ranks:
        yield ranks


@pytest.mark.parametrize("through", ["model", "groups"])
@pytest.mark.parametrize("clip", list(CLIPS)[1:])
@on_every_rank
def test_torchs_clipping_counts_the_gradient_of_all_ranks(clip, through):
    net = Net()
    wrapped, optimizer = DistributedDataParallel(net), combined(net)
    for ids in batches(sl.get_rank(), 2):
        optimizer.zero_grad()
        loss_of(wrapped, ids).backward()
        CLIPS[clip](net.parameters() if through == "model" else in_groups(optimizer))
        optimizer.step()
    assert_close(weights(net), plain_training(clip=CLIPS[clip]))


@on_every_rank
def test_clamping_makes_no_row_and_needs_no_gradient():
    module = sl.EmbeddingCollection(["a", "b"], 1, init="zeros")
    unused = sl.Embedding(2)
    optimizer = sl.SparseSGD([module, unused], 1.0)
    if sl.get_rank():
        module([[5, 6], [5, 7], [5, 8]]).sum().backward()
    torch.nn.utils.clip_grad_value_(in_groups(optimizer), 1.0)
    optimizer.step()
    found = [[each.flatten().tolist() for each in t.items()] for t in module.tables.values()]
    assert found == [[[5], [-1]], [[6, 7, 8], [-0.5] * 3]]
    assert unused.table.stats()["steps"] == 0


@on_every_rank
def test_one_rank_may_measure_the_dense_weights_and_is_told_what_that_leaves_out():
    net = Net()
    optimizer = combined(net)
    loss_of(net, batches()[0]).backward()
    if sl.get_rank() == 0:
        for measure in (torch.norm, lambda grad: grad.abs().sum()):
            with pytest.warns(RuntimeWarning, match="leaves out the tables"):
                assert measure(net.features.anchor.grad) == 0
        with pytest.raises(sl.InvalidArgumentError, match="`abs` cannot reach.* on every rank"):
            in_groups(optimizer)[-1].grad.abs()
        assert all(each.grad.isfinite().all() for each in in_groups(optimizer))
        with pytest.warns(RuntimeWarning, match="leaves out the tables"):
            torch.nn.utils.clip_grad_norm_(net.parameters(), math.inf)
    optimizer.step()


@pytest.mark.parametrize("is_flat", [False, True])
@on_every_rank
def test_averaging_dense_gradients_by_hand_does_not_divide_the_tables_twice(is_flat):
    net = Net()
    optimizer = combined(net)
    for ids in batches(sl.get_rank(), 2):
        optimizer.zero_grad()
        loss_of(net, ids).backward()
        grads = [each.grad for each in net.parameters()]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for grad in [torch.cat([each.flatten() for each in grads])] if is_flat else grads:
                dist.all_reduce(grad)
                grad /= 2
        if is_flat:
            for each, mean in zip(grads, grad.split([g.numel() for g in grads]), strict=True):
                each.copy_(mean.view_as(each))
        assert is_flat != any("averages them by itself" in str(each.message) for each in caught)
        optimizer.step()
    assert_close(weights(net), plain_training())


@on_every_rank
def test_an_overflow_in_one_ranks_table_leaves_out_the_whole_step_on_all():
    net, scaler = Net(), torch.amp.GradScaler("cpu", 1024)
    wrapped, optimizer = DistributedDataParallel(net), combined(net)
    own = batches(sl.get_rank(), 2)
    for number, ids in enumerate([*own[:2], own[0], *own[2:]]):
        optimizer.zero_grad()
        scaler.scale(loss_of(wrapped, ids)).backward()
        if number == 2 and sl.get_rank():
            (net.history(ids).sum() * math.inf).backward(inputs=[net.history.anchor])
        scaler.unscale_(optimizer)
        by_norm(in_groups(optimizer))
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    assert_close(weights(net), plain_training(clip=by_norm))


def plain_uneven_training(short, accumulate, clip, by_all):
    net = PlainNet()
    optimizers = optimizers_of(net)
    for number, parts in enumerate(zip(batches(0, 2), batches(1, 2), strict=True)):
        parts = parts if number < short else parts[1:]
        for ids in parts:
            (loss_of(net, ids) / (2 if by_all else len(parts))).backward()
        if (number + 1) % accumulate == 0:
            clip(list(net.parameters()))
            for optimizer in optimizers:
                optimizer.step()
            net.zero_grad()
    return weights(net)


@pytest.mark.parametrize(
    ("short", "accumulate", "clip", "by_all"),
    [
        (3, 1, "none", True),
        (0, 1, "norm", True),
        (8, 1, "norm", True),
        (2, 2, "value", True),
        (4, 2, "ours", True),
        (3, 1, "norm", False),
    ],
)
@on_every_rank
def test_a_rank_with_less_data_follows_under_join(short, accumulate, clip, by_all):
    net, scaler = Net(), torch.amp.GradScaler("cpu", enabled=clip == "norm")
    wrapped, optimizer = DistributedDataParallel(net), combined(net)
    own = batches(sl.get_rank(), 2)[: None if sl.get_rank() else short]
    with Join([wrapped, optimizer], divide_by_initial_world_size=by_all):
        for number, ids in enumerate(own, 1):
            wrapped.require_backward_grad_sync = number % accumulate == 0
            scaler.scale(loss_of(wrapped, ids)).backward()
            if number % accumulate == 0:
                scaler.unscale_(optimizer)
                if clip == "ours":
                    sl.clip_grad_norm_(net, 0.5)
                else:
                    CLIPS[clip](net.parameters())
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    expected = plain_uneven_training(short, accumulate, CLIPS.get(clip, by_norm), by_all)
    assert_close(weights(net), expected)


@pytest.mark.parametrize("traced", [False, True])
@on_every_rank
def test_sparse_optimizers_alone_under_join_with_schedules_and_several_epochs(traced):
    modules = [sl.Embedding(1, init="zeros") for _ in range(2)]
    optimizers = [sl.SparseSGD(each, 1.0, average=False) for each in modules]

    def step(ids):
        for module, optimizer in zip(modules, optimizers, strict=True):
            module(ids).sum().backward()
            optimizer.step()

    step, join = sl.trace(step, state=optimizers) if traced else step, Join(optimizers)
    for longer in (0, 1):
        with join, warnings.catch_warnings(action="ignore"):
            for number in range(3 if sl.get_rank() == longer else 1):
                optimizers[1].param_groups[0]["lr"] = 0.5**number
                step(torch.tensor([7]))
    assert [each([7]).item() for each in modules] == [-8, -5.5]


@on_every_rank
def test_a_bad_gradient_under_join_is_raised_where_it_arose_and_training_goes_on():
    module = sl.Embedding(1, init="zeros")
    optimizer = sl.SparseSGD(module, 1.0, average=False)
    with Join([optimizer]):
        if sl.get_rank():
            (module([7]).sum() * math.nan).backward()
            optimizer.step()
            with pytest.raises(sl.CommitError, match="NaN"):
                optimizer.wait()
            module([7]).sum().backward()
            optimizer.step()
    assert module([7]).item() == -1


@on_every_rank
def test_join_can_end_all_ranks_early():
    module = sl.Embedding(1, init="zeros")
    optimizer = sl.SparseSGD(module, 1.0, average=False)
    early = Join([optimizer], throw_on_early_termination=True)
    with pytest.raises(RuntimeError, match="exhausted"), early:
        for _ in range(2 + sl.get_rank()):
            module([7]).sum().backward()
            optimizer.step()
    assert module([7]).item() == -4


@on_every_rank
def test_join_needs_the_model_before_its_optimizer():
    net = Net()
    with pytest.raises(sl.InvalidArgumentError, match="list the model before"):
        Join([combined(net), DistributedDataParallel(net)])
