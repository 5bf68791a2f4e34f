"""What a release promises. Names may be added here, and never taken away or reordered."""

import copy
import inspect
import pickle

import pytest
import torch

import sparseloom as sl

POSITIONAL = {
    "Embedding": "dim",
    "Embedding.from_pretrained": "weights ids freeze",
    "EmbeddingBag": "dim",
    "EmbeddingBag.forward": "ids offsets per_sample_weights",
    "EmbeddingCollection": "features dim",
    **dict.fromkeys(
        ["SparseSGD", "SparseAdagrad", "SparseRowwiseAdagrad", "SparseAdam", "SparseFTRL"],
        "module lr",
    ),
    "clip_grad_norm_": "model max_norm norm_type error_if_nonfinite",
    "hash_ids": "strings",
    "connect": "addresses",
    "use_store": "store",
    "Store.create_table": "name dim",
    **dict.fromkeys(["Store.table", "Store.drop_table"], "name"),
    **dict.fromkeys(["Table.lookup", "Table.erase", "Table.contains"], "ids"),
    "Table.update": "ids grads lr",
    "Table.put": "ids rows",
    **dict.fromkeys(["Table.counts", "Table.log_probabilities"], "ids"),
    "Table.sample": "n",
    "Table.topk": "queries k",
    "Feature": "dim",
    "EmbeddingDict": "features",
    "from_torchrec": "module",
    "Table.chunks": "size",
    "Table.record": "ids shows clicks",
    "local_lookup_flat": "keys embedding_dim table",
    "local_update_flat": "table keys grads",
    "sparse_gradient_commit_async": "table ids grads session step rank world lr divisor",
    "sparse_gradient_commit_wait": "handle",
    "sparse_gradient_commit_close": "table session step rank world dim lr divisor abort",
    "pull_gpups_sparse": "w ids size is_sparse is_distributed",
    "push_gpups_sparse": "w ids out_grads size is_sparse is_distributed",
    "KVStore": "store",
    **dict.fromkeys(["KVStore.init", "KVStore.push"], "key value"),
    "KVStore.pull": "key out",
    "KVStore.row_sparse_pull": "key out row_ids",
    "KVStore.set_optimizer": "name",
    "new_group": "ranks",
    "group_barrier": "group timeout",
    **dict.fromkeys(["get_rank", "get_world_size"], "group"),
    **dict.fromkeys(["broadcast_parameters", "average_gradients"], "module group"),
    "launch": "function world_size args",
    **dict.fromkeys(
        ["all_reduce_sum", "all_reduce_max", "all_reduce_min", "all_reduce_prod", "all_gather"],
        "x group",
    ),
    **dict.fromkeys(
        ["reduce_scatter_sum", "all_to_all", "broadcast", "reduce_sum", "gather", "scatter"],
        "x group",
    ),
    "remote_send": "x dest_rank",
    "remote_recv": "src_rank",
    "ops.CollectiveComm": (
        "mode key nr_devices rank is_root local_grad addr port dtype backend comp_node"
    ),
    "TensorSpec": "shape dtype device",
    "op_trait": "op_class",
    **dict.fromkeys(["apply", "check_op"], "op"),
    "trace": "function_or_module",
    **dict.fromkeys(["Graph.save", "Graph.load", "load_model"], "path"),
    "Graph.from_legacy": "ops inputs",
    "export": "model example_args path",
    **dict.fromkeys(["save_checkpoint", "load_checkpoint"], "path model optimizers"),
    "read_table": "path key",
    **dict.fromkeys(["Store", "Store.table_names", "Store.close", "current_store"], ""),
    **dict.fromkeys(["Table.items", "Table.stats", "Table.shrink", "Graph.to_dot"], ""),
    **dict.fromkeys(["init", "shutdown", "profile", "last_update_profile"], ""),
    "warmup_local_lookup_flat_cuda_region": "",
}
TORCH_OPS = [name for name in POSITIONAL if "_flat" in name or "sparse" in name.split(".")[0]]


@pytest.mark.parametrize("name", POSITIONAL)
def test_a_name_keeps_its_positional_order(name):
    function = sl
    for part in name.split("."):
        assert part in getattr(function, "__all__", [part])
        function = getattr(function, part)
    parameters = inspect.signature(function).parameters.values()
    found = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self"]
    wanted = POSITIONAL[name].split()
    assert found[: len(wanted)] == wanted


@pytest.mark.parametrize("name", TORCH_OPS)
def test_a_sparse_op_has_the_same_order_in_torch(name):
    arguments = getattr(torch.ops.sparseloom, name).default._schema.arguments
    assert [each.name for each in arguments] == POSITIONAL[name].split()


@pytest.mark.parametrize("module", [sl, sl.ops])
def test_every_exported_name_exists(module):
    assert [name for name in module.__all__ if not hasattr(module, name)] == []


@pytest.mark.parametrize("clone", [pickle.dumps, copy.deepcopy])
@pytest.mark.parametrize("kind", [sl.Store, sl.KVStore])
def test_a_store_says_why_it_cannot_be_copied(kind, clone):
    with pytest.raises(sl.InvalidArgumentError, match=f"a {kind.__name__} cannot be copied"):
        clone(kind())


def test_a_group_is_shared_by_copies_and_refuses_to_be_pickled():
    group = sl.new_group([0])
    assert copy.copy(group) is copy.deepcopy(group) is group
    with pytest.raises(sl.InvalidArgumentError, match="call new_group"):
        pickle.dumps(group)
