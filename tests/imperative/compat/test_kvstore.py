import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import table_servers
import torch
from table_servers import on_every_store, on_stores

import sparseloom as sl
from sparseloom.imperative.compat import kvstore_keys as kvstore_directory
from sparseloom.imperative.compat import kvstore_keys as kvstore_entry

START = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0]]


def sparse(ids=(), values=(), shape=(4, 2)):
    values = torch.as_tensor(values, dtype=torch.float32).reshape(len(ids), *shape[1:])
    indices = torch.tensor([ids], dtype=torch.int64)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def pulled(kv, key, shape=(4, 2)):
    out = torch.full(shape, -99.0)
    kv.pull(key, out)
    return out


def parts(tensor):
    return tensor.indices()[0].tolist(), tensor.values().tolist()


@pytest.fixture
def kv(store):
    kv = sl.KVStore(store)
    kv.init("w", torch.tensor(START).to_sparse(1))
    return kv


@pytest.fixture
def new_client(store, request):
    """Makes another `KVStore` on the same tables, with its own connection if there are servers."""
    kind = request.node.callspec.params["store"]

    def make(**options):
        if kind.endswith("embedded"):
            return sl.KVStore(store)
        other = table_servers.connect(request.getfixturevalue("three_servers"), kind, **options)
        request.addfinalizer(other.close)
        return sl.KVStore(other)

    return make


@on_every_store
@pytest.mark.parametrize("start", [torch.tensor(START), torch.tensor(START).to_sparse(1)])
def test_results_equal_mxnets(store, start):
    kv, out = sl.KVStore(store), sparse()
    push = [sparse([0, 1], [[1, 1], [1, 1]]), sparse([1], [[2, 2]])]
    kv.init(["replaced", "trained"], [start, start])
    kv.row_sparse_pull("replaced", out, torch.tensor([3, 1, 3]))
    assert parts(out) == ([1, 3], [[3, 4], [7, 8]])
    kv.push("replaced", push)
    assert pulled(kv, "replaced").tolist() == [[1, 1], [3, 3], [0, 0], [0, 0]]
    kv.pull("replaced", out)
    assert parts(out) == ([0, 1], [[1, 1], [3, 3]])
    kv.set_optimizer("sgd", lr=0.5)
    kv.init("later", start)
    for key in ("trained", "later"):
        kv.push(key, push)
        assert pulled(kv, key).tolist() == [[0.5, 1.5], [1.5, 2.5], [5, 6], [7, 8]]


@on_every_store
def test_one_tensor_may_be_every_argument(store):
    kv, tensor = sl.KVStore(store), sparse([1, 3], [[1, 2], [3, 4]]).coalesce()
    kv.init(0, tensor)
    tensor.values().mul_(10)
    assert pulled(kv, 0)[1].tolist() == [1, 2]
    kv.push(0, tensor)
    tensor.values().zero_()
    other = sparse()
    kv.row_sparse_pull(0, [tensor, other], [tensor.indices()[0][1:], tensor.indices()])
    assert parts(tensor) == ([3], [[30, 40]])
    assert parts(other) == ([1, 3], [[10, 20], [30, 40]])
    kv.pull(0, [tensor, other])
    tensor.values().zero_()
    assert parts(other) == ([1, 3], [[10, 20], [30, 40]])
    assert pulled(kv, 0)[3].tolist() == [30, 40]


@on_every_store
def test_dense_values_of_any_shape_reach_another_client(store, new_client):
    shapes = [(), (5,), (2, 3, 4), (0, 3), (3, 0), (2, 2 * 65_536 + 1)]
    values = [torch.randn(shape) for shape in shapes]
    sl.KVStore(store).init(range(len(shapes)), values)
    other = new_client()
    for key, value in enumerate(values):
        assert torch.equal(pulled(other, key, value.shape), value)
        other.push(key, [value, value])
    other.set_optimizer("sgd", lr=1)
    other.push(list(range(len(shapes))), values)
    for key, value in enumerate(values):
        assert torch.equal(pulled(other, key, value.shape), value)


def test_rows_wider_than_a_table_stay_whole():
    kv, shape, row = sl.KVStore(), (10**9, 65_537), torch.randn(1, 65_537)
    kv.init(0, sparse([12345], row, shape))
    out = sparse(shape=shape)
    kv.pull(0, out)
    assert parts(out) == ([12345], row.tolist())


@on_every_store
def test_a_huge_first_dimension_costs_nothing(store, new_client):
    shape, ids = (2**61 + 1, 2), [2**24, 2**24 + 1, 2**61]
    sl.KVStore(store).init("w", sparse(ids, START[:3], shape))
    other, out = new_client(), sparse(shape=shape)
    other.row_sparse_pull("w", out, [2**61, 5, 2**24 + 1])
    assert parts(out) == ([5, 2**24 + 1, 2**61], [[0, 0], [3, 4], [5, 6]])
    for nothing in ([], torch.tensor([]), np.empty(0, np.int64)):
        other.row_sparse_pull("w", out, nothing)
        assert parts(out) == ([], [])
    assert len(store.table("kv:'w'")) == 3
    other.push("w", out)
    assert len(store.table("kv:'w'")) == 0


def test_outputs_keep_their_kind(kv):
    outs = [
        torch.nn.Parameter(torch.ones(4, 2)),
        torch.ones(2, 4, dtype=torch.float64).T,
        torch.ones(4, 2, dtype=torch.bfloat16).to_sparse(),
        torch.nn.Parameter(torch.ones(4, 2).to_sparse(1)),
    ]
    kv.row_sparse_pull("w", outs, torch.tensor([[2], [0]], dtype=torch.int32))
    for out in outs:
        assert out.to_dense().tolist() == [[1, 2], [0, 0], [5, 6], [0, 0]]


@pytest.mark.parametrize(
    ("row_ids", "expected"),
    [
        ([2, 1], [[1, 2]] * 3),
        ([torch.tensor([2])], [[2]] * 3),
        ([[0], [1]], [[0], [0], [1]]),
        ([[0], [], np.array([3])], [[0], [], [3]]),
        ([[torch.tensor([0]), torch.tensor([1])], [torch.tensor([2])]], [[0], [1], [2]]),
    ],
)
def test_row_ids_serve_all_outputs_each_key_or_each_output(kv, row_ids, expected):
    kv.init(1, -torch.tensor(START))
    outs = [sparse(), sparse(), sparse()]
    kv.row_sparse_pull(["w", 1], [outs[:2], outs[2]], row_ids)
    for out, ids, sign in zip(outs, expected, [1, 1, -1], strict=True):
        assert parts(out) == (ids, (sign * torch.tensor(START)[ids]).tolist())


def test_a_key_listed_twice_gets_the_sum_of_dense_and_uncoalesced_values(kv):
    kv.push(["w", "w"], [torch.ones(4, 2), sparse([2, 0, 2], [[1, 1], [2, 2], [3, 3]])])
    assert pulled(kv, "w")[:, 0].tolist() == [3, 1, 5, 1]


def test_keys_do_not_collide():
    kv, keys = sl.KVStore(), [1, "1", "'1'", "keys", "", "\n", "é", -1]
    kv.init(keys, list(torch.arange(8.0)))
    assert [pulled(kv, key, ()).item() for key in keys] == list(range(8))
    assert [pulled(kv, key, ()).item() for key in (np.int32(1), np.str_("1"))] == [0, 1]


@on_every_store
def test_an_optimizer_serves_every_client_and_follows_torch(kv, new_client):
    reference = torch.tensor(START, requires_grad=True)
    adagrad, other = torch.optim.Adagrad([reference], lr=0.1), new_client()
    pulled(other, "w")
    kv.push("w", sparse([0, 1, 2], START[:3]))
    reference.data[3] = 0
    for lr in (0.1, 0.3):
        adagrad.param_groups[0]["lr"] = lr
        new_client().set_optimizer("adagrad", lr=lr)
        for client in (other, kv):
            reference.grad = torch.randn(4, 2)
            client.push("w", reference.grad)
            adagrad.step()
    torch.testing.assert_close(pulled(kv, "w"), reference.detach())
    kv.set_optimizer("adam", lr=1)
    other.init("later", reference)
    other.push(["w", "later"], [torch.ones(4, 2)] * 2)
    for key in ("w", "later"):
        torch.testing.assert_close(pulled(kv, key), reference.detach() - 1)


@on_every_store
def test_each_client_may_init_once_and_the_first_value_holds(kv, new_client, store):
    other = new_client()
    with pytest.raises(sl.InvalidArgumentError, match=r"shape \[4, 2\], got \[2, 4\]"):
        other.init(["new", "w"], [torch.ones(1), torch.ones(2, 4)])
    assert "kv:'new'" not in store.table_names()
    other.init("w", torch.zeros(4, 2))
    for client in (kv, other):
        with pytest.raises(sl.InvalidArgumentError, match="twice"):
            client.init("w", torch.zeros(4, 2))
        assert pulled(client, "w").tolist() == START
    store.drop_table("kv:'w'")
    kv.init("w", torch.ones(3))
    assert pulled(kv, "w", (3,)).tolist() == [1, 1, 1]


@on_every_store
def test_racing_workers_agree_on_the_first_values_and_lose_no_push(store, new_client):
    clients, keys, barrier = [new_client() for _ in range(3)], range(6), threading.Barrier(3)

    def work(number):
        client = clients[number]
        barrier.wait(30)
        client.init(keys, [torch.full((50, 2), number + 1.0)] * len(keys))
        client.set_optimizer("sgd", lr=1)
        first = torch.stack([pulled(client, key, (50, 2)) for key in keys])
        barrier.wait(30)
        client.push(keys, [torch.ones(50, 2)] * len(keys))
        return first

    with ThreadPoolExecutor(3) as pool:
        seen = list(pool.map(work, range(3)))
    assert all(torch.equal(each, seen[0]) for each in seen)
    for key in keys:
        assert seen[0][key].unique().tolist() in ([1], [2], [3])
        assert torch.equal(pulled(clients[0], key, (50, 2)), seen[0][key] - 3)


@on_stores("shm", "tcp")
def test_a_read_only_client_can_only_pull(kv, new_client):
    reader = new_client(read_only=True)
    for call in (reader.push, lambda _, value: reader.init("new", value)):
        with pytest.raises(sl.InvalidArgumentError, match=r"read.only"):
            call("w", torch.ones(4, 2))
    assert pulled(reader, "w").tolist() == START


def test_the_default_store_is_private_unless_one_was_chosen():
    for value in (1.0, 2.0):
        kv = sl.KVStore()
        kv.init(0, torch.tensor(value))
        assert pulled(kv, 0, ()) == value
    with sl.use_store(sl.Store()) as store:
        sl.KVStore().init(0, torch.tensor(3.0))
    assert pulled(sl.KVStore(store), 0, ()) == 3


@on_stores("embedded", "shards")
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (torch.ones(2, 4), "shape"),
        (torch.ones(4, 2, dtype=torch.int64), "floating-point"),
        (torch.ones(4, 2).to_sparse(), "one sparse dimension"),
        (torch.ones(4, 2, device="meta"), "meta"),
        (sparse([4], [[1, 1]]), "under 4, got 4"),
        (sparse([2], [[1, float("nan")]]), "row 2"),
        ([torch.full((4, 2), 3e38)] * 2, "infinite"),
        ([], "empty"),
        (None, "must be a tensor"),
    ],
)
def test_a_bad_push_changes_no_key(kv, bad, message):
    kv.init("b", torch.zeros(4, 2))
    for _ in range(2):
        with pytest.raises(sl.InvalidArgumentError, match=message):
            kv.push(["w", "b"], [torch.ones(4, 2), bad])
        assert pulled(kv, "w").tolist() == START
        kv.set_optimizer("sgd")


def test_a_gradient_that_is_too_large_changes_no_key(kv):
    kv.init("b", torch.zeros(4, 2))
    kv.set_optimizer("adagrad")
    with pytest.raises(sl.InvalidArgumentError, match="kv:'b'"):
        kv.push(["w", "b"], [torch.ones(4, 2), torch.full((4, 2), 1e38)])
    assert pulled(kv, "w").tolist() == START


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda kv, out: kv.pull(["w", 1], [out, out]), r"no key 1; the store has \['w'\]"),
        (lambda kv, out: kv.pull(["w", "w"], out), "each of the 2 keys"),
        (lambda kv, out: kv.pull("w", [out, torch.ones(2).expand(4, 2)]), "expanded"),
        (lambda kv, out: kv.pull(True, out), "int or a str"),
        (lambda kv, out: kv.row_sparse_pull("w", [out, out], [[0], [-1]]), "got -1"),
        (lambda kv, out: kv.row_sparse_pull("w", [out, out], [[0], [1], [2]]), "3 entries"),
        (lambda kv, out: kv.row_sparse_pull("w", out, torch.tensor([1.0])), "integers"),
        (lambda kv, out: kv.row_sparse_pull("w", out, None), "integers"),
        (lambda kv, out: kv.init([1, 1], [out, out]), "twice"),
        (lambda kv, out: kv.init([1, "k" * 2000], [out, out]), "at most"),
        (lambda kv, out: kv.init([1, 2], [out, out / 0]), "NaN"),
        (lambda kv, out: kv.set_optimizer("sdg"), "must be one of"),
        (lambda kv, out: kv.set_optimizer("sgd", momentum=0.9), "unknown option"),
        (lambda kv, out: sl.KVStore("local"), "Store"),
    ],
)
def test_a_bad_call_changes_nothing(kv, store, call, message):
    out, names = torch.zeros(4, 2), store.table_names()
    with pytest.raises(sl.InvalidArgumentError, match=message):
        call(kv, out)
    assert (out.any(), store.table_names()) == (False, names)
    kv.push("w", out)
    assert not pulled(kv, "w").any()


def test_an_init_that_runs_out_of_memory_leaves_no_key(kv, store, monkeypatch):
    names, assign = store.table_names(), kvstore_entry.Entry.assign

    def fail_on_the_second(entry, rows):
        if entry.table.name == "kv:2":
            raise sl.OutOfMemoryError("full")
        assign(entry, rows)

    monkeypatch.setattr(kvstore_entry.Entry, "assign", fail_on_the_second)
    with pytest.raises(sl.OutOfMemoryError):
        kv.init([1, 2], [torch.ones(1)] * 2)
    assert store.table_names() == names


def test_a_key_whose_init_never_ends_is_not_waited_for_forever(kv, store, monkeypatch):
    monkeypatch.setattr(kvstore_directory, "_INIT_TIMEOUT_SECONDS", 0.02)
    store.create_table("kv:7", 1)
    with pytest.raises(sl.WaitTimeoutError, match=r"drop_table\('kv:7'\)"):
        pulled(kv, 7)


def test_tracing_refuses_a_kvstore(kv):
    traced = sl.trace(lambda x: kv.push("w", x))
    with pytest.raises(sl.TraceError, match="KVStore"):
        [traced(torch.ones(4, 2)) for _ in range(3)]


def test_an_empty_array_of_any_dtype_is_no_row_ids():
    kv, out = sl.KVStore(), torch.ones(4, 2)
    kv.init(0, out)
    kv.row_sparse_pull(0, out, torch.tensor([]).numpy())
    assert not out.any()


@pytest.mark.parametrize("option", ["dtype", "max_rows", "optimizer"])
def test_a_tables_option_is_not_suggested_for_itself(option):
    with pytest.raises(sl.InvalidArgumentError, match=f"unknown option '{option}'") as caught:
        sl.KVStore().set_optimizer("sgd", **{option: 1})
    assert "did you mean" not in str(caught.value)
