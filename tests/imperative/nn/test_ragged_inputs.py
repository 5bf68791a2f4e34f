"""Nested tensors and TorchRec's deduplicated batches, in every module."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_equal, refused, weight_of

import sparseloom as sl

LISTS = [torch.tensor(each, dtype=torch.int64) for each in ([1, 2, 2], [], [5], [7, 1])]
VALUES, OFFSETS = torch.cat(LISTS), torch.tensor([0, 3, 3, 4, 6])


def with_gaps():
    padded = torch.stack([F.pad(each, (1, 3 - len(each)), value=9) for each in LISTS])
    return torch.nested.narrow(padded, 1, 1, OFFSETS.diff(), layout=torch.jagged)


NESTED = {
    "jagged": lambda: torch.nested.nested_tensor(LISTS, layout=torch.jagged),
    "int32": lambda: torch.nested.nested_tensor_from_jagged(VALUES.int(), OFFSETS.int()),
    "strided": lambda: torch.nested.nested_tensor(LISTS),
    "with gaps": with_gaps,
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("form", NESTED)
def test_every_module_takes_nested_ids(form):
    ids, single = NESTED[form](), sl.Embedding(3, init_scale=1)
    table, weight = single.table, weight_of(single.table).requires_grad_()
    features = {"a": sl.Feature(3, table=table), "b": sl.Feature(3, table=table, mode=None)}
    both = sl.EmbeddingDict(features)({"a": ids, "b": ids})
    found = [
        *(torch.cat(each.unbind()) for each in (single(ids), both["b"])),
        sl.EmbeddingBag(3, table=table, mode="sum")(ids),
        sl.EmbeddingCollection({"a": table}, 3)({"a": ids})[:, 0],
        both["a"],
    ]
    expected = [weight[VALUES]] * 2 + [
        F.embedding_bag(VALUES, weight, OFFSETS[:-1], mode="sum")
    ] * 3
    assert_close(found, expected)
    for each in (found, expected):
        torch.cat(each).sin().sum().backward()
    sl.SparseSGD(table, 1.0).step()
    assert_close(weight_of(table), weight - weight.grad)


def test_rows_have_the_ragged_size_of_their_ids_and_bags_take_nested_weights():
    ids, bag = NESTED["jagged"](), sl.EmbeddingBag(2, mode="sum")
    weights = ids.float()
    rows = sl.Embedding(2, table=bag.table)(ids) * weights.unsqueeze(-1)
    assert_close(bag(ids, per_sample_weights=weights), rows.sum(1))
    with refused("has its own offsets"):
        bag(ids, OFFSETS)


def deduplicated(choices):
    return pytest.importorskip("torchrec").KeyedJaggedTensor(
        ["a", "b"],
        VALUES,
        VALUES.float(),
        lengths=OFFSETS.diff(),
        stride_per_key_per_rank=[[3], [1]],
        inverse_indices=choices and (["a", "b"], torch.tensor(choices)),
    )


def test_a_deduplicated_batch_trains_as_the_whole_one():
    values = torch.tensor([5, 1, 2, 2, 5]), torch.tensor([7, 1] * 4)
    offsets = torch.tensor([0, 1, 4, 4, 5]), torch.arange(0, 10, 2)
    whole = {n: (v, o, v.float()) for n, v, o in zip("ab", values, offsets, strict=True)}
    results = []
    for batch in (deduplicated([[2, 0, 1, 2], [0] * 4]), whole):
        module = sl.EmbeddingCollection(["b", "a"], 2, seed=1, count=True)
        (pooled := module(batch)).sin().sum().backward()
        sl.SparseSGD(module, 1.0).step()
        results.append((pooled, module.state_dict()))
    assert_equal(*results)


@pytest.mark.parametrize(
    ("choices", "message"),
    [(None, "give inverse_indices"), ([[3], [0]], "below its 3 bags"), ([[-1], [0]], "from 0")],
)
def test_a_bad_deduplicated_batch(choices, message):
    with refused(message):
        sl.EmbeddingCollection(["a", "b"], 2)(deduplicated(choices))


def test_a_traced_function_refuses_nested_arguments():
    with refused("only dense tensors", error=sl.TraceError):
        sl.trace(sl.EmbeddingBag(2))(NESTED["jagged"]())


def test_nested_weights_need_the_offsets_of_their_ids():
    weights = torch.nested.nested_tensor_from_jagged(VALUES.float(), torch.tensor([0, 1, 2, 3, 6]))
    with refused("the offsets of the ids"):
        sl.EmbeddingBag(2, mode="sum")(NESTED["jagged"](), per_sample_weights=weights)


def test_sequences_of_equal_lengths_can_be_added():
    module = sl.EmbeddingDict({name: sl.Feature(2, mode=None) for name in "ab"})
    found = module((VALUES.repeat(2), torch.cat([OFFSETS, OFFSETS[1:] + 6])))
    assert_equal((found["a"] + found["b"]).values(), found["a"].values() + found["b"].values())


def test_nested_ids_are_compiled_whole():
    bag, ids = sl.EmbeddingBag(2), NESTED["jagged"]()
    assert_equal(torch.compile(bag, backend="aot_eager", fullgraph=True)(ids), bag(ids))
