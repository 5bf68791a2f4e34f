import pytest
import torch

import sparseloom as sl

IDS = sl.TensorSpec(("batch", 1), torch.int64)
GRAD = sl.TensorSpec(("batch", 2), torch.float32)
PULL = {
    "type": "pull_gpups_sparse",
    "inputs": {"W": ["emb"], "Ids": ["a", "b"]},
    "outputs": {"Out": ["x", "y"]},
    "attrs": {"size": [2, 2], "is_sparse": True, "is_distributed": True, "op_role": 0},
}
PUSH = {
    "type": "push_gpups_sparse",
    "inputs": {"Out@GRAD": ["x@GRAD", "y@GRAD"], "Ids": ["a", "b"]},
    "outputs": {"Out@GRAD": ["x@GRAD", "y@GRAD"]},
    "attrs": {"size": [2, 2]},
}
A, B = torch.tensor([[1], [0]]), torch.tensor([[2], [1]])
X, Y = [[1, 2], [0, 0]], [[3, 4], [1, 2]]


class Minus(sl.OpDef):
    factor: float = 1.0


(
    sl.op_trait(Minus)
    .apply_on_physical_tensor(lambda op, x, y: (x - op.factor * y,))
    .infer_output_attrs(lambda op, x, y: (x,))
    .older_names("old_minus", inputs=["X", "Y"], outputs=["Out"], fields={"alpha": "factor"})
    .fallback()
)


@pytest.fixture
def table(store):
    table = store.create_table("emb", 2, lr=1)
    table.put([1, 2], [[1, 2], [3, 4]])
    return table


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


def test_a_pull_and_its_push(table):
    graph = sl.Graph.from_legacy([PULL, PUSH], {"b": IDS, "a": IDS, "x@GRAD": GRAD, "y@GRAD": GRAD})
    ones = torch.ones(2, 2)
    assert lists(graph(B, A, ones, 2 * ones)) == [X, Y, *lists([ones, 2 * ones])]
    assert lists(table.items()) == [[1, 2], [[-2, -1], [1, 2]]]
    assert graph.nodes[0].op.is_distributed


def test_the_gradient_graph_of_a_translated_pull_pushes(table):
    with sl.Store() as elsewhere, sl.use_store(elsewhere):
        graph = sl.Graph.from_legacy([PULL], {"emb": table, "a": A, "b": B})
        graph.gradient()(A, B, torch.ones(2, 2), torch.ones(2, 2))
    assert table.items()[1].tolist() == [[-1, 0], [2, 3]]


def test_any_op_with_older_names_translates_and_outputs_can_be_chosen(table):
    minus = {"type": "old_minus", "inputs": {"Y": "x", "X": "y"}, "outputs": {"Out": "z"}}
    ops, inputs = [PULL, minus | {"attrs": {"alpha": 2.0}}], {"a": IDS, "b": IDS}
    z = [[1, 0], [1, 2]]
    assert lists(sl.Graph.from_legacy(ops, inputs)(A, B)) == [z]
    assert lists(sl.Graph.from_legacy(ops, inputs, outputs=["z", "x"])(A, B)) == [z, X]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "pull_box"}, r"op 0 \(pull_box\): no op was ever named 'pull_box'"),
        ({"attr": {}}, "the key 'attr' .did you mean 'attrs'"),
        ({"attrs": {"sizes": [2, 2]}}, "no attribute 'sizes' .did you mean 'size'"),
        ({"attrs": {}}, "attribute 'size' is missing"),
        ({"attrs": {"size": [2]}}, "slot 1 has none"),
        ({"attrs": {"size": [2, 2], "W": "emb"}}, "an input and an attribute"),
        ({"inputs": {"Keys": ["a", "b"]}}, r"no inputs named \['Keys'\]"),
        ({"inputs": {"Ids": ["a", "c"]}}, "no tensor is named 'c'"),
        ({"inputs": {"Ids": [1, 2]}}, "list of variables' names"),
        ({"inputs": {"Ids": []}}, "no slots"),
        ({"inputs": {"W": "a", "Ids": ["a", "b"]}}, "must name a table"),
        ({"inputs": {"W": "other", "Ids": ["a", "b"]}}, "no table 'other'"),
        ({"outputs": {"Result": ["x", "y"]}}, r"no outputs named \['Result'\]"),
        ({"outputs": {"Out": ["x"]}}, "give 2 distinct names"),
        ({"outputs": {"Out": ["x", "x"]}}, "give 2 distinct names"),
    ],
)
def test_a_bad_op_is_named(table, change, message):
    with pytest.raises(sl.InvalidArgumentError, match=message):
        sl.Graph.from_legacy([PULL | change], {"a": IDS, "b": IDS})


@pytest.mark.parametrize(
    ("w", "size"), [("pull_gpups_sparse_0.w_0", 2), ("pull_gpups_sparse_0.w_0", 3), ("dummy", 3)]
)
def test_paddles_dummy_parameter_stands_for_the_only_table_of_each_size(table, store, w, size):
    wide = store.create_table("wide", 3, lr=1, init="zeros")
    pull = PULL | {"inputs": {"W": [w], "Ids": ["a", "b"]}, "attrs": {"size": [2, size]}}
    graph = sl.Graph.from_legacy([pull], {"a": IDS, "b": IDS})
    assert lists(graph(A, B)) == [X, Y if size == 2 else [[0, 0, 0]] * 2]
    graph.gradient()(A, B, torch.zeros(2, 2), torch.ones(2, size))
    assert wide.lookup([2]).tolist() == [[-1 if size == 3 else 0] * 3]


def test_a_push_without_w_goes_to_the_table_that_its_slots_were_pulled_from(table, store):
    other = store.create_table("other", 2, lr=1, init="zeros")
    slots = {"inputs": {"Ids": ["a"]}, "attrs": {"size": [2]}}
    pull = slots | {"type": "pull_gpups_sparse", "inputs": {"W": ["w"], "Ids": ["a"]}}
    push = slots | {"type": "push_gpups_sparse", "inputs": {"Ids": ["a"], "Out@GRAD": ["g"]}}
    inputs = {"a": IDS, "g": torch.ones(1, 2), "w": other, "v": table}
    sl.Graph.from_legacy([pull, push], inputs)(torch.tensor([[77]]), torch.ones(1, 2))
    assert other.lookup([77]).tolist() == [[-1, -1]]
    second = pull | {"inputs": {"W": ["v"], "Ids": ["a"]}}
    with pytest.raises(sl.InvalidArgumentError, match=r"op 2 .* more than one table"):
        sl.Graph.from_legacy([pull, second, push], inputs)


def test_a_dummy_parameter_may_be_declared_and_fed(table):
    pull = PULL | {"inputs": {"W": ["w"], "Ids": ["a", "b"]}}
    graph = sl.Graph.from_legacy([pull], {"a": IDS, "b": IDS, "w": torch.zeros(2)})
    assert lists(graph(A, B, torch.ones(2))) == [X, Y]


def test_a_table_with_the_name_of_a_parameter_is_no_dummy(table, store):
    store.create_table("emb.w_0", 2, init="zeros")
    pull = PULL | {"inputs": {"W": ["emb.w_0"], "Ids": ["a", "b"]}}
    graph = sl.Graph.from_legacy([pull], {"a": IDS, "b": IDS})
    assert lists(graph(A, B)) == [[[0, 0], [0, 0]]] * 2


@pytest.mark.parametrize(
    ("ops", "inputs", "message"),
    [
        (PULL, {}, "pass a list"),
        (["pull_gpups_sparse"], {}, "op 0: .* pass a dict"),
        ([PULL], [IDS], "inputs is .* pass a dict"),
        ([PULL], {"a": (4, 1)}, r"inputs\['a'\] is \(4, 1\)"),
    ],
)
def test_bad_arguments_are_refused(ops, inputs, message):
    with pytest.raises(sl.InvalidArgumentError, match=message):
        sl.Graph.from_legacy(ops, inputs)
