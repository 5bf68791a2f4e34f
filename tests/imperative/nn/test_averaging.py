import copy
import gc
import io
import pickle
import warnings

import pytest
import torch
from helpers import assert_close, assert_equal, refused
from recipe import Net, PlainNet, batches, combined, loss_of, plain_training, weights
from table_servers import on_stores
from torch.optim import swa_utils

import sparseloom as sl

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

RULES = {
    "mean": {},
    "ema": {"avg_fn": swa_utils.get_ema_avg_fn(0.7)},
    "ema of lists": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.7), "use_buffers": True},
}


def plain_average(**rule):
    net = PlainNet()
    averaged = swa_utils.AveragedModel(net, **rule)
    plain_training(net=net, after_step=averaged.update_parameters)
    return weights(averaged.module)


@pytest.mark.parametrize("rule", RULES)
def test_rows_are_averaged_as_those_of_nn_embedding(rule):
    net = Net()
    averaged, loaded = (sl.AveragedModel(net, **RULES[rule]) for _ in range(2))
    assert_close(plain_training(net=net, after_step=averaged.update_parameters), plain_training())
    assert_close(weights(averaged.module), plain_average(**RULES[rule]))
    assert averaged.module.history.table is averaged.module.features.tables["item"]
    loaded.load_state_dict(averaged.state_dict())
    for each in (averaged, loaded):
        each.update_parameters(torch.compile(net))
    assert_equal(loaded.state_dict(), averaged.state_dict())


@on_stores("embedded", "shards")
def test_the_average_of_a_bounded_table_of_halves_follows_its_rows_in_float32(store):
    module = sl.Embedding(1, table=store.create_table("t", 1, max_rows=30, dtype="bfloat16"))
    averaged = sl.AveragedModel(module, avg_fn=swa_utils.get_ema_avg_fn(0.999))
    for step in range(20):
        module.table.put([-1], [[1.0 + bool(step)]], pin=True)
        module.table.put(torch.arange(10) + 10 * step, torch.ones(10, 1))
        averaged.update_parameters(module)
    assert_equal(averaged.module.table.items()[0], module.table.items()[0])
    assert averaged([-1]).item() == pytest.approx(2 - 0.999**19)


def test_before_an_update_it_is_a_copy_and_the_first_update_takes_a_new_seed():
    module = sl.Embedding.from_pretrained(torch.ones(2, 2))
    averaged = sl.AveragedModel(module)
    assert_equal(averaged([1, 5]), module([1, 5]))
    module.load_state_dict(sl.Embedding(2).state_dict())
    averaged.update_parameters(module)
    assert_equal(averaged([1, 5]), module([1, 5]))
    with refused("not those that are being averaged"):
        averaged.update_parameters(Net())


@pytest.mark.parametrize("whose", ["ours", "torch's"])
def test_an_average_of_the_dense_weights_alone_has_the_latest_rows(whose):
    net, is_ours = Net(), whose == "ours"
    averaged = (
        sl.AveragedModel(net, average_rows=False) if is_ours else swa_utils.AveragedModel(net)
    )
    latest = plain_training(net=net, after_step=averaged.update_parameters)
    if not is_ours:
        with pytest.warns(RuntimeWarning, match="takes the model's latest rows"):
            averaged(batches()[0])
        assert averaged.module.history.table is not net.history.table
    assert_close(weights(averaged.module), [*latest[:2], *plain_average()[2:]])


def pairs(average, net):
    return zip(average.parameters(), net.parameters(), strict=True)


def assign_data(average, net):
    for ours, theirs in pairs(average, net):
        ours.data = 0.9 * ours.data + 0.1 * theirs.data


def through_state_dicts(average, net):
    for ours, theirs in zip(average.state_dict().values(), net.state_dict().values(), strict=True):
        if ours.shape == theirs.shape and ours.is_floating_point():
            ours.lerp_(theirs, 0.1)


BY_HAND = {
    "in place": lambda *both: [ours.lerp_(theirs, 0.1) for ours, theirs in pairs(*both)],
    "data": lambda *both: [a.data.mul_(0.9).add_(b.data, alpha=0.1) for a, b in pairs(*both)],
    "foreach": lambda *both: torch._foreach_lerp_(*zip(*pairs(*both), strict=True), 0.1),
    "assigned": assign_data,
    "state dicts": through_state_dicts,
}


def after_saving(average):
    file = io.BytesIO()
    torch.save(average, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False).state_dict()


@pytest.mark.parametrize("use", [after_saving, Net.state_dict, lambda net: net(batches()[0])])
@pytest.mark.parametrize("way", BY_HAND)
def test_an_average_by_hand_never_keeps_the_rows_of_its_first_day(way, use):
    net = Net()
    for table, rows in zip(net.features.tables.values(), net.rows(), strict=True):
        table.put(torch.arange(len(rows)), rows)
    average = copy.deepcopy(net)
    with pytest.warns(RuntimeWarning, match="takes the model's latest rows"):
        update = torch.no_grad()(lambda net: BY_HAND[way](average, net))
        latest = plain_training(net=net, after_step=update)
        del net
        gc.collect()
        use(average)
    assert_equal(average.rows(), latest[:2])


@pytest.mark.parametrize("wrap", [sl.trace, lambda net: torch.compile(net, backend="eager")])
def test_a_graph_of_the_average_made_earlier_notices_too(wrap):
    torch.compiler.reset()
    net = Net()
    average = copy.deepcopy(net).requires_grad_(False)
    wrapped, ids = wrap(average), batches()[0]
    wrapped(ids)
    update = torch.no_grad()(lambda net: BY_HAND["in place"](average, net))
    latest = plain_training(net=net, after_step=update)
    with pytest.warns(RuntimeWarning, match="takes the model's latest rows"):
        result = wrapped(ids)
    assert_equal(result, average(ids))
    assert_equal(average.rows(), latest[:2])


def put_rows_too(copied, net):
    with torch.no_grad():
        BY_HAND["in place"](copied, net)
    for name, table in net.features.tables.items():
        copied.features.tables[name].put(*table.items())


def train_the_head(copied, net):
    loss_of(copied, batches()[0]).backward()
    torch.optim.SGD(copied.parameters()).step()


@pytest.mark.parametrize(
    "after_step",
    [
        put_rows_too,
        train_the_head,
        lambda copied, net: copied.load_state_dict(net.state_dict()),
        lambda copied, net: [(a.data - b).sum() for a, b in pairs(copied, net)],
        lambda copied, net: (copied.double().float(), copied.state_dict()),
    ],
)
def test_other_copies_keep_their_own_tables(after_step):
    net = Net()
    copied = copy.deepcopy(net)
    for each in copied.parameters():
        torch.nn.init.trunc_normal_(each)
    plain_training(net=net, after_step=lambda net: after_step(copied, net))
    for each in copied.parameters():
        each.data.clamp_(-1, 1)
    before = copied.rows()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Its own are still empty")
        copied(batches()[0])
    assert_equal(copied.rows(), before)
    assert combined(copied).optimizers[1].state_dict()


@pytest.mark.parametrize("make", [Net, lambda: pickle.loads(pickle.dumps(Net()))])
def test_an_average_with_no_original_refuses_to_be_used_empty(make):
    average = make()
    update = torch.no_grad()(lambda net: BY_HAND["in place"](average, net))
    plain_training(net=Net(), after_step=update)
    for use in (average.state_dict, lambda: average(batches()[0])):
        with refused("its tables are empty; use sl.AveragedModel"):
            use()


def test_a_checkpoint_of_an_average_by_hand_has_rows_and_loads_only_into_it(tmp_path):
    net = Net()
    average = copy.deepcopy(net)
    update = torch.no_grad()(lambda net: BY_HAND["in place"](average, net))
    saved = plain_training(net=net, after_step=update)
    with pytest.warns(RuntimeWarning, match="takes the model's latest rows"):
        sl.save_checkpoint(tmp_path, average)
    latest = plain_training(net=net, after_step=update)
    sl.load_checkpoint(tmp_path, average)
    assert_equal((average.rows(), net.rows()), (saved[:2], latest[:2]))


def test_a_copy_that_was_swapped_in_once_says_that_its_tables_are_empty():
    net = Net()
    copied = copy.deepcopy(net)
    plain_training(net=net)
    for ours, theirs in pairs(copied, net):
        ours.data.copy_(theirs)
    with pytest.warns(RuntimeWarning, match="Its own are still empty"):
        copied(batches()[0])
