"""The ways in which torch builds, moves, copies, wraps, compiles, saves and loads a module."""

import copy
import gc
import pickle
import weakref
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import Model, assert_close, assert_equal, random_ids, refused
from recipe import Net, batches, combined, loss_of, weights
from safetensors.torch import load_model, save_model
from torch.distributed.checkpoint import state_dict as helpers
from torch.func import functional_call

import sparseloom as sl

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def trained(steps=3, net=None, optimizer=None):
    net = net or Net()
    optimizer = optimizer or combined(net)
    for ids in batches()[:steps]:
        optimizer.zero_grad()
        loss_of(net, ids).backward()
        optimizer.step()
    return net, optimizer


def test_a_model_on_the_meta_device_gives_shapes_and_becomes_real():
    with torch.device("meta"):
        net = Net()
        result = net(torch.zeros(3, 5, dtype=torch.int64))
    assert result.is_meta and result.shape == (3,) and result.requires_grad
    saved, _ = trained()
    assigned = copy.deepcopy(net)
    assigned.load_state_dict(copy.deepcopy(saved.state_dict()), assign=True)
    net.to_empty(device="cpu").load_state_dict(saved.state_dict())
    assert_equal(weights(assigned), weights(saved))
    assert not any(each.is_meta for each in assigned.parameters())
    assert_equal(*[weights(trained(net=each)[0]) for each in (net, assigned)])


def test_assigning_a_state_dict_keeps_a_frozen_module_frozen():
    module = sl.Embedding(2, device="meta").requires_grad_(False)
    module.load_state_dict(sl.Embedding(2).state_dict(), assign=True)
    assert not module([1]).requires_grad and not module([1]).is_meta


@pytest.mark.parametrize("arguments", [(sl.Embedding, 2), (sl.EmbeddingCollection, ["a"], 2)])
def test_skip_init(arguments):
    assert torch.nn.utils.skip_init(*arguments)([[1]]).shape == (1, 1, 2)


def test_reset_parameters_empties_the_tables_that_a_module_made():
    net, seeded = trained()[0], sl.Embedding(2, seed=3)
    pretrained = sl.Embedding.from_pretrained(torch.ones(3, 2))
    seeded.table.put([1], [[1.0, 2.0]])
    net.history.reset_parameters()
    seeds = [table.seed for table in net.features.tables.values() if len(table)]
    for module in (net.features, seeded, pretrained):
        module.reset_parameters()
    for table, seed in zip(net.features.tables.values(), seeds, strict=True):
        assert len(table) == 0 and table.seed != seed
    assert (len(seeded.table), seeded.table.seed, len(pretrained.table)) == (0, 3, 3)


@pytest.mark.parametrize("flag", ["swap", "overwrite"])
def test_the_future_ways_of_converting(flag):
    choose = getattr(torch.__future__, f"set_{flag}_module_params_on_conversion")
    module = sl.Embedding(4, init="zeros")
    choose(True)
    try:
        module([1]).sum().backward()
        module.double().load_state_dict(module.state_dict())
    finally:
        choose(False)
    assert torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0).item() == 2
    sl.SparseSGD(module, 1.0).step()
    assert_close(module([1]), torch.full((1, 4), -0.5, dtype=torch.float64))


def test_a_dropped_model_frees_its_tables_at_once():
    gc.disable()
    try:
        net, optimizer = trained()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        tables = [weakref.ref(each.history.table) for each in (net, copy.deepcopy(net))]
        del net, optimizer
        assert [table() for table in tables] == [None, None]
    finally:
        gc.enable()


def test_a_replaced_table_is_the_one_that_is_measured():
    module = sl.Embedding(4)
    module.table = sl.Embedding(4).table
    module([1]).sum().backward()
    assert module.anchor.grad.norm() == 2


def test_tying_a_weight_is_refused():
    module = sl.Embedding(4)
    assert not hasattr(module, "weight")
    with refused("'weight' cannot be assigned, tied"):
        module.weight = torch.nn.Linear(4, 2).weight


def test_functional_call_never_mixes_one_models_weights_with_anothers_rows():
    model, other, ids = Model(), Model(), random_ids(3)
    assert_equal(functional_call(model, dict(model.named_parameters()), ids), model(ids))
    with refused("another module's anchor"):
        functional_call(model, dict(other.named_parameters()), ids)
    with refused("swapped in by functional_call"):
        functional_call(model, other.state_dict(), ids)
    stacked = torch.func.stack_module_state([model, other])
    with refused("another module's anchor"):
        torch.vmap(lambda state: functional_call(model, state, ids))(stacked)
    with pytest.warns(RuntimeWarning, match="still looks up its own present rows"):
        functional_call(model, {n: each.detach() for n, each in other.named_parameters()}, ids)


def test_scripting_is_refused():
    with pytest.raises(sl.TraceError, match="torch.jit.script cannot take tables"):
        torch.jit.script(Model())


def test_multiprocessing_sends_a_copy_of_a_table_that_is_not_in_shared_memory():
    net = trained()[0]
    copied = pickle.loads(ForkingPickler.dumps(net.features))
    assert_equal(copied.state_dict(), net.features.state_dict())


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_processes_train_the_tables_of_a_model_in_shared_memory(start, run_python, tmp_path):
    (tmp_path / "main.py").write_text(
        f"""
import pickle, torch, sparseloom as sl

def train(number, module):
    optimizer = sl.SparseSGD(module, 1.0)
    module([number, 9]).sum().backward()
    optimizer.step()

if __name__ == "__main__":
    module = sl.Embedding(1, init="zeros")
    module.table.put([9], [[5.0]])
    module.share_memory()
    private = pickle.loads(pickle.dumps(module))
    torch.multiprocessing.start_processes(train, (module,), 2, start_method={start!r})
    print(module([0, 1, 9]).flatten().tolist(), private([9]).item())
"""
    )
    source = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'main.py']))"
    assert run_python(source) == "[-1.0, -1.0, 3.0] 5.0"


def test_share_memory_refuses_a_table_of_an_embedded_store(store):
    with refused("other processes cannot reach"):
        sl.Embedding(2, table=store.create_table("t", 2)).share_memory()


@pytest.mark.parametrize("saved_steps", [0, 2])
@pytest.mark.parametrize("fresh_steps", [0, 1])
def test_safetensors_round_trips_tied_tables(saved_steps, fresh_steps, tmp_path):
    saved, fresh = trained(saved_steps)[0], trained(fresh_steps)[0]
    save_model(saved, tmp_path / "model")
    load_model(fresh, tmp_path / "model")
    assert_equal(fresh.state_dict(), saved.state_dict())
    assert fresh.history.table is fresh.features.tables["item"]


@pytest.mark.parametrize("dropped", ["history.", "features.tables.item."])
def test_a_tied_table_that_is_given_once_loads_and_is_reported_as_a_tied_weight_is(dropped):
    saved, fresh = trained()[0], Net()
    state = {key: each for key, each in saved.state_dict().items() if not key.startswith(dropped)}
    missing = fresh.load_state_dict(state, strict=False).missing_keys
    assert missing and all(key.startswith(dropped) for key in missing)
    assert_equal(weights(fresh), weights(saved))


@pytest.mark.parametrize("way", ["objects", "helpers"])
def test_torchs_distributed_checkpoint_resumes_to_the_bit(way, tmp_path):
    def state_of(net, optimizer):
        if way == "objects":
            return {"model": net, "optimizer": optimizer}
        dense, sparse = optimizer.optimizers
        model, dense = helpers.get_state_dict(net, dense)
        return {"model": model, "dense": dense, "sparse": sparse}

    saved, fresh = trained(), trained(0)
    dcp.save(state_of(*saved), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load(state_of(*trained(0)), checkpoint_id=tmp_path)
    dcp.load(state := state_of(*fresh), checkpoint_id=tmp_path, planner=sl.LoadPlanner())
    if way == "helpers":
        dense = fresh[1].optimizers[0]
        helpers.set_state_dict(
            fresh[0], dense, model_state_dict=state["model"], optim_state_dict=state["dense"]
        )
    assert_equal(weights(trained(2, *fresh)[0]), weights(trained(2, *saved)[0]))


def test_the_planner_leaves_a_dense_weight_of_another_shape_an_error(tmp_path):
    dcp.save({"model": torch.nn.Linear(2, 2)}, checkpoint_id=tmp_path)
    assert isinstance(sl.LoadPlanner(allow_partial_load=True), dcp.DefaultLoadPlanner)
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load({"model": torch.nn.Linear(3, 2)}, checkpoint_id=tmp_path, planner=sl.LoadPlanner())


@pytest.mark.parametrize("steps", [0, 1])
def test_torchs_helpers_refuse_our_optimizers_by_name(steps):
    net, optimizer = trained(steps)
    for each in (optimizer, optimizer.optimizers[1]):
        with refused("Put this optimizer itself", net.history.table):
            helpers.get_state_dict(net, each)


IDS, OFFSETS, WEIGHTS = torch.tensor([1, 2, 3]), torch.tensor([0, 1, 3]), torch.tensor([1, 2, 3.0])
PAIR = torch.tensor([[1, 2], [3, 4]])
ALL_OFFSETS = torch.tensor([0, 1, 1, 2, 3])


def keyed(keys):
    torchrec = pytest.importorskip("torchrec")
    return torchrec.KeyedJaggedTensor(keys, IDS, lengths=ALL_OFFSETS.diff())


def collection(**options):
    return sl.EmbeddingCollection(["a", "b"], 2, **options)


FORMS = {
    "ids": lambda: (sl.Embedding(2), PAIR),
    "one id": lambda: (sl.Embedding(2, padding_id=0), PAIR[0, 0]),
    "int32": lambda: (sl.Embedding(2), PAIR.int()),
    "uint64": lambda: (sl.Embedding(2), PAIR.to(torch.uint64)),
    "list": lambda: (sl.Embedding(2), [[1, 2], [-3, 2**62]]),
    "list beyond int64": lambda: (sl.Embedding(2), [-3, 2**64 - 1]),
    "array": lambda: (sl.Embedding(2), PAIR.numpy()),
    "bags": lambda: (sl.EmbeddingBag(2, mode="max"), PAIR),
    "offsets": lambda: (sl.EmbeddingBag(2), IDS, OFFSETS[:-1]),
    "bags as lists": lambda: (sl.EmbeddingBag(2, mode="sum"), [1, 2, 3], [0, 1], [1.0, 2, 3]),
    "weights": lambda: (sl.EmbeddingBag(2, mode="sum"), IDS, OFFSETS[:-1], WEIGHTS),
    "learned weights": lambda: (
        sl.EmbeddingBag(2, mode="sum"),
        *(IDS, OFFSETS[:-1], WEIGHTS.clone().requires_grad_()),
    ),
    "matrix": lambda: (collection(), PAIR),
    "tuple": lambda: (collection(mode="mean"), (IDS, ALL_OFFSETS)),
    "weighted list": lambda: (collection(), [IDS, ALL_OFFSETS, WEIGHTS]),
    "dict": lambda: (collection(), {"b": PAIR[0], "a": PAIR[1], "label": WEIGHTS}),
    "dict of bags": lambda: (collection(), {"a": PAIR, "b": PAIR[0]}),
    "ragged dict": lambda: (collection(), {"a": PAIR, "b": (IDS, OFFSETS, WEIGHTS)}),
    "dict of arrays": lambda: (collection(), {"a": [1, 2], "b": (IDS.numpy(), OFFSETS.numpy())}),
    "keyed": lambda: (collection(), keyed(["a", "b"])),
    "keyed in another order": lambda: (collection(), keyed(["b", "a"])),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_input_compiles_as_one_graph(form):
    torch.compiler.reset()
    module, *inputs = FORMS[form]()
    twin, results = copy.deepcopy(module), []
    for own, call in (
        (module, module),
        (twin, torch.compile(twin, fullgraph=True, backend="aot_eager")),
    ):
        optimizer = sl.SparseSGD(own, 1.0)
        for _ in range(2):
            call(*inputs).square().sum().backward()
            optimizer.step()
        results.append((call(*inputs), own.state_dict()))
    assert_equal(results[1], results[0])


def test_compiled_code_checks_a_features_offsets():
    torch.compiler.reset()
    compiled = torch.compile(collection(), fullgraph=True, backend="aot_eager")
    with refused("the offsets of 'a'"):
        compiled({"a": (IDS, OFFSETS - 1), "b": (IDS, OFFSETS + 1)})


def test_assigning_a_state_dict_on_the_meta_device_takes_its_dtype():
    module = sl.Embedding(2, device="meta")
    module.load_state_dict(sl.Embedding(2).bfloat16().state_dict(), assign=True)
    assert module([1]).dtype == torch.bfloat16
