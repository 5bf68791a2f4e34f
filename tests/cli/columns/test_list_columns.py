import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparseloom
from sparseloom.cli.columns.labels import LabelRule
from sparseloom.cli.data.batches import BatchReader
from sparseloom.cli.data.prepare import prepare
from sparseloom.cli.data.request import Request
from sparseloom.cli.trainer import models
from sparseloom.cli.trainer import step as training


@pytest.fixture(scope="module")
def baskets():
    """Nearly every list is new, and only whether it holds t0 or t1 tells the label."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(500):
        tags = [f"t{tag}" for tag in rng.choice(12, rng.integers(6), replace=False)]
        shop, seen = f"s{rng.integers(3)}", [f"p{page}" for page in range(rng.integers(3))]
        label = int("t0" in tags or "t1" in tags)
        rows.append({"tags": tags, "shop": shop, "seen": seen, "x": rng.random(), "y": label})
    return rows


@pytest.fixture(scope="module")
def baskets_file(tmp_path_factory, write_csv, baskets):
    rows = [
        {**row, "tags": "|".join(row["tags"]), "seen": "|".join(row["seen"])} for row in baskets
    ]
    return write_csv(tmp_path_factory.mktemp("baskets") / "baskets.csv", rows)


def probabilities(outcome):
    assert outcome.code == 0, outcome.err
    return [float(value) for value in outcome.out.split()[1:]]


@pytest.mark.parametrize(
    ("model", "drop"),
    [*((model, "") for model in ("fm", "deepfm", "dlrm", "dcn")), ("deepfm", "shop,seen,x")],
)
def test_lists_are_learnt_traced_as_eagerly(
    run, train, weights_of, baskets, baskets_file, tmp_path, monkeypatch, model, drop
):
    steps = []

    def trace(*arguments, **options):
        steps.append(sparseloom.trace(*arguments, **options))
        return steps[-1]

    monkeypatch.setattr(training, "trace", trace)
    # Each epoch ends with a batch of one row.
    flags = [baskets_file, "--label=y", "--epochs=3", "--batch-size=19", f"--model={model}"]
    train(*flags, f"--drop={drop}", "--eager", out=tmp_path / "eager")
    metrics = train(*flags, f"--drop={drop}")
    assert steps[0].trace_count <= 4
    assert weights_of(tmp_path / "model") == weights_of(tmp_path / "eager")
    assert metrics["auc"] > 0.97
    tables = {table["column"]: (table["role"], table["rows"]) for table in metrics["tables"]}
    assert tables["tags"] == ("list", 12)

    together = probabilities(run("predict", tmp_path / "model", baskets_file))
    assert np.mean(np.round(together) == [row["y"] for row in baskets]) > 0.9
    monkeypatch.setattr(models, "SCORING_BATCH_SIZE", 1)
    (tmp_path / "few.csv").write_text("\n".join(baskets_file.read_text().splitlines()[:31]))
    assert not all(row["tags"] for row in baskets[:30])
    alone = probabilities(run("predict", tmp_path / "model", tmp_path / "few.csv"))
    assert alone == pytest.approx(together[:30], abs=1e-5)


def test_parquet_lists_give_the_model_of_their_csv(
    run, train, weights_of, baskets, baskets_file, tmp_path, small_blocks
):
    pq.write_table(pa.Table.from_pylist(baskets), data := tmp_path / "baskets.parquet")
    flags = ["--label=y", "--epochs=1", "--model=fm", "--eager"]
    train(baskets_file, *flags, out=tmp_path / "csv")
    train(data, *flags)
    assert weights_of(tmp_path / "model") == weights_of(tmp_path / "csv")
    from_csv, from_parquet = (run("predict", tmp_path / "model", x) for x in (baskets_file, data))
    assert probabilities(from_csv) == pytest.approx(probabilities(from_parquet), abs=1e-6)

    (tmp_path / "new.csv").write_text("tags,shop,seen,x\n,s0,,1\nnew|newer,s0,|,1\nt0,s0,,1\n")
    empty, unseen, known = probabilities(run("predict", tmp_path / "model", tmp_path / "new.csv"))
    assert empty == pytest.approx(unseen, abs=0.01) and known > empty + 0.1


def bags_of(batch):
    (values, offsets), rows = batch.ids, len(batch.labels)
    bags = [values[offsets[n] : offsets[n + 1]].tolist() for n in range(len(offsets) - 1)]
    return [(*bags[row::rows], float(batch.labels[row])) for row in range(rows)]


def test_the_ranks_share_out_whole_lists(baskets_file, tmp_path, small_blocks):
    dataset = prepare(Request([baskets_file], LabelRule("y")), tmp_path, print).dataset

    def epoch(rank, ranks):
        reader = BatchReader(dataset, 4, 100, rank, ranks)
        return [bags_of(batch) for batch, _ in reader.rest_of_epoch()]

    first, second = epoch(0, 2), epoch(1, 2)
    assert [] in first
    joined = [sorted(ours + theirs) for ours, theirs in zip(first, second, strict=True)]
    assert joined == [sorted(batch) for batch in epoch(0, 1)]
