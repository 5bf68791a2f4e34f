"""`sample` and `log_probabilities`."""

import math

import pytest
import torch
from helpers import EXTREME_IDS, assert_close, assert_equal, refused
from table_servers import on_every_store, on_servers

import sparseloom as sl


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def count(table, ids):
    table.update(ids, torch.ones(len(ids), table.dim))


def exact(table, power):
    ids = table.items()[0]
    weights = table.counts(ids).double() ** power
    return ids, (weights / weights.sum()).log().float()


@pytest.mark.parametrize("power", [0, 0.75, 1, 2])
@on_every_store
def test_ids_are_drawn_as_often_as_their_probabilities_say(store, power):
    table = store.create_table("t", 1, count=True)
    count(table, torch.tensor(EXTREME_IDS).repeat_interleave(torch.tensor([1, 2, 5, 9, 20])))
    table.put([77], [[0.0]])
    ids, expected = exact(table, power)
    assert_close(table.log_probabilities(ids, power=power), expected)
    assert table.log_probabilities([[5]], power=power).tolist() == [[-math.inf]]
    drawn, logarithms = table.sample(40_000, power=power, generator=seeded())
    assert_equal(logarithms, table.log_probabilities(drawn, power=power))
    shares = (drawn[:, None] == ids).float().mean(0)
    torch.testing.assert_close(shares, expected.exp(), rtol=0, atol=0.01)
    assert (77 in drawn) == (power == 0)


@on_servers
def test_a_draw_depends_on_the_contents_alone(store):
    """Not on the shards, the order of arrival, or whether the sampler has followed each change."""
    served, own = (each.create_table("t", 1, count=True) for each in (store, sl.Store()))
    generator = seeded(1)
    for step in range(25):
        ids = torch.randint(40 * (step + 1), (150,), generator=generator) * -(2**50 + 1)
        count(served, ids), count(own, ids.flip(0))
        if step % 7 == 6:
            served.erase(ids[:30]), own.erase(ids[:30])
        if step % 5 == 4:
            served.put(ids[:9] + 1, torch.ones(9, 1)), own.put(ids[:9] + 1, torch.ones(9, 1))
        for power in (0.75, 0):
            drawn = served.sample(200, power=power, generator=seeded(step))
            if step % 3 == 0:
                assert_equal(drawn, own.sample(200, power=power, generator=seeded(step)))
    ids, expected = exact(served, 0.75)
    assert_close(served.log_probabilities(ids), expected)


def test_the_sampler_follows_steps_evictions_shrinking_and_loads():
    module = sl.Embedding(1, count=True, max_rows=50)
    table, optimizer = module.table, sl.SparseSGD(module, 0.1)

    def check():
        ids, expected = exact(table, 0.75)
        assert_close(table.log_probabilities(ids), expected)
        assert table.contains(table.sample(500)[0]).all()

    for step in range(12):
        module(torch.randint(20, (30,)) + 8 * step).sum().backward()
        optimizer.step()
        check()
        if step == 3:
            saved = module.state_dict()
    assert table.shrink(max_idle_steps=0)
    check()
    module.load_state_dict(saved)
    check()


@pytest.mark.filterwarnings("error")
def test_a_traced_step_draws_what_an_eager_one_does():
    results = []
    for wrap in (lambda step, state: step, sl.trace):
        torch.manual_seed(0)
        module = sl.Embedding(4, count=True)
        optimizer = sl.SparseAdagrad(module, 0.1)
        count(module.table, torch.arange(10))

        def step(ids, module=module, optimizer=optimizer):
            others, logarithms = module.table.sample(6)
            scores = module(ids) @ module(others).T - logarithms
            scores.logsumexp(1).sum().backward()
            optimizer.step()
            table = module.table
            return (
                others,
                table.counts(ids),
                table.log_probabilities(ids),
                *table.topk(scores[:, :4], 2),
            )

        step = wrap(step, state=[module, optimizer])
        results.append([step(torch.arange(3) + 5 * n) for n in range(4)])
    assert_equal(*results)


@on_every_store
def test_what_cannot_be_sampled(store):
    plain, counted = store.create_table("plain", 1), store.create_table("counted", 1, count=True)
    with refused("no rows to sample"):
        counted.sample(1)
    assert counted.log_probabilities([1]).tolist() == [-math.inf]
    for table in (plain, counted):
        table.put([1], [[0.0]])
        assert [each.tolist() for each in table.sample(2, power=0)] == [[1, 1], [0, 0]]
    with refused("count=True, or sample uniformly with power=0"):
        plain.sample(1)
    with refused("has counted no id yet"):
        counted.sample(1)
    count(counted, [1] * 100)
    for n, power, message in [(-1, 1, "n "), (1.5, 1, "n "), (1, -1, "power"), (1, 50, "lower")]:
        with refused(message, counted):
            counted.sample(n, power=power)
    assert [each.tolist() for each in counted.sample(0)] == [[], []]


def test_a_compiled_graph_draws_afresh_what_eager_code_draws():
    table = sl.Embedding(2, count=True).table
    count(table, [1, 2, 2, *range(100)])

    def draw(batch, power):
        first, second = table.sample(len(batch), power=power), table.sample(9)
        return *first, *second, table.log_probabilities(batch, power=power)

    def run(function):
        torch.manual_seed(3)
        return [function(torch.arange(n), p) for n, p in [(8, 0.5), (8, 0.5), (5, 0.5), (6, 0.0)]]

    compiled = torch.compile(draw, backend="aot_eager", fullgraph=True)
    found = run(compiled)
    assert not found[0][0].equal(found[1][0])
    assert_equal(found, run(draw))
    count(table, [200] * 50)
    assert_equal(run(compiled), run(draw))


def test_a_generator_breaks_a_compiled_graph():
    table, generator = sl.Embedding(2, count=True).table, seeded()
    count(table, list(range(100)))

    def draw():
        return table.sample(9, generator=generator)

    with pytest.raises(RuntimeError, match="generator_needs_a_graph_break"):
        torch.compile(draw, backend="aot_eager", fullgraph=True)()
    assert_equal(torch.compile(draw, backend="aot_eager")(), table.sample(9, generator=seeded()))
