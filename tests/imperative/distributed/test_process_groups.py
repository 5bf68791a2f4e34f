"""Joining a process group that the program has made itself."""

import copy
import os
import pickle
import socket

import pytest
import torch
import torch.distributed as dist
from helpers import assert_close
from namespaces import linked_hosts
from ranks import Ranks
from recipe import Net, batches, combined, loss_of, plain_training, weights

import sparseloom as sl

OURS = ("RANK", "WORLD_SIZE", "SPARSELOOM_GROUP", "SPARSELOOM_TOKEN")
_number = []


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2, None) as ranks:
        yield ranks


def make_group(method, variables=(), ranks=(0, 1), interface="lo"):
    """A program's own start, in an environment that holds only `variables`."""
    _number.append(_number[0] if _number else int(os.environ["RANK"]))
    for name in OURS:
        os.environ.pop(name, None)
    os.environ.update(variables, GLOO_SOCKET_IFNAME=interface)
    if dist.is_initialized():
        dist.destroy_process_group()
    if ranks[_number[0]] is not None:
        size = sum(each is not None for each in ranks)
        dist.init_process_group("gloo", method, rank=ranks[_number[0]], world_size=size)


def leave():
    sl.shutdown()
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def meeting(ranks, tmp_path):
    yield f"file://{tmp_path}/store"
    ranks.run(leave)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"tcp://127.0.0.1:{listener.getsockname()[1]}"


def train(first=None):
    assert (sl.get_rank(), sl.get_world_size()) == (dist.get_rank(), dist.get_world_size())
    net = Net()
    if first == "init":
        sl.init()
    elif first == "broadcast":
        sl.broadcast_parameters(net)
    elif first == "collective":
        assert sl.all_reduce_sum(torch.ones(1)).item() == 2
    optimizer = combined(net)
    for ids in batches(dist.get_rank(), dist.get_world_size()):
        optimizer.zero_grad()
        loss_of(net, ids).backward()
        sl.average_gradients(net)
        optimizer.step()
    assert_close(weights(net), plain_training())


@pytest.mark.parametrize(
    ("first", "variables"),
    [
        (None, {}),
        ("init", {"WORLD_SIZE": "1", "RANK": "0"}),
        ("broadcast", {"WORLD_SIZE": "8", "RANK": "5", "SPARSELOOM_GROUP": "127.0.0.1:1"}),
        ("collective", {"SPARSELOOM_TOKEN": "chosen", "WORLD_SIZE": "many"}),
    ],
)
def test_the_group_says_who_the_ranks_are(ranks, meeting, first, variables):
    ranks.run(make_group, free_address() if first else meeting, variables, (1, 0))
    ranks.run(train, first)


def test_a_job_follows_a_new_group_of_other_ranks(ranks, meeting):
    for number, members in enumerate([(0, 1), (None, 0), (1, 0)]):
        ranks.run(make_group, f"{meeting}{number}", {"WORLD_SIZE": "2"}, members)
        ranks.run(train, on=[rank for rank in (0, 1) if members[rank] is not None])


def test_a_second_job_in_the_same_group(ranks, meeting):
    ranks.run(make_group, meeting)
    for _ in range(2):
        ranks.run(train)
        ranks.run(leave_only_the_job)


def leave_only_the_job():
    sl.shutdown()
    dist.barrier()


def step_private_copies(meeting):
    os.environ.pop("WORLD_SIZE", None)
    early = sl.Embedding(1, init="zeros")
    before = sl.SparseSGD(early, 1.0)
    make_group(meeting)
    for module, optimizer in ((early, before), pickle.loads(pickle.dumps((early, before)))):
        module([1]).sum().backward()
        with pytest.raises(sl.InvalidArgumentError, match="would train its own copy"):
            optimizer.step()
    module, optimizer = copy.deepcopy((early, before))
    module([1]).sum().backward()
    with pytest.warns(RuntimeWarning, match="would train its own copy"):
        optimizer.step()
    return len(early.table), module([1]).item()


def test_only_a_deep_copy_trains_in_private(ranks, meeting):
    ranks.run(make_group, meeting + "0", {}, (None, None))
    assert ranks.run(step_private_copies, meeting) == [(0, -1)] * 2


def join_alone():
    with pytest.raises(sl.WaitTimeoutError, match="rank 1 of torch's process group did not join"):
        sl.init(timeout=0.5)


def test_a_rank_that_does_not_come_is_named(ranks, meeting):
    ranks.run(make_group, meeting)
    ranks.run(join_alone, on=[0])


def load_alone(folder):
    module = sl.Embedding.from_pretrained(torch.ones(3, 2))
    sl.save_checkpoint(folder, module)
    sl.load_checkpoint(folder, fresh := sl.Embedding(2))
    return len(fresh.table)


def test_one_rank_may_use_a_model_of_its_own(ranks, meeting, tmp_path):
    ranks.run(make_group, meeting)
    assert ranks.run(load_alone, tmp_path / "run", on=[1]) == [3]


def lack_the_token():
    with pytest.raises(sl.AuthenticationError, match="set SPARSELOOM_TOKEN to the same secret"):
        sl.SparseSGD(sl.Embedding(1))
    os.environ["SPARSELOOM_TOKEN"] = "the same"


def test_on_two_hosts_the_ranks_need_a_token():
    with linked_hosts() as hosts, Ranks(2, None, prefixes=[e.prefix for e in hosts]) as ranks:
        ranks.run(make_group, f"tcp://{hosts[0].ip}:29500", interface="wire")
        ranks.run(lack_the_token)
        ranks.run(train)
        assert ranks.finish() == [0, 0]
