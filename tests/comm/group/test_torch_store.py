import contextlib
from datetime import timedelta

import pytest
import torch.distributed as dist
from servers import TOKEN, members, python_process, running

from sparseloom.comm.group.server import GroupServer
from sparseloom.comm.group.torch_store import GroupStore
from sparseloom.core.errors import InvalidArgumentError, WaitTimeoutError


@pytest.fixture
def address():
    with running(GroupServer(token=TOKEN).service) as service:
        yield service.address


def exercise(store):
    return [
        store.set("a", "1"),
        store.add("a", 4),
        store.add("new", -2),
        store.append("a", "0"),
        store.append("tail", b"\0\xff"),
        store.compare_set("absent", "x", "y"),
        store.compare_set("c", "", "first"),
        store.compare_set("c", "other", "second"),
        store.compare_set("c", "first", "third"),
        store.multi_set(["m", "n"], ["", "2"]),
        store.multi_get(["n", "m", "a", "tail"]),
        store.wait(["a", "c"]),
        store.wait(["a"], timedelta(seconds=5)),
        store.check(["a", "absent"]),
        store.check(["a"]),
        store.delete_key("a"),
        store.delete_key("a"),
        store.clone().get("c"),
    ]


@pytest.mark.parametrize("wrap", [lambda store: store, lambda store: dist.PrefixStore("p", store)])
def test_it_behaves_like_torchs_own_store(address, wrap):
    with members(address, 1) as (client,):
        store = wrap(GroupStore(client))
        assert exercise(store) == exercise(wrap(dist.HashStore()))
        assert store.num_keys() == 5
        with pytest.raises(InvalidArgumentError, match="no 64-bit integer"):
            store.add("c", 1)
        store.set_timeout(timedelta(milliseconds=20))
        with pytest.raises(WaitTimeoutError, match="absent"):
            store.get("absent")


RANK = """
    import gc, sys
    import torch, torch.distributed as dist
    from sparseloom.comm.group.client import GroupClient
    from sparseloom.comm.group.torch_store import GroupStore

    client = GroupClient(sys.argv[1], sys.argv[2], 60)
    rank = client.register("job", 2).rank
    dist.init_process_group("gloo", store=GroupStore(client), rank=rank, world_size=2)
    own = dist.PrefixStore("own", GroupStore(client))
    gc.collect()

    assert len(list(torch.utils.data.DataLoader(range(8), num_workers=2))) == 8

    total = torch.tensor([rank + 1.0])
    dist.all_reduce(total, group=dist.new_group([0, 1]))
    dist.ProcessGroupGloo(own, rank, 2).allreduce([total]).wait()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([[rank + 1.0]])).sum().backward()
    print(total.item(), model.module.weight.grad.item(), client.failure)
    client.barrier("end")
    dist.destroy_process_group()
    client.leave()
"""


def test_gloo_and_ddp_meet_through_it_after_a_data_loader(address, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(python_process(RANK, address, TOKEN)) for _ in range(2)]
        for process in ranks:
            output, errors = process.communicate(timeout=120)
            assert (process.returncode, output) == (0, "6.0 1.5 None\n"), errors


def test_after_leaving_only_nccls_monitor_gets_an_answer(address):
    with members(address, 1) as (client,):
        store = GroupStore(client)
        client.leave(None)
        assert not dist.PrefixStore("default_pg", store).check(["exception_dump"])
        with pytest.raises(InvalidArgumentError, match="has left its group"):
            store.check(["a"])
