import gzip
import itertools
import threading
import weakref
from dataclasses import replace

import msgspec
import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from sparseloom import InvalidArgumentError, hash_ids
from sparseloom.cli.columns.labels import LabelRule
from sparseloom.cli.columns.roles import RoleOverrides
from sparseloom.cli.data import batches
from sparseloom.cli.data.batches import BatchReader, Position
from sparseloom.cli.data.dataset import TRAIN, VALID, ExampleReader, Examples
from sparseloom.cli.data.prepare import prepare
from sparseloom.cli.data.request import Request
from sparseloom.cli.data.splits import held_out
from sparseloom.cli.reading.formats import text_file
from sparseloom.cli.reading.options import ReadOptions

pytestmark = pytest.mark.usefixtures("small_blocks")

ROWS, BATCH, WINDOW = 600, 47, 150
HEADER = "row,x,y\n"
LINES = [f"r{row},{row % 7}.5,{int(row % 4 == 0)}\n" for row in range(ROWS)]
ROW_OF_ID = {key: n for n, key in enumerate(hash_ids([f"r{n}" for n in range(ROWS)]).tolist())}
FORMS = ["plain", "gzip", "parquet", "many"]


def write(folder, form, lines=LINES):
    folder.mkdir(exist_ok=True)
    path, text = folder / "data", HEADER + "".join(lines)
    if form == "many":
        path.mkdir()
        for number, (start, stop) in enumerate(itertools.pairwise([0, 1, 1, 250, 260, ROWS])):
            part = (HEADER + "".join(lines[start:stop])).encode()
            (path / f"part-{number}").write_bytes(gzip.compress(part) if number % 2 == 0 else part)
    elif form == "parquet":
        pq.write_table(pyarrow.csv.read_csv(pyarrow.py_buffer(text.encode())), path, 280)
    else:
        path.write_bytes(gzip.compress(text.encode()) if form == "gzip" else text.encode())
    return path


def dataset_of(path, **changes):
    request = Request([path], LabelRule("y"), overrides=RoleOverrides(categorical=["row"]))
    return prepare(replace(request, **changes), path.parent, lambda note: None).dataset


@pytest.fixture
def dataset(request, tmp_path, small_blocks):
    return dataset_of(write(tmp_path, getattr(request, "param", "plain")))


def rows_of(ids):
    return [ROW_OF_ID[key] for key in ids[:, 0].tolist()]


def contents(batch):
    return list(zip(rows_of(batch.ids), *(tensor.tolist() for tensor in batch), strict=True))


def epoch_of(reader):
    found = [contents(batch) for batch, _ in reader.rest_of_epoch()]
    reader.next_epoch()
    return found


def held_out_rows(reader):
    return [row for examples in reader.held_out() for row in rows_of(examples.inputs.ids)]


def reader_threads():
    return [each for each in threading.enumerate() if each.name.startswith("sparseloom-reader")]


@pytest.fixture
def blocks_read(monkeypatch):
    blocks, text = [], ExampleReader.text
    monkeypatch.setattr(
        ExampleReader, "text", lambda self, block: blocks.append(block) or text(self, block)
    )
    return blocks


@pytest.mark.parametrize("window", [None, WINDOW, 1])
@pytest.mark.parametrize("dataset", FORMS, indirect=True)
def test_each_row_comes_once_an_epoch_or_is_held_out(dataset, window):
    assert len(dataset.blocks) > 3
    reader, orders = BatchReader(dataset, BATCH, window), []
    for _ in range(2):
        epoch = epoch_of(reader)
        assert list(map(len, epoch)) == [BATCH] * 10 + [10]
        rows = [row for batch in epoch for row in batch]
        assert all(label == (row % 4 == 0) for row, *_, label in rows)
        orders.append([row for row, *_ in rows])
        assert sorted(orders[-1] + held_out_rows(reader)) == list(range(ROWS))
    assert orders[0] != orders[1]


def test_blocks_are_shuffled_between_windows(dataset):
    reader = BatchReader(dataset, BATCH, WINDOW)
    first_batches = [row for _ in range(12) for row, *_ in epoch_of(reader)[0]]
    assert min(first_batches) < 50 and max(first_batches) > 550


def test_the_split_is_stratified_and_depends_on_the_seed_alone(dataset, tmp_path, monkeypatch):
    held = held_out_rows(BatchReader(dataset, BATCH))
    assert (len(held), sum(row % 4 == 0 for row in held)) == (120, 30)
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 333)
    for form in FORMS:
        path = write(tmp_path / form, form)
        assert held_out_rows(BatchReader(dataset_of(path), BATCH)) == held
    assert held_out_rows(BatchReader(dataset_of(path, seed=1), BATCH)) != held


def test_a_class_of_two_rows_is_on_both_sides():
    kinds = np.array([0, 1, 0, 0, 1, 0], np.int8)
    assert all(held_out(kinds, (0, 0, 0), seed)[kinds == 1].sum() == 1 for seed in range(30))


@pytest.mark.parametrize("window", [None, WINDOW])
@pytest.mark.parametrize("dataset", FORMS, indirect=True)
def test_the_parts_of_the_ranks_add_up_to_each_batch(dataset, window):
    alone = BatchReader(dataset, BATCH, window)
    expected = [sorted(batch) for batch in epoch_of(alone)]
    for ranks in (2, 3, 5):
        readers = [BatchReader(dataset, BATCH, window, rank, ranks) for rank in range(ranks)]
        steps = zip(*map(epoch_of, readers), strict=True)
        assert [sorted(itertools.chain(*parts)) for parts in steps] == expected
        assert [row for each in readers for row in held_out_rows(each)] == held_out_rows(alone)


@pytest.mark.parametrize("window", [None, 240])
def test_a_rank_reads_only_the_blocks_of_its_rows(tmp_path, monkeypatch, blocks_read, window):
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 256)
    dataset = dataset_of(write(tmp_path, "plain"))
    first_rows = [block.span.line - 2 for block in dataset.blocks]
    for rank in range(3):
        blocks_read.clear()
        epoch = epoch_of(BatchReader(dataset, BATCH, window, rank, 3))
        rows = [row for batch in epoch for row, *_ in batch]
        needed = np.unique(np.searchsorted(first_rows, rows, side="right") - 1)
        assert sorted(blocks_read) == [dataset.blocks[number] for number in needed]
        assert len(needed) < len(dataset.blocks) / 2


def test_data_that_fits_is_read_once(dataset, blocks_read):
    reader = BatchReader(dataset, BATCH)
    for _ in range(3):
        epoch_of(reader), held_out_rows(reader)
    assert blocks_read == [b for part in (TRAIN, VALID) for b in dataset.blocks if b.rows[part]]


@pytest.mark.parametrize(
    ("dataset", "window"),
    [*((form, WINDOW) for form in FORMS), ("plain", None)],
    indirect=["dataset"],
)
def test_every_position_restores_exactly(dataset, window):
    reader, saved, epochs = BatchReader(dataset, BATCH, window), [], []
    for _ in range(2):
        saved.append(reader.position)
        epochs.append([])
        for batch, _ in reader.rest_of_epoch():
            epochs[-1].append(contents(batch))
            saved.append(reader.position)
        reader.next_epoch()
    assert [(each.epoch, each.step) for each in saved] == [*itertools.product((1, 2), range(12))]

    for position in saved:
        restored = BatchReader(dataset, BATCH, window)
        restored.restore(msgspec.json.decode(msgspec.json.encode(position), type=Position))
        assert epoch_of(restored) == epochs[position.epoch - 1][position.step :]
        if position.epoch == 1 and position.step in (5, 11):
            assert epoch_of(restored) == epochs[1]

    pair = [BatchReader(dataset, BATCH, window, rank, 2) for rank in range(2)]
    for each in pair:
        each.restore(saved[16])
    steps = zip(*map(epoch_of, pair), strict=True)
    assert [sorted(first + second) for first, second in steps] == [*map(sorted, epochs[1][4:])]


def test_a_reader_that_was_stopped_goes_on_where_it_stood(dataset):
    reader = BatchReader(dataset, BATCH, WINDOW)
    steps = reader.rest_of_epoch()
    found = [contents(batch) for batch, _ in itertools.islice(steps, 4)]
    steps.close()
    assert found + epoch_of(reader) == epoch_of(BatchReader(dataset, BATCH, WINDOW))


def test_a_position_is_refused_by_other_data_or_settings(dataset, tmp_path):
    position, path = BatchReader(dataset, BATCH, WINDOW).position, tmp_path / "data"
    edited = write(tmp_path / "edited", "plain", [*LINES[:-1], LINES[-1].replace("r", "s")])
    others = [
        dataset_of(edited),
        dataset_of(path, seed=1),
        dataset_of(path, label=LabelRule("y", positive="0")),
        dataset_of(path, overrides=RoleOverrides(categorical=["row", "x"])),
    ]
    readers = [BatchReader(other, BATCH, WINDOW) for other in others]
    for reader in (*readers, BatchReader(dataset, BATCH + 1, WINDOW), BatchReader(dataset, BATCH)):
        with pytest.raises(InvalidArgumentError, match="the saved position is in other data"):
            reader.restore(position)


def test_the_fingerprint_tells_how_quotes_were_read(tmp_path):
    path = write(tmp_path, "plain", [f'"{line}'.replace(",", '",', 1) for line in LINES])
    quoted, bare = (dataset_of(path, options=ReadOptions(quotes=each)) for each in (True, False))
    assert quoted.fingerprint() != bare.fingerprint()


@pytest.mark.parametrize("value", ["1,5", "1,500"])
def test_the_fingerprint_survives_a_move(tmp_path, value):
    text = "row;x;y\n" + "".join(f"r{row};{value};{row % 2}\n" for row in range(20))
    for name in ("here", "there"):
        (tmp_path / name).write_text(text)
    here, there = dataset_of(tmp_path / "here"), dataset_of(tmp_path / "there")
    assert here.fingerprint() == there.fingerprint()


@pytest.mark.parametrize(("epoch", "step"), [(0, 0), (1, -1), (1, 12)])
def test_a_position_outside_the_epochs_is_refused(dataset, epoch, step):
    reader = BatchReader(dataset, BATCH, WINDOW)
    with pytest.raises(InvalidArgumentError, match="does not exist"):
        reader.restore(replace(reader.position, epoch=epoch, step=step))


@pytest.fixture
def windows_made(monkeypatch):
    """Weak references to the windows, and a semaphore that counts them."""
    windows, made, join = [], threading.Semaphore(0), Examples.join

    def counted(parts):
        examples = join(parts)
        windows.append(weakref.ref(examples.labels))
        made.release()
        return examples

    monkeypatch.setattr(Examples, "join", counted)
    return windows, made


def test_one_window_is_read_ahead_and_the_thread_ends_with_its_consumer(dataset, windows_made):
    windows, made = windows_made
    steps = BatchReader(dataset, BATCH, WINDOW).rest_of_epoch()
    next(steps)
    assert made.acquire(timeout=60) and made.acquire(timeout=60)
    assert len(reader_threads()) == 1
    steps.close()
    assert (len(windows), reader_threads()) == (2, [])


def test_only_two_windows_are_held(dataset, windows_made, monkeypatch):
    monkeypatch.setattr(batches, "WINDOW_BYTES", 40 * dataset.row_bytes)
    windows, _ = windows_made
    reader = BatchReader(dataset, 20)
    for _ in reader.rest_of_epoch():
        assert sum(window() is not None for window in windows) <= 2
    assert len(windows) == 12 and all(window() is None for window in windows)

    pieces = [weakref.ref(examples.inputs.ids.base) for examples in reader.held_out()]
    assert len(pieces) > 3 and all(piece() is None for piece in pieces)


@pytest.mark.parametrize("dataset", FORMS[:3], indirect=True)
@pytest.mark.parametrize("read", [epoch_of, held_out_rows])
def test_a_file_that_changes_stops_the_reader(request, dataset, tmp_path, read):
    write(tmp_path, request.node.callspec.params["dataset"], LINES[:400])
    with pytest.raises(InvalidArgumentError, match="has changed since it was first read"):
        read(BatchReader(dataset, BATCH, 50))
    assert reader_threads() == []


def test_valid_files_are_held_out_whole(tmp_path):
    first, second = write(tmp_path / "a", "gzip", LINES[:450]), tmp_path / "b"
    dataset = dataset_of(first, valid_paths=[write(second, "parquet", LINES[450:])])
    assert (dataset.rows(TRAIN), dataset.rows(VALID)) == (450, 150)
    reader = BatchReader(dataset, BATCH, 100)
    assert sorted(row for batch in epoch_of(reader) for row, *_ in batch) == list(range(450))
    assert held_out_rows(reader) == list(range(450, ROWS))
