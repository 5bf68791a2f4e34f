"""A mapped model gives the bits of a private one, and keeps its rows in their files."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_equal
from served_models import IDS, Scorer, deltas_of, flip_byte, manifest_of
from torch import nn

import sparseloom as sl
from sparseloom.store.mapped.layer import build_index

KEPT_EXPORT = Path(__file__).parents[2] / "formats" / "export_version_1"
EDGES = torch.tensor([-(2**63), -(2**63) + 1, -1, 0, 2**63 - 2, 2**63 - 1])
DTYPES = ["float32", "float16", "bfloat16"]


class EveryLookup(nn.Module):
    def __init__(self, dim, dtype):
        super().__init__()
        self.table = sl.Store().create_table("t", dim, dtype=dtype, init_scale=1.0)
        modes = {"sum": "sum", "mean": "mean", "max": "max", "rows": None}
        self.named = sl.EmbeddingDict(
            {name: sl.Feature(dim, table=self.table, mode=mode) for name, mode in modes.items()}
        )
        self.single = sl.Embedding(dim, table=self.table, padding_id=3)
        self.weighted = sl.EmbeddingBag(dim, table=self.table, mode="sum", padding_id=3)

    def forward(self, ids):
        found = self.named(dict.fromkeys(self.named.features, ids))
        weights = (ids % 5).float()
        others = self.single(ids), self.weighted(ids, per_sample_weights=weights)
        return found, *others, self.table.lookup(ids), self.table.contains(ids)


def both(folder):
    return sl.load_model(folder), sl.load_model(folder, mmap=True)


@pytest.mark.parametrize(
    ("dim", "own", "stored"),
    [
        *((19, own, stored) for own in DTYPES for stored in [*DTYPES, "int8"]),
        (1, "float16", "int8"),
        (200, "float32", "int8"),
    ],
)
def test_every_lookup_gives_the_private_models_bits(tmp_path, dim, own, stored):
    model, ids = EveryLookup(dim, own), torch.cat([EDGES, torch.arange(1, 595)])
    model.table.put(ids[::2], torch.randn(300, dim))
    sl.export(model, ids[:6].view(2, 3), tmp_path, dtype=stored, incremental=True)
    model.table.put(ids[:90:3], torch.randn(30, dim))
    model.table.erase(ids[:90:4])
    sl.export(model, ids[:6].view(2, 3), tmp_path, dtype=stored, incremental=True)
    private, mapped = both(tmp_path)
    for batch in (ids.view(-1, 4), ids[:0].view(0, 2), ids[:1].view(1, 1)):
        assert_equal(mapped(batch), private(batch))
    assert_equal(*(next(iter(each.tables.values())).items() for each in (mapped, private)))
    torch.testing.assert_close(mapped(ids.view(-1, 4)), model(ids.view(-1, 4)), atol=0.3, rtol=0)


def test_a_bag_too_long_for_one_task_and_several_threads(tmp_path, set_threads):
    model = sl.EmbeddingBag(64, mode="sum")
    model.table.put(torch.arange(0, 4000, 2), torch.randn(2000, 64))
    sl.export(model, torch.ones(2, 3, dtype=torch.int64), tmp_path, dtype="int8")
    private, mapped = both(tmp_path)
    set_threads(2)
    for shape in ((2, 40_000), (20_000, 4)):
        ids = torch.randint(4000, shape)
        assert_equal(mapped(ids), private(ids))


def test_retrieval_follows_the_deltas(tmp_path):
    model = Scorer(count=True).change(300)
    model.publish(tmp_path)
    loaded, queries = sl.load_model(tmp_path, mmap=True), torch.randn(5, 8)

    def answers(table):
        drawn = [
            table.sample(50, power=power, generator=torch.Generator().manual_seed(1))
            for power in (0, 0.75)
        ]
        best = table.topk(queries, 20, metric="l2")
        return drawn, best, table.counts(IDS), table.log_probabilities(IDS)

    for _ in range(4):
        expected = answers(model.features.tables["item"])
        assert_equal(answers(loaded.tables["features.tables.item"]), expected)
        model.change(20).publish(tmp_path)
        loaded.refresh()


def test_chunks_notice_a_refresh(tmp_path):
    model = Scorer()
    model.publish(tmp_path)
    loaded = sl.load_model(tmp_path, mmap=True)
    chunks = loaded.tables["features.tables.item"].chunks(10)
    next(chunks)
    model.change().publish(tmp_path)
    loaded.refresh()
    with pytest.raises(sl.InvalidArgumentError, match="refreshed between two chunks"):
        next(chunks)


def test_a_mapped_table_serves_a_frozen_module_beside_a_trained_one(tmp_path):
    model = Scorer()
    model.publish(tmp_path)
    mapped = sl.load_model(tmp_path, mmap=True).tables["features.tables.item"]
    own = model.features.tables["user"]
    mixed = sl.EmbeddingCollection({"user": own, "item": mapped}, 8)
    assert_equal(mixed(IDS), model.features(IDS))


def test_rows_stay_in_their_files_with_no_descriptor_open(tmp_path):
    model = sl.Embedding.from_pretrained(torch.randn(5000, 32))
    sl.export(model, IDS, tmp_path, dtype="int8")
    descriptors = len(os.listdir("/proc/self/fd"))
    loaded = sl.load_model(tmp_path, mmap=True)
    (table,) = loaded.tables.values()
    assert table.stats()["bytes"] <= 5000 * (32 + 4 + 8 + 6) + 8
    assert len(os.listdir("/proc/self/fd")) == descriptors
    assert str(tmp_path / "table-0.safetensors") in Path("/proc/self/maps").read_text()
    del loaded, table
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_large_deltas_are_mapped_and_repeated_ids_take_no_more_memory(tmp_path):
    model, sizes = Scorer(rows=200_000), []
    model.publish(tmp_path)
    loaded = sl.load_model(tmp_path, mmap=True)
    for _ in range(10):
        model.features.tables["item"].update(torch.arange(8000), torch.ones(8000, 8))
        expected = model.publish(tmp_path)
        loaded.refresh()
        sizes.append(len(loaded.tables["features.tables.item"]._handle.backend._view.overlay.index))
    assert max(sizes[4:]) == max(sizes[:4])
    assert deltas_of(tmp_path)[9] in Path("/proc/self/maps").read_text()
    shutil.rmtree(tmp_path)
    assert_equal(loaded(IDS), expected)


def test_an_export_of_format_version_1_can_be_mapped():
    private, mapped = both(KEPT_EXPORT)
    arguments = torch.arange(60).view(30, 2), torch.arange(30)
    assert_equal(mapped(*arguments), private(*arguments))


@pytest.mark.parametrize("name", ["table-1.safetensors", "index.safetensors"])
def test_what_a_mapped_load_checks(tmp_path, name):
    model, folder = Scorer(rows=3000), tmp_path / "export"
    model.publish(folder, incremental=False)
    for place, verify in ((20, False), (-1, False), (9000, True)):
        flip_byte(folder / name, place)
        with pytest.raises(sl.CheckpointError, match=f"{name} is damaged"):
            sl.load_model(folder, mmap=True, verify=verify)
        flip_byte(folder / name, place)


def test_a_file_of_another_version_with_the_same_size_is_noticed(tmp_path):
    model = Scorer(rows=3000)
    model.publish(tmp_path / "old", incremental=False)
    model.features.tables["user"].update([5], torch.ones(1, 8))
    model.publish(tmp_path / "new", incremental=False)
    shutil.copy(tmp_path / "old" / "table-0.safetensors", tmp_path / "new")
    with pytest.raises(sl.CheckpointError, match="table-0.safetensors is damaged"):
        sl.load_model(tmp_path / "new", mmap=True)


def test_an_index_of_random_bytes_leads_nowhere_outside_the_rows(tmp_path):
    Scorer(rows=3000).publish(tmp_path)
    path = tmp_path / manifest_of(tmp_path)["index"]
    with path.open("r+b") as file:
        file.seek(512)
        file.write(np.random.default_rng(0).bytes(path.stat().st_size - 5000))
    table = sl.load_model(tmp_path, mmap=True).tables["features.tables.user"]
    assert not table.contains(torch.arange(3000, 3500)).any()


def test_the_index_is_as_the_manual_gives_it():
    def mix(word):
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        return word ^ word >> 31

    ids, slots = [*EDGES.tolist(), *range(1, 95)], [0] * 151
    for entry, each in enumerate(ids):
        place = (mix(each % 2**64) >> 33) * len(slots) >> 31
        while slots[place]:
            place = (place + 1) % len(slots)
        slots[place] = mix(each % 2**64) % 2**32 >> 7 << 7 | entry + 1
    assert build_index(np.array(ids)).tolist() == slots
