"""What torch's tools and programs' own loops do to gradients, beside the same on `nn.Embedding`."""

import copy
import math
import pickle

import pytest
import torch
from helpers import Model, assert_close, assert_equal, random_ids, refused, unchanged
from recipe import (
    Net,
    PlainNet,
    batches,
    by_norm,
    by_value,
    in_groups,
    loss_of,
    optimizers_of,
    weights,
)
from torch.nn import utils

import sparseloom as sl

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def grads(parameters):
    return [each.grad for each in parameters if each.grad is not None]


def each_grad(action):
    def tool(parameters):
        for grad in grads(parameters):
            action(grad)

    return tool


def divide(parameters):
    for each in parameters:
        each.grad /= 4


def divide_all(parameters):
    torch._foreach_div_(grads(parameters), 3)


def clear(parameters):
    for each in parameters:
        each.grad = None


def clip_in_two_calls(parameters):
    total = utils.get_total_norm(grads(parameters))
    utils.clip_grads_with_norm_(parameters, 0.5, total)
    return total


def summed(measure):
    return lambda parameters: sum(measure(grad) for grad in grads(parameters))


TRACEABLE = {
    "norm": by_norm,
    "norm 1": lambda parameters: utils.clip_grad_norm_(parameters, 2.0, 1),
    "norm inf": lambda parameters: utils.clip_grad_norm_(parameters, 0.1, math.inf),
    "norm one by one": lambda parameters: utils.clip_grad_norm_(parameters, 0.5, foreach=False),
    "norm in two calls": clip_in_two_calls,
    "value": by_value,
    "value one by one": lambda parameters: utils.clip_grad_value_(parameters, 0.05, False),
    "divide": divide,
    "two factors": each_grad(lambda grad: grad.data.mul_(0.5).mul_(torch.tensor(0.3))),
    "foreach": divide_all,
    "clamp": each_grad(lambda grad: grad.detach().clamp_(-0.02, 0.1)),
    "negate": each_grad(lambda grad: grad.neg_()),
    "zero": each_grad(lambda grad: grad.zero_()),
    "norms": summed(lambda grad: grad.data.norm(2) ** 2),
    "vector norms": summed(lambda grad: torch.linalg.vector_norm(grad.flatten(), 1)),
}
TOOLS = TRACEABLE | {
    "squares": summed(lambda grad: (grad**2).sum()),
    "products": summed(lambda grad: (grad * grad).double().sum()),
    "largest": lambda parameters: max(grad.abs().max() for grad in grads(parameters)),
    "joined": lambda parameters: torch.cat([g.view(-1) for g in grads(parameters)]).norm(),
    "clear": clear,
}
ROUTES = {
    "model": lambda net, optimizers: list(net.parameters()),
    "combined": lambda net, optimizers: in_groups(sl.CombinedOptimizer(*optimizers)),
    "apart": lambda net, optimizers: [*net.head.parameters(), *in_groups(optimizers[1])],
}


def run(net, route, tool, wrap=lambda step, state: step):
    optimizers = optimizers_of(net)
    parameters = route(net, optimizers)

    def step(ids):
        net.zero_grad()
        loss_of(net, ids).backward()
        result = tool(parameters)
        for optimizer in optimizers:
            optimizer.step()
        return result

    step = wrap(step, state=[net, *optimizers])
    return [step(ids) for ids in batches()[:3]], weights(net)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_does_to_tables_what_it_does_to_dense_weights(tool, route):
    expected = run(PlainNet(), ROUTES["model"], TOOLS[tool])
    assert_close(run(Net(), ROUTES[route], TOOLS[tool]), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("route", ["model", "combined"])
@pytest.mark.parametrize("tool", [*TRACEABLE, "clear"])
def test_a_traced_step_does_the_same(tool, route):
    expected = run(Net(), ROUTES[route], TOOLS[tool])
    assert_equal(run(Net(), ROUTES[route], TOOLS[tool], sl.trace), expected)


@pytest.mark.parametrize("route", ["model", "combined"])
@pytest.mark.parametrize("tool", ["squares", "joined"])
def test_other_measurements_run_eagerly_in_a_traced_step(tool, route):
    with pytest.warns(UserWarning, match="runs eagerly"):
        traced = run(Net(), ROUTES[route], TOOLS[tool], sl.trace)
    assert_equal(traced, run(Net(), ROUTES[route], TOOLS[tool]))


@pytest.mark.parametrize("route", ["model", "combined"])
@pytest.mark.parametrize("tool", ["norm", "value", "divide", "norms", "clear"])
def test_a_compiled_step_does_the_same(tool, route):
    torch.compiler.reset()
    wrap = lambda step, state: torch.compile(step, backend="aot_eager")  # noqa: E731
    expected = run(Net(), ROUTES[route], TOOLS[tool])
    assert_close(run(Net(), ROUTES[route], TOOLS[tool], wrap), expected)


@pytest.mark.parametrize("tool", ["norm", "value", "divide", "two factors"])
def test_a_loop_over_both_optimizers_reaches_each_table_once(tool):
    both = lambda net, optimizers: in_groups(*optimizers)  # noqa: E731
    assert_close(run(Net(), both, TOOLS[tool]), run(PlainNet(), both, TOOLS[tool]))


@pytest.mark.parametrize(
    "change",
    [
        lambda grad: grad / 4,
        lambda grad: grad.clamp(-0.1, 0.1),
        lambda grad: (grad.float() * 3).clone() / 4,
    ],
)
def test_assigning_a_changed_gradient(change):
    def tool(parameters):
        for each in parameters:
            each.grad = change(each.grad)

    assert_close(run(Net(), ROUTES["model"], tool), run(PlainNet(), ROUTES["model"], tool))
    with pytest.raises(sl.InvalidArgumentError, match="assigning to .grad cannot reach"):
        run(Net(), ROUTES["combined"], tool)


@pytest.mark.parametrize(
    "action",
    [
        lambda grad: grad.add_(1),
        lambda grad: grad.add_(torch.randn_like(grad)),
        lambda grad: grad.__setitem__(..., 1),
        lambda grad: torch.mul(grad, 2, out=grad),
        lambda grad: torch._foreach_sign_([grad]),
        lambda grad: setattr(grad, "data", torch.zeros_like(grad)),
    ],
)
def test_what_a_table_cannot_take_raises_in_groups_and_warns_through_the_model(action):
    module = sl.Embedding(2, init="zeros")
    optimizer = sl.SparseSGD(module, 1.0)
    module([1]).sum().backward()
    with pytest.raises(sl.InvalidArgumentError, match="cannot reach the table"):
        action(in_groups(optimizer)[0].grad)
    with pytest.warns(RuntimeWarning, match="leaves out the tables"):
        action(module.anchor.grad)
    optimizer.step()
    assert module([1]).tolist() == [[-1, -1]]


def test_bounds_that_would_move_every_other_row_are_refused():
    module = sl.Embedding(2)
    with refused("must include 0"):
        in_groups(sl.SparseSGD(module))[0].grad.clamp_(min=0.1)


def test_a_program_finds_a_bad_gradient():
    model = Model()
    optimizer = sl.SparseSGD(model)
    model.embedding([1]).backward(torch.tensor([[1.0, math.nan, 0, 0]]))
    for grad in (model.embedding.anchor.grad, in_groups(optimizer)[0].grad):
        assert not torch.isfinite(grad).all() and grad.isnan().any() and grad.norm().isnan()
    with pytest.raises(RuntimeError, match="non-finite"):
        utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)


class CallsItsBase(Model):
    def zero_grad(self, set_to_none=True):
        super().zero_grad(set_to_none)


class Loops(Model):
    def zero_grad(self, set_to_none=True):
        for each in self.parameters():
            if set_to_none:
                each.grad = None
            elif each.grad is not None:
                each.grad.data.zero_()


class WalksItself(Model):
    def parameters(self, recurse=True):
        return [self.embedding.anchor, *self.head.parameters()]


class LoopingSGD(sl.SparseSGD):
    zero_grad = torch.optim.Optimizer.zero_grad


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("kind", [Model, CallsItsBase, Loops, WalksItself, LoopingSGD])
def test_every_zero_grad_of_a_model_or_a_sparse_optimizer_clears(kind, set_to_none):
    model = Model() if kind is LoopingSGD else kind()
    dense, sparse = torch.optim.SGD(model.parameters()), LoopingSGD(model)
    model(random_ids(4)).backward()
    dense.step()
    (sparse if kind is LoopingSGD else model).zero_grad(set_to_none)
    with unchanged(model.embedding.table):
        sparse.step()


def test_there_is_no_gradient_before_backward_or_after_zero_grad():
    model = Model()
    assert grads(model.parameters()) == []
    model(random_ids(4)).backward()
    assert len(grads(model.parameters())) == 3
    model.zero_grad()
    assert grads(model.parameters()) == []


class Signs(torch.optim.Optimizer):
    """It changes gradients in place, as some optimizers do."""

    def step(self):
        for each in in_groups(self):
            each.data -= each.grad.mul_(0.5).sign_() * 0.1


def halve_and_subtract(parameters):
    for each in parameters:
        each.data -= each.grad.mul_(0.5)


class WithHelper(torch.optim.Optimizer):
    def step(self):
        halve_and_subtract(in_groups(self))


def by_hand(model, _):
    for each in model.parameters():
        each.data.sub_(0.1 * each.grad)
        each.grad = None


@pytest.mark.parametrize(
    "update",
    [
        by_hand,
        lambda model, dense: dense.zero_grad(),
        lambda model, dense: dense.zero_grad(False),
        lambda model, dense: (dense.step(), clear(model.parameters())),
        lambda model, _: Signs(model.parameters(), {}).step(),
    ],
)
@pytest.mark.parametrize("wrap", [lambda step, state: step, sl.trace])
def test_updating_and_clearing_the_dense_weights_leaves_the_tables_their_step(update, wrap):
    model = Model()
    reference = copy.deepcopy(model)
    reference(torch.arange(4)).backward()
    sl.SparseSGD(reference, 1.0).step()
    dense, sparse = torch.optim.Adam(model.parameters()), sl.SparseSGD(model, 1.0)

    def step(ids):
        model(ids).backward()
        update(model, dense)
        sparse.step()

    if wrap is sl.trace and "Signs" in update.__code__.co_names:
        wrap = lambda step, state: step  # noqa: E731
    wrap(step, state=[model, dense, sparse])(torch.arange(4))
    assert_equal(model.embedding.table.items(), reference.embedding.table.items())


@pytest.mark.parametrize("clip", [by_norm, by_value])
@pytest.mark.parametrize("unscaled", [(0,), (0, 1), (1, 0)])
def test_clipping_after_unscaling_one_optimizer_or_both(unscaled, clip):
    net, scaler = Net(), torch.amp.GradScaler("cpu")
    optimizers, results = optimizers_of(net), []
    for ids in batches()[:3]:
        net.zero_grad()
        scaler.scale(loss_of(net, ids)).backward()
        for number in unscaled:
            scaler.unscale_(optimizers[number])
        results.append(clip(net.parameters()))
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
    assert_close((results, weights(net)), run(PlainNet(), ROUTES["model"], clip))


def test_freezing_an_optimizers_parameters_freezes_its_tables():
    module = sl.EmbeddingCollection(["a", "b"], 1, init="zeros")
    first, second = (sl.SparseSGD(table, 1.0) for table in module.tables.values())
    with pytest.warns(RuntimeWarning, match="does not freeze"):
        in_groups(first)[0].requires_grad_(False)
    first = sl.CombinedOptimizer(first)
    for is_trained, expected in ((False, [0, -1]), (True, [-1, -2])):
        in_groups(first)[0].requires_grad = is_trained
        module([[1, 1]]).sum().backward()
        in_groups(first)[0].requires_grad_()
        first.step()
        second.step()
        assert module([[1, 1]]).flatten().tolist() == expected


@pytest.mark.parametrize(
    "remake",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.double(),
        lambda model: model.to_empty(device="cpu"),
    ],
)
def test_a_copied_or_converted_model_measures_its_own_tables(remake):
    module = remake(sl.Embedding(4))
    module([1, 2, 2]).sum().backward()
    assert utils.get_total_norm(grads(module.parameters())).item() == pytest.approx(20**0.5)


def test_a_hook_on_every_parameter_is_told_what_it_misses():
    with pytest.warns(RuntimeWarning, match="a hook on a parameter's gradient leaves out"):
        sl.Embedding(4).anchor.register_hook(torch.sign)


def test_an_optimizer_that_divides_by_a_weights_size_passes_over_the_anchor():
    model = Model()
    before = model.head.weight.clone()
    model(random_ids(4)).backward()
    torch.optim.Adafactor(model.parameters()).step()
    assert not torch.equal(model.head.weight, before)


def test_an_optimizers_helper_leaves_the_tables_alone():
    model = torch.nn.Sequential(sl.Embedding(1, init="zeros"))
    model([1]).sum().backward()
    WithHelper(model.parameters(), {}).step()
    sl.SparseSGD(model, 1.0).step()
    assert model([1]).item() == -1


def test_a_rate_that_a_loop_multiplies_into_each_gradient_is_not_the_tables():
    module = sl.Embedding(1, init="zeros")
    optimizer = sl.SparseSGD(module, 1.0)
    with pytest.warns(RuntimeWarning, match="updates its weights by hand"):
        for _ in range(3):
            module([1]).sum().backward()
            halve_and_subtract(module.parameters())
            optimizer.step()
            module.zero_grad()
    assert module([1]).item() == -3


def test_logging_norms_does_not_hide_a_shared_table_from_clipping():
    def tool(parameters):
        for grad in grads(parameters):
            grad.norm()
        return utils.clip_grad_norm_(parameters[::-1], 0.5, foreach=False)

    assert_close(run(Net(), ROUTES["model"], tool), run(PlainNet(), ROUTES["model"], tool))


def test_a_product_with_the_weights_says_what_it_leaves_out():
    net = Net()
    loss_of(net, batches()[0]).backward()
    flat = torch.cat([each.flatten() for each in grads(net.parameters())])
    with pytest.warns(RuntimeWarning, match="`dot` leaves out the tables"):
        product = flat.dot(utils.parameters_to_vector(net.parameters()))
    assert_close(product, sum((each * each.grad).sum() for each in net.head.parameters()))
