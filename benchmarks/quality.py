"""The trainer with default settings, beside tuned logistic regression and CatBoost.

`python benchmarks/quality.py [FOLDER]` scores the flights, and those of the public files named
below that it finds in FOLDER. Each seed draws the rows and a test fifth, which chooses nothing.
"""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.preprocessing import OneHotEncoder
from threadpoolctl import threadpool_limits
from timing import print_head, print_row

from sparseloom.cli.commands import demo

SEEDS, SAMPLES = range(3), (3_000, 10_000)
BUCKETS, STRENGTHS = (5, 10, 20, 50), (0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1, 2, 4)
MOST_FLIGHTS = 100_000


def tasks(folder: Path | None) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each has its label in the column `y`, and its ids as text."""

    def found(name: str) -> list[Path]:
        return (
            [path for end in ("", ".gz") for path in folder.rglob(name + end)][:1] if folder else []
        )

    for path in found("ratings.csv"):
        rows = pd.read_csv(path, dtype={"userId": str, "movieId": str})
        yield "MovieLens", rows[["userId", "movieId"]].assign(y=rows["rating"] >= 4)
    for path in (*found("bank-full.csv"), *found("bank.csv")):
        rows = pd.read_csv(path, sep=";").drop(columns="duration")
        yield path.name.partition(".")[0], rows.assign(y=rows["y"] == "yes")
    for path in found("adult.data"):
        rows = pd.read_csv(path, header=None, skipinitialspace=True).add_prefix("column")
        yield "Adult", rows.drop(columns="column14").assign(y=rows["column14"] == ">50K")
    rows = pd.read_csv(demo.find_flights()).dropna(subset="arr_delay")
    rows = rows.sample(MOST_FLIGHTS, random_state=0)
    columns = rows[[*demo.CATEGORICAL, *demo.NUMERIC]].astype({"flight": str})
    yield "Flights", columns.assign(y=rows["arr_delay"] > demo.LATE_AFTER_MINUTES)


def ours(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        train.to_csv(f"{folder}/train.csv", index=False)
        test.to_csv(f"{folder}/test.csv", index=False)
        for command in (
            f"train train.csv --label y --seed {seed} --out model",
            "predict model test.csv -o scores.csv",
        ):
            arguments = [sys.executable, "-m", "sparseloom", *command.split()]
            subprocess.run(arguments, cwd=folder, check=True, capture_output=True)
        return pd.read_csv(f"{folder}/scores.csv")["probability"].to_numpy()


def logistic_regression(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> np.ndarray:
    """One-hot. Five-fold cross-validation chooses the numbers' buckets and the penalty."""
    labels, rows = train["y"].to_numpy(), pd.concat([train.drop(columns="y"), test])
    numeric, tried = rows.select_dtypes("number").columns, []
    for buckets in BUCKETS if len(numeric) else BUCKETS[:1]:
        cut = rows.copy()
        for name in (each for each in numeric if train[each].nunique() > buckets):
            edges = np.unique(train[name].quantile(np.arange(1, buckets) / buckets))
            cut[name] = np.searchsorted(edges, rows[name])
        encoder = OneHotEncoder(handle_unknown="ignore").fit(cut[: len(train)])
        known, unknown = encoder.transform(cut[: len(train)]), encoder.transform(cut[len(train) :])
        losses = np.zeros(len(STRENGTHS))
        for fit, held in StratifiedKFold(5, shuffle=True, random_state=seed).split(known, labels):
            model = LogisticRegression(max_iter=300, warm_start=True)
            for number, strength in enumerate(STRENGTHS):
                model.set_params(C=strength).fit(known[fit], labels[fit])
                losses[number] += log_loss(labels[held], model.predict_proba(known[held]))
        tried.append((losses.min(), STRENGTHS[losses.argmin()], known, unknown))
    _, strength, known, unknown = min(tried, key=lambda each: each[0])
    model = LogisticRegression(C=strength, max_iter=2_000, tol=1e-6).fit(known, labels)
    return model.predict_proba(unknown)[:, 1]


def catboost(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> np.ndarray:
    """Its defaults. As for ours, a fifth chooses the number of trees, and then all rows train."""
    labels, rows = train["y"].astype(int), train.drop(columns="y")
    make = functools.partial(
        CatBoostClassifier,
        cat_features=list(rows.select_dtypes(exclude="number")),
        random_seed=seed,
        thread_count=1,
        verbose=False,
        allow_writing_files=False,
    )
    fit, held = train_test_split(rows.index, test_size=0.2, stratify=labels, random_state=seed)
    trial = make(early_stopping_rounds=50)
    trial.fit(rows.loc[fit], labels[fit], eval_set=(rows.loc[held], labels[held]))
    model = make(iterations=trial.tree_count_, learning_rate=trial.learning_rate_)
    return model.fit(rows, labels).predict_proba(test)[:, 1]


def scores(rows: pd.DataFrame, size: int, seed: int) -> list[tuple[float, float]]:
    drawn = rows.iloc[np.random.default_rng(seed).permutation(len(rows))[:size]]
    train, test = drawn[: size * 4 // 5], drawn[size * 4 // 5 :]
    with threadpool_limits(1):
        chances = [
            contender(train, test.drop(columns="y"), seed)
            for contender in (ours, logistic_regression, catboost)
        ]
    return [(roc_auc_score(test["y"], each), log_loss(test["y"], each)) for each in chances]


def main(folder: Path | None = None) -> None:
    names = ("Sparseloom", "logistic regression", "CatBoost")
    print_head("Data", "Rows", *(f"{score}: {x}" for score in ("AUC", "Log-loss") for x in names))
    with ProcessPoolExecutor(2) as pool:
        runs = [
            (name, size, [pool.submit(scores, rows, size, seed) for seed in SEEDS])
            for name, rows in tasks(folder)
            for size in (*(each for each in SAMPLES if each < len(rows)), len(rows))
        ]
        for name, size, futures in runs:
            aucs, losses = np.mean([future.result() for future in futures], axis=0).T
            cells = [
                f"**{value:.4f}**" if value == best else f"{value:.4f}"
                for values, best in ((aucs, aucs.max()), (losses, losses.min()))
                for value in values
            ]
            print_row(name, f"{size:,}", *cells)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:2]))
