import math

import numpy as np
import pytest
import torch

from sparseloom.cli.trainer import metrics
from sparseloom.cli.trainer.metrics import Scores


def scores_of(logits, labels):
    scores = Scores()
    scores.add(logits, labels)
    return scores


def auc_of_all_pairs(logits, labels):
    gaps = logits[labels == 1][:, None] - logits[labels == 0][None, :]
    return float((gaps.sign().double().mean() + 1) / 2)


def test_auc_equals_counting_every_pair_with_ties_as_half():
    logits = torch.randint(12, (300,)).float()
    labels = (torch.rand(300) < logits / 12).float()
    assert scores_of(logits, labels).auc == pytest.approx(auc_of_all_pairs(logits, labels))


@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (0, 0.01), (-7, 0.05), (0, 15), (30, 1)])
def test_auc_is_close_to_exact_wherever_the_logits_lie(centre, spread):
    noise = torch.randn(2000)
    logits, labels = centre + spread * noise, (torch.rand(2000) < noise.sigmoid()).float()
    exact = auc_of_all_pairs(logits, labels)
    assert scores_of(logits, labels).auc == pytest.approx(exact, abs=1e-4)


def test_extreme_logits_keep_their_side():
    logits = torch.tensor([-math.inf, -1e30, 0.0, 1e30, math.inf])
    assert scores_of(logits, torch.tensor([0.0, 0, 0, 1, 1])).auc == 1


def test_totals_add_up_across_pieces_and_ranks():
    logits, labels = torch.randn(100), torch.randint(2, (100,)).float()
    whole, parts = scores_of(logits, labels), scores_of(logits[:30], labels[:30])
    parts.add(logits[:0], labels[:0])
    parts.add(logits[30:70], labels[30:70])
    parts.totals += scores_of(logits[70:], labels[70:]).totals
    assert (parts.auc, parts.log_loss) == (whole.auc, pytest.approx(whole.log_loss))


def test_log_loss_stays_finite_for_a_confident_mistake():
    loss = scores_of(torch.tensor([0.0, 500.0]), torch.tensor([1.0, 0.0])).log_loss
    assert loss == pytest.approx((math.log(2) + 500) / 2)


@pytest.mark.parametrize("rows_at_once", [7, 1 << 21])
def test_auc_within_groups_is_that_of_all_their_pairs(monkeypatch, rows_at_once):
    monkeypatch.setattr(metrics, "ROWS_RANKED_AT_ONCE", rows_at_once)
    rng = np.random.default_rng(0)
    groups, labels = rng.integers(-30, 30, 300) * 3**35, rng.random(300) < 0.3
    logits = (rng.integers(4, size=300) + labels).astype(np.float32)
    pieces = [(groups[x], logits[x], labels[x]) for x in np.split(np.arange(300), [0, 100])]
    pairs = {
        group: np.sign(
            logits[(groups == group) & labels, None] - logits[(groups == group) & ~labels]
        )
        for group in set(groups)
    }
    aucs = [(pairs[group].mean() + 1) / 2 for group in groups if pairs[group].size]
    scored = sum(each.size > 0 for each in pairs.values())
    assert metrics.group_scores(pieces, 300) == (pytest.approx(np.mean(aucs)), scored, len(aucs))
