"""Ops and modules give on a device what they give on the CPU."""

import copy

import pytest
import torch
from helpers import (
    EXTREME_IDS,
    Model,
    assert_close,
    assert_equal,
    random_ids,
    random_offsets,
    train,
)
from table_servers import on_every_store, on_stores

import sparseloom as sl


@on_every_store
def test_table_methods(store, device):
    here, there = (store.create_table(name, 3, seed=1) for name in "ab")
    ids, rows = torch.tensor([[*EXTREME_IDS, 0]]).t(), torch.randn(3, 6).t()[:, None]
    for table, place in ((here, "cpu"), (there, device)):
        table.put(ids[:3].to(place), rows[:3].to(place))
        table.update(ids.to(place), rows.to(place))
        table.record(ids.to(place), 1, 0)
        assert table.erase(ids[:1].to(place)) == 1
    assert_equal(there.items(), here.items())
    for asked in (ids, ids[:0], ids[0, 0]):
        for method in ("lookup", "contains"):
            found = getattr(there, method)(asked.to(device))
            assert found.device == device
            assert_equal(found.cpu(), getattr(here, method)(asked))


@on_stores("embedded", "shm")
@pytest.mark.parametrize("keys_on_host", [False, True])
@pytest.mark.parametrize("warm", [False, True])
def test_flat_ops(store, device, keys_on_host, warm, request):
    here, there = (store.create_table(name, 4, seed=1) for name in "ab")
    if warm:
        is_shared = request.node.callspec.params["store"] == "shm"
        assert sl.warmup_local_lookup_flat_cuda_region() == is_shared
    for count in (5, 400_000, 300):  # the second is larger than a slot
        keys, grads = random_ids(count), torch.randn(count, 4)
        sl.local_update_flat("a", keys, grads)
        sl.local_update_flat("b", keys if keys_on_host else keys.to(device), grads.to(device))
        assert (
            min(sl.last_update_profile()[phase] for phase in ("stage_wait", "server_backend")) > 0
        )
    assert_equal(sl.local_lookup_flat(keys.to(device), 4, there).cpu(), here.lookup(keys))


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "sqrtn", "weighted"])
@pytest.mark.parametrize("ids_on_host", [False, True])
@pytest.mark.parametrize("longest", [0, 4])
def test_pooling_and_its_gradient(device, mode, ids_on_host, longest):
    features = {"a": "one", "b": "two", "c": "one"}
    here = sl.EmbeddingCollection(features, 5, mode=mode.replace("weighted", "sum"), padding_id=3)
    there = copy.deepcopy(here).to(device)
    offsets = random_offsets(3 * 7, longest)
    ids, grad, results = torch.randint(6, (int(offsets[-1]),)), torch.randn(7, 3, 5), []
    weights = torch.randn(len(ids))
    for module, place in ((here, "cpu"), (there, "cpu" if ids_on_host else device)):
        optimizer, own = sl.SparseSGD(module, 1.0), weights.to(place, copy=True).requires_grad_()
        pooled = module((ids.to(place), offsets.to(place), own if mode == "weighted" else None))
        assert pooled.device == module.anchor.device
        pooled.backward(grad.to(pooled.device))
        optimizer.step()
        results.append([pooled.cpu(), *([own.grad.cpu()] if mode == "weighted" else [])])
    assert_close(results[1], results[0])
    assert_close(there.state_dict(), here.state_dict())


@pytest.mark.parametrize("other", [[3, 4], [[3, 4], [5, 6]], ([3, 4, 5], [0, 1, 3], [1, 2, 3])])
def test_features_on_different_devices(device, other):
    module, ids = sl.EmbeddingCollection(["a", "b"], 5), torch.tensor([1, 2])
    pooled = module({"a": other, "b": ids.to(device)})
    assert pooled.device == device
    assert_close(pooled.cpu(), module({"a": other, "b": ids}))


@on_stores("embedded", "shm", "shards")
@pytest.mark.parametrize("traced", [False, True])
def test_a_model_trains_as_on_the_cpu(store, device, traced, tmp_path):
    here, there = (Model(sl.Embedding(4, table=store.create_table(n, 4, seed=1))) for n in "ab")
    there.head.load_state_dict(here.head.state_dict())
    batches = [random_ids(size, 2) for size in (8, 8, 5, 8)]
    for model, place in ((here, "cpu"), (there.to(device), device)):
        optimizers = [torch.optim.SGD(model.parameters(), 0.1, 0.9), sl.SparseAdagrad(model, 0.1)]

        def step(ids, model=model, optimizers=optimizers):
            model.zero_grad()
            model(ids).backward()
            sl.clip_grad_norm_(model, 0.5)
            for optimizer in optimizers:
                optimizer.step()

        run = sl.trace(step, state=[model, *optimizers]) if traced else step
        for batch in batches:
            run(batch.to(place))
        assert not traced or run.graph.nodes
    sl.save_checkpoint(tmp_path, there, optimizers)
    train(there, optimizers, [batches[0].to(device)])
    sl.load_checkpoint(tmp_path, there, optimizers)
    assert_close({key: each.cpu() for key, each in there.state_dict().items()}, here.state_dict())


@pytest.mark.parametrize("ids_on_host", [False, True])
@pytest.mark.parametrize("batch", [4, 6000])
def test_merged_lookups_in_a_graph(device, ids_on_host, batch):
    modules = torch.nn.ModuleList(sl.Embedding(4) for _ in range(3)).to(device)
    ids = random_ids(batch).to("cpu" if ids_on_host else device)

    def total(ids):
        return sum(module(ids) for module in modules)

    traced = sl.trace(total, state=[modules])
    for _ in range(3):
        assert_equal(traced(ids).cpu(), total(ids).cpu())
    assert traced.graph.nodes


@on_stores("embedded", "shm")
def test_slots(store, device):
    ids, results = [torch.tensor([[1], [0], [1]]), torch.tensor([[[2], [1]]])], []
    for name, place in (("a", "cpu"), ("b", device)):
        table = store.create_table(name, 3, seed=1)
        rows = sl.pull_gpups_sparse(table, [each.to(place) for each in ids], [3, 3])
        sum(each.square().sum() for each in rows).backward()
        results.append(([each.cpu() for each in rows], table.items()))
    assert_equal(results[1], results[0])


@on_stores("embedded", "shm", "shards")
def test_commits_keep_their_order_and_the_tensors_may_be_overwritten(store, device):
    table = store.create_table("t", 2, init="zeros")
    ids, grads, handles = torch.tensor([1, 2]).to(device), torch.ones(2, 2).to(device), []
    for step in range(4):
        sent = (ids.cpu(), grads.cpu()) if step == 2 else (ids, grads)
        handles.append(sl.sparse_gradient_commit_async("t", *sent, "s", step, 0, 1, 1.0, 1.0))
        grads *= 2
        ids += 1
    for handle in handles:
        sl.sparse_gradient_commit_wait(handle)
    sl.sparse_gradient_commit_close("t", "s", 3, 0, 1, 2, 1.0, 1.0, False)
    assert table.items()[1][:, 0].tolist() == [-1, -3, -6, -12, -8]


@pytest.mark.parametrize("megabytes", [0, 1])
def test_results_stay_right_when_the_pool_is_small(store, device, pinned_megabytes, megabytes):
    pinned_megabytes(megabytes)
    table = store.create_table("t", 16)
    batches = [torch.arange(size) * size for size in (10, 3000, 9000, 40_000, 3000, 3001, 10)]
    module = sl.Embedding(16, table=table).to(device)
    results = [module(ids) for ids in batches] + [table.contains(ids.to(device)) for ids in batches]
    expected = [table.lookup(ids) for ids in batches] + [table.contains(ids) for ids in batches]
    assert_equal([each.detach().cpu() for each in results], expected)


@pytest.mark.parametrize("is_default", [False, True])
def test_copies_keep_the_order_of_a_busy_stream(store, device, is_default):
    module, table = torch.get_device_module(device), store.create_table("t", 4, init="zeros", lr=1)
    with module.stream(module.current_stream() if is_default else module.Stream()):
        ids, grads = torch.tensor([5, 6]).to(device), torch.ones(2, 4).to(device)
        # The first round loads kernels and pins buffers, which may wait for the whole device.
        for total in (3, 12):
            module._sleep(100_000_000)  # cycles; a real GPU would else be done before any copy
            grads *= 3
            table.update(ids, grads)
            assert (table.lookup(ids) + 1).cpu().tolist() == [[1 - total] * 4] * 2
