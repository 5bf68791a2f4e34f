"""The regression that is blended with the network."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from sparseloom.cli.columns.features import CategoricalFeature, ListFeature, NumericFeature
from sparseloom.cli.columns.inputs import Inputs
from sparseloom.cli.data.dataset import Examples
from sparseloom.cli.trainer.models import score
from sparseloom.cli.trainer.regression.design import design, strongest, usual_strengths
from sparseloom.cli.trainer.regression.model import Regression
from sparseloom.cli.trainer.regression.solver import Penalties, solve

FEATURES = CategoricalFeature("a"), CategoricalFeature("b"), NumericFeature("x", (1, 2, 3, 4))


def examples_of(rows, seed, is_numeric=False, spreads=(1.0, 0.1)):
    effects = np.random.default_rng(0).normal(size=(2, 300)) * np.array(spreads)[:, None]
    rng = np.random.default_rng(seed)
    ids = rng.integers([300, 300, 5], size=(rows, 3))
    truth = effects[0, ids[:, 0]] + effects[1, ids[:, 1]] + ids[:, 2] / 4 - 1
    labels = truth + rng.normal(0, 0.5, rows) if is_numeric else truth + rng.logistic(size=rows) > 0
    return Examples(Inputs(ids, np.zeros((rows, 1), np.float32)), labels.astype(np.float32)), truth


def new_regression(features=FEATURES):
    return Regression([each.column for each in features], "sqrtn")


def dense(matrix):
    return torch.tensor(np.stack([matrix.times(each) for each in np.eye(matrix.width)], 1))


@pytest.mark.parametrize("noise", [None, 0.3])
def test_the_solution_is_the_optimum_and_the_tables_give_its_outputs(noise):
    (examples, _), rng = examples_of(200, 1, noise is not None), np.random.default_rng(0)
    bags = [rng.integers(9, size=rng.integers(4)).tolist() for _ in range(200)]
    ids, bags = examples.inputs.ids % 12, (pa.array(bags, pa.large_list(pa.int64())),)
    examples = Examples(Inputs(ids, examples.inputs.numbers, bags), examples.labels)
    regression = new_regression(features := (*FEATURES, ListFeature("l")))
    window = design(examples, features, tables := list(regression.estimates.tables.values()))
    problem, strengths = window.problem, usual_strengths(features)
    solution = solve(problem, Penalties(strengths, noise))

    unknowns = torch.tensor([*solution.unknowns, solution.bias], requires_grad=True)
    outputs = dense(problem.rows) @ dense(problem.basis) @ unknowns[:-1] + unknowns[-1]
    labels = torch.tensor(problem.labels).double()
    if noise is None:
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            outputs, labels, reduction="sum"
        )
    else:
        loss = (outputs - labels).square().sum() / (2 * noise)
    (loss + (torch.tensor(strengths[problem.groups]) * unknowns[:-1] ** 2).sum() / 2).backward()
    assert unknowns.grad.abs().max() < 0.01 < unknowns.abs().max()
    window.store(solution, tables)
    stored = score(regression, examples.inputs) + solution.bias
    torch.testing.assert_close(stored, outputs.detach().float(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("is_numeric", [False, True])
def test_each_column_gets_the_penalty_of_its_own_spread(is_numeric):
    examples, _ = examples_of(12_000, 1, is_numeric)
    problem = design(examples, FEATURES, list(new_regression().estimates.tables.values())).problem
    start = Penalties(usual_strengths(FEATURES), 4.0 if is_numeric else None)
    strengths, noise = solve(problem, start, strongest(FEATURES)).penalties
    assert strengths[0] ** -0.5 == pytest.approx(1, abs=0.12)
    assert 0.05 < strengths[3] ** -0.5 < 0.25
    assert noise == (pytest.approx(0.25, rel=0.05) if is_numeric else None)


def error_after(*fits, spreads=(1.0, 0.1)):
    regression, (unseen, truth) = new_regression(), examples_of(2000, 9, spreads=spreads)
    for windows in fits:
        assert sum(regression.fit(windows, FEATURES, False)) == sum(map(len, windows))
    return float(np.mean((score(regression, unseen.inputs).numpy() - truth) ** 2))


def test_windows_and_days_come_close_to_one_piece():
    examples, _ = examples_of(9000, 1)
    thirds = [examples[start : start + 3000] for start in (0, 3000, 6000)]
    whole = error_after([examples])
    assert error_after(thirds) < 1.1 * whole < 0.6 * error_after(thirds[:1])
    assert error_after(*([each] for each in thirds)) < 1.2 * whole


def test_an_estimate_that_has_gone_stale_gives_way():
    (before, _), (now, _) = examples_of(30_000, 1), examples_of(6000, 2, spreads=(-1.0, 0.1))
    assert error_after([before], [now], spreads=(-1.0, 0.1)) < 1


def test_labels_of_one_class_or_without_noise_give_finite_weights():
    examples, _ = examples_of(300, 1)
    for labels, is_numeric in ((np.zeros(300), False), (examples.inputs.ids[:, 2], True)):
        regression = new_regression()
        next(
            regression.fit(
                [Examples(examples.inputs, labels.astype(np.float32))], FEATURES, is_numeric
            )
        )
        outputs = score(regression, examples.inputs).numpy()
        assert np.abs(outputs - labels).max() < 0.05 if is_numeric else -30 < outputs.max() < -4


def test_rare_ids_without_an_effect_do_no_harm(train, write_csv, clicks, tmp_path):
    draws = np.random.default_rng(0).integers(400, size=(len(clicks), 6))
    rows = [
        row | {f"r{n}": f"v{x}" for n, x in enumerate(own)}
        for row, own in zip(clicks, draws, strict=True)
    ]
    flags = ["--label=clicked", "--epochs=3", "--no-refit"]
    noisy = train(write_csv(tmp_path / "a", rows), *flags)
    clean = train(write_csv(tmp_path / "b", clicks), *flags, "--overwrite")
    assert noisy["log_loss"] < clean["log_loss"] + 0.015
