"""`topk`, beside a sort of all scores in float64."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import EXTREME_IDS, assert_close, assert_equal, refused
from table_servers import on_every_store, on_servers

import sparseloom as sl

METRICS = ["dot", "cosine", "l2"]


def filled(store, rows, **options):
    table = store.create_table("t", rows.shape[1], **options)
    table.put(torch.tensor([*EXTREME_IDS, *range(1, len(rows) - 4)]), rows)
    return table


def sorted_scores(table, queries, k, metric, exclude=()):
    ids, rows = table.items()
    queries, rows = queries.double(), rows.double()
    if metric == "cosine":
        queries, rows = F.normalize(queries), F.normalize(rows)
    scores = -(queries[:, None] - rows).norm(dim=2) if metric == "l2" else queries @ rows.T
    for own, excluded in zip(scores, exclude, strict=False):
        own[torch.isin(ids, torch.tensor(excluded, dtype=torch.int64))] = -math.inf
    scores, order = scores.float().sort(descending=True, stable=True)
    return scores[:, :k].abs() if metric == "l2" else scores[:, :k], ids[order[:, :k]]


@pytest.mark.parametrize("metric", METRICS)
@on_every_store
def test_the_best_rows_are_found(store, metric):
    table = filled(store, torch.randn(1500, 19), dtype="bfloat16")
    table.erase(torch.arange(100, 700, 2))
    for count, k in [(300, 7), (2, len(table)), (0, 1)]:
        queries = torch.randn(count, 19)
        assert_close(
            table.topk(queries, k, metric=metric), sorted_scores(table, queries, k, metric)
        )


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("center", "spread"), [(1000, 1e-3), (0, 1e-20), (0, 1e17), (1, 1e-7)])
def test_rows_that_float32_products_cannot_tell_apart(store, metric, center, spread):
    table = filled(store, center + spread * torch.randn(2000, 32))
    queries = center + spread * torch.randn(5, 32)
    scores, ids = table.topk(queries, 10, metric=metric)
    expected = sorted_scores(table, queries, 10, metric)
    assert_equal(ids, expected[1])
    torch.testing.assert_close(scores, expected[0], rtol=1e-6, atol=0)


@pytest.mark.parametrize("metric", METRICS)
@on_servers
def test_ties_go_to_the_lower_id_and_shards_change_no_bit(store, metric):
    rows, queries = torch.randn(4, 5).repeat(300, 1), torch.randn(3, 5)
    rows[9], queries[0] = 0, 0
    table = filled(store, rows)
    found = table.topk(queries, 20, metric=metric)
    assert_equal(found, filled(sl.Store(), rows).topk(queries, 20, metric=metric))
    assert_equal(found[1], sorted_scores(table, queries, 20, metric)[1])


FORMS = {
    "lists": lambda lists: lists,
    "sets": lambda lists: [set(each) for each in lists],
    "arrays": lambda lists: tuple(np.array(each, np.int64) for each in lists),
    "from a loader": lambda lists: list(FORMS["offsets"](lists)),
    "padded": lambda lists: torch.tensor([[*e, *[-77] * (9 - len(e))] for e in lists]),
    "offsets": lambda lists: (torch.tensor(lists[0] + lists[2]), torch.tensor([0, 3, 3, 9])),
    "nested": lambda lists: torch.nested.nested_tensor(
        [torch.tensor(each, dtype=torch.int64) for each in lists], layout=torch.jagged
    ),
}


@pytest.mark.parametrize("form", FORMS)
@on_every_store
def test_each_query_leaves_out_its_own_ids(store, form):
    table, queries = filled(store, torch.randn(50, 4)), torch.randn(3, 4)
    best = table.topk(queries, 5)[1].tolist()
    lists = [best[0][:3], [], [*best[2], 999]]
    found = table.topk(queries, 5, exclude=FORMS[form](lists))
    assert_close(found, sorted_scores(table, queries, 5, "dot", lists))


@on_every_store
def test_bad_input(store):
    table, queries = filled(store, torch.randn(6, 2)), torch.ones(2, 2)
    for message, arguments, options in [
        ("has only 6 rows", (queries, 7), {}),
        ("query 1 excludes all except 5 rows", (queries, 6), {"exclude": [[], [0]]}),
        ("query 1 is NaN or infinite", ([[0, 0], [0, math.nan]], 1), {}),
        ("query 0 is NaN or infinite", ([[math.inf, 0]], 1), {}),
        ("k ", (queries, 0), {}),
        ("metric", (queries, 1), {"metric": "euclid"}),
        ("queries", (torch.ones(2, 3), 1), {}),
        ("queries", (torch.ones(2), 1), {}),
        ("exclude", (queries, 1), {"exclude": [[1]]}),
        ("may be two lists", (queries, 1), {"exclude": [torch.arange(3), torch.tensor([0, 1, 3])]}),
        ("exclude", (queries, 1), {"exclude": torch.ones(2, 1)}),
    ]:
        with refused(message, table):
            table.topk(*arguments, **options)
    with refused("has only 0 rows"):
        store.create_table("empty", 2).topk(queries, 1)


class Recommender(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.history = sl.EmbeddingBag(4, count=True)

    def forward(self, ids):
        table = self.history.table
        scores, best = table.topk(self.history(ids), 3, metric="cosine", exclude=ids)
        return scores, best, table.counts(best), table.log_probabilities(best)


@pytest.mark.parametrize("way", ["export", "compile"])
def test_a_model_that_retrieves_is_exported_and_compiled(way, tmp_path):
    model = Recommender()
    model.history.table.update(torch.randint(40, (200,)), torch.randn(200, 4))
    if way == "export":
        sl.export(model, torch.randint(40, (4, 5)), tmp_path / "model")
    other = (
        sl.load_model(tmp_path / "model")
        if way == "export"
        else torch.compile(model, backend="eager")
    )
    for batch in (1, 7):
        ids = torch.randint(40, (batch, 5))
        assert_equal(tuple(other(ids)), model(ids))
