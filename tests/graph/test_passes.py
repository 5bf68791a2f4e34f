"""Each pass does its work, and leaves alone what would change a result."""

import random
from dataclasses import replace

import pytest
import torch

import sparseloom as sl
from sparseloom import ops
from sparseloom.ops.aten.op import Aten
from sparseloom.ops.distributed.groups import GroupBarrier
from sparseloom.ops.embedding.merged import MergedLookups
from sparseloom.store import lookups
from sparseloom.store.client.cluster import Cluster

X = torch.tensor([0.5, -1.0, 2.0])
IDS = torch.tensor([[1, 2], [2, 7], [1, 1]])
ANCHOR = torch.empty(0)
on_all_stores = pytest.mark.parametrize("store", ["embedded", "shm", "tcp"], indirect=True)


def names(graph):
    return [
        node.op.name.split(".")[1] if isinstance(node.op, Aten) else type(node.op).__name__
        for node in graph.nodes
    ]


def aten(name, *values):
    op = Aten(f"aten.{name}", tuple(("tensor", place) for place in range(len(values))))
    return sl.apply(op, *values)[0]


def built(function, *examples):
    with sl.Graph() as graph:
        graph.output(*function(*[graph.input(sl.TensorSpec.of(each)) for each in examples]))
    return graph


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def traced_names(function, *arguments, **options):
    """Calls it three times, eagerly and traced, and spoils each result before the next call."""
    traced = sl.trace(function, **options)
    for seed in range(3):
        results = []
        for each in (function, traced):
            torch.manual_seed(seed)
            copies = [argument.clone() for argument in arguments]
            results.append((each(*copies), copies))
        assert_same(*results)
        results[1][0].fill_(99)
    return names(traced.graph)


def test_dead_nodes_go_and_writes_stay():
    def function(x):
        x.cos()
        x.add_(1)
        return x.sin()

    assert traced_names(function, X) == ["RequireSizes", "add_", "sin"]


def test_a_common_subexpression_is_computed_once():
    assert traced_names(lambda x: x.sin().exp() * x.sin().exp(), X)[1:] == ["sin", "exp", "mul"]


def input_written_between(x):
    first = x.sin()
    x[1:].add_(1)
    return first + x.sin()


def one_copy_written_later(x):
    first, second = x.sin(), x.sin()
    second.view(-1).mul_(3)
    return first - second


def view_reshaped_later(x):
    first, second = x.view(1, -1), x.view(1, -1)
    second.t_()
    return first.sin() - second.sin()


@pytest.mark.parametrize(
    "function", [input_written_between, one_copy_written_later, view_reshaped_later]
)
def test_nothing_is_shared_across_a_write(function):
    assert traced_names(function, X).count("sin") == 2


def test_inputs_may_be_the_same_tensor():
    def function(x, y):
        first = aten("sin.default", x)
        aten("neg_.default", y)
        return [aten("add.Tensor", first, aten("sin.default", x))]

    x = X.clone()
    assert_same(built(function, X, X).optimized()(x, x)[0], torch.zeros(3))


def test_random_numbers_are_neither_shared_nor_folded():
    assert traced_names(lambda x: torch.rand(3) - torch.rand(3) + x, X).count("rand") == 2


def test_results_never_come_to_share_memory():
    first, second = sl.trace(lambda x: (x.sin()[1:], x.sin()[1:]))(X)
    first.zero_()
    assert_same(second, X.sin()[1:])


def test_gradients_of_parameters_keep_their_bits():
    weight, scale = torch.randn(1000, requires_grad=True), torch.randn(1000)

    def function(x):
        return (weight.sin() * x + weight.sin() * 3).sum()

    expected = torch.autograd.grad(function(scale), weight)
    assert_same(torch.autograd.grad(sl.trace(function)(scale), weight), expected)


def test_constants_are_folded():
    found = traced_names(lambda x: x + (torch.tensor([1.0, 2, 3]) * torch.arange(3)).exp(), X)
    assert found == ["RequireSizes", "add"]


def test_constants_that_are_written_or_returned_are_made_anew():
    assert "ones" in traced_names(lambda x: torch.ones(3).add_(x) * 2, X)
    assert "ones" in traced_names(lambda x: torch.ones(4)[1:], X)


def test_only_fixed_constants_are_folded():
    scale = torch.ones(3)
    program = built(lambda x, y: [aten("mul.Tensor", x, aten("neg.default", y))], X, X)._program
    x, y = program.inputs
    held, fixed = (
        sl.Graph._from_program(
            replace(program, inputs=(x,), constants={y: scale}, fixed=frozenset(each))
        ).optimized()
        for each in ([], [y])
    )
    assert names(fixed) == ["mul"]
    assert_same(fixed(X)[0], -X)
    scale.fill_(2)
    assert_same(held(X)[0], -2 * X)


def copy_of(source, strides=(1,)):
    return source.new_empty_strided(source.shape, strides).copy_(source)


@pytest.mark.parametrize(
    ("function", "is_copied"),
    [
        (lambda x: copy_of(x.exp()).add_(1), False),
        (lambda x: copy_of(x.sum().expand(3)).add_(1), True),
        (lambda x: copy_of(x.sum().expand(1)).view(torch.int16), True),
        (lambda x: torch.view_as_real(copy_of((x * 1j).conj())), True),
        (lambda x: copy_of(x.exp()[1:]).as_strided((2,), (1,), 0), True),
        (lambda x: copy_of(x).add_(1), True),
        (lambda x: copy_of(torch.ones(3)).add_(x), True),
        (lambda x: copy_of(x.exp(), (2,)).as_strided((2,), (2,)), True),
        (lambda x: [copy_of(y := x.exp()).add_(1), y][1], True),
        (lambda x: [y := x.exp(), v := y.view(3), copy_of(y).add_(1) + v][2], True),
    ],
)
def test_a_copy_takes_over_only_memory_that_nothing_else_needs(function, is_copied):
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], 0.1)

    def step(x):
        weight.grad = x.view(3) * 2
        optimizer.step()
        return function(x.view(3))

    assert ("copy_" in traced_names(step, X, state=[optimizer])) == is_copied


def test_a_copy_stays_where_the_callers_autograd_needs_its_source():
    x = X.clone().requires_grad_()
    sl.trace(lambda x: copy_of(x.view(3).exp()).add_(1))(x).sum().backward()
    assert_same(x.grad, X.exp())


def test_a_traced_step_copies_no_dense_gradient():
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    traced, kept = sl.trace(step, state=[model, optimizer]), []
    for scale in (1, 2, 3):
        traced(X.repeat(2, 1) * scale)
        kept.append(model.weight.grad)
    assert_same(kept, [X.repeat(2, 1) * 2 * scale for scale in (1, 2, 3)])
    assert "copy_" not in names(traced.graph)


def test_values_are_freed_by_their_last_user_and_optimising_twice_is_safe():
    def function(x):
        sine = aten("sin.default", x)
        return [aten("add.Tensor", aten("exp.default", sine), sine)]

    graph = built(function, X).optimized().optimized()
    sine, exp, add = graph.nodes
    assert (sine.frees, exp.frees, add.frees) == ((), (), exp.outputs + sine.outputs)
    assert_same(graph(X)[0], X.sin().exp() + X.sin())


def test_collectives_are_neither_shared_nor_dropped():
    def function(x):
        first, second, _ = (sl.apply(ops.CollectiveComm("all_reduce_sum"), x)[0] for _ in range(3))
        return [aten("neg.default", aten("add.Tensor", first, second))]

    assert names(built(function, X).optimized()).count("CollectiveComm") == 3


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_with_views_and_writes(seed):
    def function(*inputs):
        chooser, values = random.Random(seed), list(inputs)
        for _ in range(25):
            name = chooser.choice(["sin", "sin", "t", "t", "alias", "contiguous", "neg_"])
            values.append(aten(f"{name}.default", chooser.choice(values[:6])))
        total = values[-1]
        for value in values:
            total = aten("add.Tensor", total, value)
        return [total, chooser.choice(values)]

    square = torch.randn(2, 2)
    graph, results = built(function, square, square), []
    for each in (graph, graph.optimized()):
        x = square.clone()
        results.append((each(x, x), x))
    assert_same(*results)


def look_up(table, ids):
    return sl.apply(ops.PooledLookup((table, table), frozen=True), ANCHOR, ids)[0]


@pytest.mark.parametrize(
    ("between", "merges"),
    [
        (lambda ids: aten("neg.default", ids), True),
        (lambda ids: sl.apply(ops.TableErase("a"), ids), True),
        (lambda ids: sl.apply(ops.TableErase("b"), ids), False),
        (lambda ids: aten("neg_.default", ids), False),
        (lambda ids: sl.apply(GroupBarrier()), False),
    ],
)
def test_a_lookup_moves_only_past_what_cannot_change_it(store, between, merges):
    def function(ids):
        first = look_up("a", ids)
        between(ids)
        return first, look_up("b", aten("alias.default", ids))

    tables = [store.create_table(name, 2) for name in "ab"]
    graph, results = built(function, IDS), []
    for each in (graph, graph.optimized()):
        for table in tables:
            table.put([1, 2], torch.tensor([[1.0, 2], [3, 4]]))
        results.append(each(IDS.clone()))
    assert_same(*results)
    assert ("MergedLookups" in names(each)) == merges


def test_a_lookup_that_needs_another_waits_for_it(store):
    first, second = sl.Embedding(2).requires_grad_(False), sl.Embedding(2).requires_grad_(False)
    assert traced_names(lambda x: second(first(x).argmax(-1)), IDS).count("PooledLookup") == 2


class Towers(torch.nn.Module):
    """With `mixed`, the lookups differ in dim, mode and padding, and one table is used twice."""

    def __init__(self, store, prefix, mixed):
        super().__init__()
        dims = (4, 4, 4, 3) if mixed else (4, 4, 4)
        self.tables = [store.create_table(f"{prefix}{n}", d, seed=n) for n, d in enumerate(dims)]
        self.singles = torch.nn.ModuleList(sl.Embedding(t.dim, table=t) for t in self.tables)
        self.bag = sl.EmbeddingBag(4, table=self.tables[0], padding_id=2) if mixed else None

    def forward(self, ids):
        rows = [single(ids[:, n]) for n, single in enumerate(self.singles)]
        return rows if self.bag is None else [*rows, self.bag(ids)]

    def contents(self):
        return [(len(table), table.lookup(torch.arange(9))) for table in self.tables]


def train(store, mixed, traced):
    torch.manual_seed(0)
    model = Towers(store, f"t{traced}", mixed)
    head = torch.nn.Linear(19 if mixed else 12, 1)
    dense, sparse = torch.optim.SGD(head.parameters(), 0.1), sl.SparseAdagrad(model, lr=0.1)

    def step(ids):
        dense.zero_grad()
        loss = (head(torch.cat(model(ids), 1)) - 1).square().mean()
        loss.backward()
        dense.step()
        sparse.step()
        return loss.detach()

    step = sl.trace(step, state=[model, head, dense, sparse]) if traced else step
    losses = [step(torch.randint(9, (size, 4))) for size in (5, 64, 5000, 3)]
    return step, (losses, model.contents())


@on_all_stores
@pytest.mark.parametrize("mixed", [False, True])
def test_merged_lookups_train_to_the_same_bits(store, mixed):
    step, results = train(store, mixed, traced=True)
    assert_same(results, train(store, mixed, traced=False)[1])
    found = names(step.graph)
    assert (found.count("MergedLookups"), found.count("MergedRecords")) == (1, 1)
    assert not {"PooledLookup", "RecordGradient", "LookupResult"} & {*found}


@pytest.mark.parametrize("store", ["tcp"], indirect=True)
def test_merged_lookups_make_one_request_whatever_their_dims(store, monkeypatch):
    model, ids = Towers(store, "t", mixed=True), torch.randint(9, (6, 4))
    expected, traced, requests, fetch = model(ids), sl.trace(model), [], Cluster.fetch

    def counted(cluster, wanted, out):
        requests.append([table.dim for table, _ in wanted])
        fetch(cluster, wanted, out)

    monkeypatch.setattr(Cluster, "fetch", counted)
    assert_same(traced(ids), expected)
    assert requests == [[4, 4, 4, 3, 4]]
    monkeypatch.setattr(lookups, "_TABLES_PER_SHARED_REQUEST", 3)
    assert_same(traced(ids), expected)
    assert requests[1:] == [[4, 4, 4], [3, 4]]


@pytest.mark.parametrize("mixed", [False, True])
def test_a_merged_forward_pass_trains_only_the_tables_that_the_loss_uses(store, mixed):
    ids, results = torch.randint(9, (64, 4)), []
    for name in ("eager", "traced"):
        model = Towers(store, name, mixed)
        sparse = sl.SparseAdagrad(model, lr=0.1)
        forward = sl.trace(model) if name == "traced" else model
        rows = forward(ids)
        (rows[0].mul_(3).sin() * rows[-1]).sum().backward()
        sparse.step()
        results.append(model.contents())
    assert "MergedLookups" in names(forward.graph)
    assert_same(*results)
    assert [count for count, _ in results[1][:2]] == [9, 0]


@pytest.mark.parametrize(
    "parts", [(), 3, ((1, 1),), ((3, 1),), ((2, 0),), ((2, 2),), ((2, 1, "median"),), (("2", 1),)]
)
def test_parts_that_do_not_fit_are_refused(store, parts):
    store.create_table("a", 2)
    with pytest.raises(sl.InvalidArgumentError, match=r"parts|takes 2 inputs"):
        sl.apply(MergedLookups(("a", "a"), parts), IDS)


class Double(sl.OpDef):
    pass


(
    sl.op_trait(Double)
    .as_torch_function(lambda op: lambda x: (2 * x,))
    .when_disabled(lambda op, x: (aten("clone.default", x),))
    .infer_output_attrs(lambda op, x: (x,))
    .fallback()
)


def test_each_node_keeps_its_own_switch():
    def function(x):
        ones = sl.apply(Aten("aten.ones.default", (("list", 3),)))[0]
        first, second, third = (sl.apply(Double(), each)[0] for each in (x, x, ones))
        return [aten("add.Tensor", aten("add.Tensor", first, second), third)]

    graph = built(function, X).optimized()
    assert_same(graph(X)[0], 4 * X + 2)
    for node in [node for node in graph.nodes if isinstance(node.op, Double)][1:]:
        node.disable = True
    assert_same(graph(X)[0], 3 * X + 1)
