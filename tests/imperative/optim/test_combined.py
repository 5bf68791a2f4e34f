import copy
import io
import math

import pytest
import torch
from helpers import assert_close, assert_equal, refused
from recipe import (
    Net,
    batches,
    combined,
    in_groups,
    loss_of,
    optimizers_of,
    plain_training,
    weights,
)
from torch.optim import lr_scheduler

import sparseloom as sl

SCHEDULES = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 8),
    "cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 20, cycle_momentum=False),
}


def steps(net, optimizers, some, schedules=(), wrap=lambda step, state: step):
    def step(ids):
        for each in optimizers:
            each.zero_grad()
        loss_of(net, ids).backward()
        for each in (*optimizers, *schedules):
            each.step()

    step = wrap(step, state=[net, *optimizers])
    for ids in some:
        step(ids)
    return step


def test_a_closure_runs_once_for_all_members():
    net, calls = Net(), []
    optimizer = combined(net)
    for ids in batches():

        def closure(ids=ids):
            optimizer.zero_grad()
            calls.append(loss_of(net, ids))
            calls[-1].backward()
            return calls[-1]

        with torch.no_grad():
            assert optimizer.step(closure) is calls[-1]
    assert len(calls) == len(batches())
    assert_close(weights(net), plain_training())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("name", SCHEDULES)
def test_one_schedule_reaches_every_member(name, traced):
    net, apart = Net(), Net()
    optimizer, members = combined(net), optimizers_of(apart)
    options = {"wrap": sl.trace} if traced else {}
    step = steps(net, [optimizer], batches(), [SCHEDULES[name](optimizer)], **options)
    steps(apart, members, batches(), [SCHEDULES[name](each) for each in members])
    assert_equal(weights(net), weights(apart))
    assert not traced or step.trace_count == 1


def test_a_traced_function_that_reads_a_rate_sees_it_change():
    optimizer = combined(Net())
    read = sl.trace(lambda x: x * optimizer.param_groups[1]["lr"], state=[optimizer])
    for rate in (0.5, 0.25):
        optimizer.param_groups[1]["lr"] = rate
        assert read(torch.ones(1)).item() == rate


def test_the_groups_have_each_weight_and_table_once():
    net = Net()
    dense, sparse = torch.optim.Adam(net.named_parameters()), sl.SparseSGD(net)
    optimizer = sl.CombinedOptimizer(sl.CombinedOptimizer(dense), sparse)
    assert optimizer.optimizers == (dense, sparse)
    assert optimizer.param_groups[0]["param_names"] == ["head.weight", "head.bias"]
    assert len(in_groups(optimizer)) == 4 and len(in_groups(dense)) == 4
    added = torch.nn.Parameter(torch.ones(1))
    with refused("one of its .optimizers"):
        optimizer.add_param_group({"params": [added]})
    dense.add_param_group({"params": [("added", added)]})
    optimizer.param_groups[0]["params"] = [net.head.bias, net.head.weight]
    assert in_groups(dense)[2] is net.head.bias and in_groups(optimizer)[2] is added
    assert "lr: 0.001" in repr(optimizer)


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("way", ["state dict", "checkpoint", "members", "pickle", "deep copy"])
def test_training_resumes_to_the_bit(way, tmp_path):
    net, fresh = Net(), Net()
    optimizer, optimizers = combined(net), [combined(fresh)]
    steps(net, [optimizer], batches()[:3])
    optimizer.param_groups[1]["lr"] = 0.1
    if way == "state dict":
        optimizers[0].load_state_dict(through_a_file(optimizer.state_dict()))
        fresh.load_state_dict(net.state_dict())
    elif way in ("checkpoint", "members"):
        optimizers = optimizers if way == "checkpoint" else optimizers[0].optimizers
        sl.save_checkpoint(tmp_path, net, optimizer)
        sl.load_checkpoint(tmp_path, fresh, optimizers)
    elif way == "pickle":
        fresh, *optimizers = through_a_file((net, optimizer), weights_only=False)
    else:
        fresh, *optimizers = copy.deepcopy((net, optimizer))
    steps(net, [optimizer], batches()[3:])
    steps(fresh, optimizers, batches()[3:])
    assert_equal(weights(fresh), weights(net))


def test_a_state_dict_of_other_members_is_refused():
    dense, sparse = optimizers_of(Net())
    for saved in (sl.CombinedOptimizer(sparse, dense).state_dict(), dense.state_dict()):
        with refused("combine the same ones"):
            combined(Net()).load_state_dict(saved)


def test_hooks_run():
    optimizer, seen = combined(Net()), []
    for name in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            register = getattr(optimizer, f"register_{name}_{when}_hook")
            register(lambda *_, note=f"{when} {name}": seen.append(note))
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert len(set(seen)) == len(seen) == 6


@pytest.mark.parametrize("where", ["table", "dense"])
def test_an_overflow_anywhere_leaves_out_the_whole_step(where):
    net, scaler = Net(), torch.amp.GradScaler("cpu", 1024)
    optimizer = combined(net)
    for number, ids in enumerate([batches()[0], *batches()]):
        optimizer.zero_grad()
        scaler.scale(loss_of(net, ids)).backward()
        if number == 0:
            ((net.history(ids) if where == "table" else net.head.bias).sum() * math.inf).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    assert_close(weights(net), plain_training())


def test_a_bad_gradient_of_a_table_stops_the_dense_step_too():
    net = Net()
    optimizer, before = combined(net), weights(net)
    (loss_of(net, batches()[0]) + net.history([[1]]).sum() * math.nan).backward()
    with pytest.raises(sl.CommitError):
        optimizer.step()
    assert_equal(weights(net), before)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (lambda net: [], "one or more optimizers"),
        (lambda net: [optimizers_of(net)], r"got \['tuple'\]"),
        (lambda net: [sl.SparseSGD(net), sl.SparseSGD(net.history)], "the same parameter or table"),
        (lambda net: [torch.optim.SGD(net.parameters())] * 2, "the same parameter or table"),
        (lambda net: [torch.optim.LBFGS(net.parameters()), sl.SparseSGD(net)], "LBFGS calls"),
    ],
)
def test_members_that_cannot_be_combined(members, message):
    with refused(message):
        sl.CombinedOptimizer(*members(Net()))


def test_a_change_of_the_state_reaches_the_member_and_one_of_the_lists_is_refused():
    net = Net()
    optimizer = combined(net)
    loss_of(net, batches()[0]).backward()
    optimizer.step()
    dense = optimizer.optimizers[0]
    del optimizer.state[net.head.bias]
    assert net.head.weight in dense.state and net.head.bias not in dense.state
    optimizer.state = {}
    assert not dense.state
    for listing in (optimizer.param_groups, optimizer.param_groups[0]["params"]):
        with refused("change a member's own"):
            listing.append({})
