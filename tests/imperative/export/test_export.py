import copy
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import sparseloom as sl
from sparseloom.core import files as folder_swap
from sparseloom.imperative.export import batch_sizes
from sparseloom.imperative.export.files import tables as export_tables
from sparseloom.imperative.export.files import writing
from sparseloom.store.transfer.sorted_rows import SortedRows

KEPT_EXPORT = Path(__file__).parents[2] / "formats" / "export_version_1"


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.ids = sl.EmbeddingCollection(["user", "item"], 4, init="uniform", init_scale=0.5)
        self.context = sl.Embedding(4, padding_id=0, init_scale=0.5)
        self.head = nn.Sequential(nn.BatchNorm1d(12), nn.Dropout(), nn.Linear(12, 1))

    def forward(self, ids, context):
        vectors = torch.cat([self.ids(ids).flatten(1), self.context(context)], dim=1)
        return self.head(vectors).squeeze(1)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.bag = sl.EmbeddingBag(3, init_scale=1.0)
        self.pair = sl.EmbeddingCollection(["a", "b"], 3, mode="mean", init_scale=1.0)
        self.head = nn.Linear(6, 1)

    def forward(self, *arguments):
        return self.function(self, *arguments)


def batch(rows, ids=20):
    return torch.randint(ids, (rows, 2)), torch.randint(ids, (rows,))


def bags(count):
    offsets = nn.functional.pad(torch.randint(4, (count,)).cumsum(0), (1, 0))
    return torch.randint(50, (int(offsets[-1]),)), offsets


def train(model, steps=3):
    sparse, dense = sl.SparseSGD(model, lr=0.1), torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        model.zero_grad()
        model(*batch(8)).square().mean().backward()
        dense.step()
        sparse.step()
    return model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def model():
    return train(Ranker())


@pytest.fixture
def folder(model, tmp_path):
    sl.export(model, batch(5), tmp_path / "export")
    return tmp_path / "export"


@pytest.fixture
def kept(tmp_path):
    return shutil.copytree(KEPT_EXPORT, tmp_path / "kept")


@pytest.mark.parametrize("example_rows", [0, 1, 2, 12])
def test_any_batch_size_and_unseen_ids_give_the_eager_result(model, tmp_path, example_rows):
    sl.export(model, batch(example_rows), tmp_path)
    loaded = sl.load_model(tmp_path)
    for rows in (0, 1, 2, 300):
        arguments = batch(rows, ids=60)
        torch.testing.assert_close(loaded(*arguments), model.eval()(*arguments))


def test_another_process_runs_it_without_the_source(model, folder):
    arguments = batch(3, ids=60)
    code = f"""if True:
        import sparseloom, torch
        arguments = map(torch.tensor, {[each.tolist() for each in arguments]})
        print(sparseloom.load_model('export')(*arguments).tolist())"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=folder.parent)
    assert json.loads(printed) == pytest.approx(model.eval()(*arguments).tolist(), abs=1e-6)
    assert os.path.dirname(__file__).encode() not in (folder / "graph.msgpack").read_bytes()


def test_the_loaded_tables_are_private_and_named_by_module_path(model, folder):
    loaded, arguments = sl.load_model(folder), batch(30)
    assert set(loaded.tables) == {"ids.tables.user", "ids.tables.item", "context"}
    torch.testing.assert_close(loaded.tables["context"].items(), model.context.table.items())
    before = loaded(*arguments)
    train(model)
    sl.load_model(folder).tables["context"].put([3], [[9.0] * 4])
    assert torch.equal(loaded(*arguments), before)
    loaded.tables["context"].put(arguments[1], torch.ones(30, 4))
    assert not torch.equal(loaded(*arguments), before)
    with pytest.raises(sl.InvalidArgumentError, match="call load_model"):
        copy.deepcopy(loaded)


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (lambda m, ids, offsets: m.bag(ids, offsets[:-1]), bags),
        (lambda m, *ragged: m.head(m.pair(ragged).flatten(1)), lambda rows: bags(2 * rows)),
        (
            lambda m, features: m.head(m.pair(features).flatten(1)),
            lambda rows: ({"a": bags(rows), "b": torch.arange(rows)},),
        ),
    ],
)
def test_ragged_bags(function, make, tmp_path):
    model = Calling(function)
    sl.export(model, make(4), tmp_path)
    loaded = sl.load_model(tmp_path)
    for rows in (0, 1, 2, 9):
        arguments = make(rows)
        torch.testing.assert_close(loaded(*arguments), model(*arguments))


def test_nested_arguments_and_results_and_a_table_by_name(tmp_path):
    def function(model, given, scale):
        rows = sl.local_lookup_flat(given["ids"], 2, "named") * given["more"][0][:, None] * scale
        return {"rows": [rows, (rows.sum(), None)], 7: "seven", "limit": float("inf")}

    ids, weights = torch.arange(3), torch.tensor([1.0, 2.0, 3.0])
    with sl.Store() as store, sl.use_store(store):
        store.create_table("named", 2, init="zeros").put([1], [[1.0, 2.0]])
        sl.export(Calling(function), ({"ids": ids, "more": (weights, None)}, 0.5), tmp_path)
    loaded = sl.load_model(tmp_path)
    result = loaded({"more": [weights, None], "ids": ids}, 0.5)
    assert result["rows"].pop(0).tolist() == [[0, 0], [1, 2], [0, 0]]
    assert result == {"rows": [(3.0, None)], 7: "seven", "limit": float("inf")}
    with pytest.raises(sl.InvalidArgumentError, match=r"arguments\[1\] is 2; pass 0.5"):
        loaded({"more": [weights, None], "ids": ids}, 2)
    with pytest.raises(sl.InvalidArgumentError, match=r"pass a dict with the keys \['ids', 'more"):
        loaded({"ids": ids}, 0.5)


def test_products_of_batches_hold_at_any_batch_size(tmp_path):
    def function(m, ids):
        x = m.pair(ids)
        mixed = torch.matmul(x @ x.mT, nn.functional.scaled_dot_product_attention(x, x, x))
        return m.head(torch.cat([x, mixed], dim=2)).matmul(m.head.weight)

    model = Calling(function)
    sl.export(model, (batch(4)[0],), tmp_path)
    loaded = sl.load_model(tmp_path)
    for rows in (0, 1, 7):
        ids, _ = batch(rows)
        torch.testing.assert_close(loaded(ids), model(ids))


def test_attention_over_the_batch_as_heads_takes_an_empty_batch(tmp_path):
    def function(m, ids):
        x = m.pair(ids)[None]
        return nn.functional.scaled_dot_product_attention(x, x, x)[0]

    model = Calling(function)
    sl.export(model, (batch(4)[0],), tmp_path)
    loaded = sl.load_model(tmp_path)
    ids, _ = batch(3)
    torch.testing.assert_close(loaded(ids), model(ids))
    torch.testing.assert_close(loaded(ids[:0]), model(ids)[:0])


def test_the_model_is_left_as_it_was(model, tmp_path):
    model.head[1].eval()
    modes, state = [each.training for each in model.modules()], copy.deepcopy(model.state_dict())
    example = batch(4, ids=99)
    generator = torch.get_rng_state()
    sl.export(model, example, tmp_path)
    assert [each.training for each in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, ids: m.pair(ids).view(len(ids), 6), "tied to the example's batch size"),
        (lambda m, ids: ids + (ids.shape[0] > 100 and 1), "tied to the example's batch size"),
        (lambda m, ids: -ids if ids.shape[0] == 1 else ids + 0, "for a batch of 1"),
        (lambda m, ids: m.bag.table.put(ids, m.pair(ids)), "writes to a table at .*test_export"),
        (lambda m, ids: sl.all_reduce_sum(m.pair(ids)), "communicates with other ranks"),
        (lambda m, ids: ids if ids.sum() > 0 else -ids, "reads a tensor's value"),
    ],
)
def test_what_one_graph_cannot_do_is_refused(function, message, tmp_path):
    model = Calling(function)
    with pytest.raises(sl.TraceError, match=message):
        sl.export(model, torch.ones(5, 2, dtype=torch.int64), tmp_path / "export")
    assert (list(tmp_path.iterdir()), len(model.bag.table), model.training) == ([], 0, True)


def test_wrong_inputs_are_named():
    loaded, (ids, context) = sl.load_model(KEPT_EXPORT), batch(3)
    for arguments, message in [
        ((ids,), "arguments is a tuple of 1; pass a tuple of 2"),
        ((ids, [1, 2, 3]), r"arguments\[1\] is a list of 3; pass a tensor"),
        ((ids.float(), context), r"arguments\[0\] is float32\[3, 2\]; pass a tensor of int64"),
        ((ids, context[:2]), r"but got the shapes \[\[3, 2\], \[2\]\]"),
        ((ids[:, :1], context), r"\[3, 1\]"),
    ]:
        with pytest.raises(sl.InvalidArgumentError, match=message):
            loaded(*arguments)


def test_an_export_of_format_version_1_still_loads():
    ids, context = torch.tensor([[1, 2], [-(2**63), 77]]), torch.tensor([3, 0])
    result = sl.load_model(KEPT_EXPORT)(ids, context)
    assert result.tolist() == pytest.approx([-0.095425, -0.089578], abs=1e-5)


@pytest.mark.parametrize("name", ["manifest.json", "graph.msgpack", "table-1.safetensors"])
@pytest.mark.parametrize("fault", ["missing", "truncated", "altered"])
def test_damage_names_the_file(kept, name, fault):
    content = bytearray((kept / name).read_bytes())
    content[-10] ^= 1
    (kept / name).write_bytes(content[:-20] if fault == "truncated" else content)
    if fault == "missing":
        (kept / name).unlink()
    wanted = f"cannot read .*{name}" if fault == "missing" else f"{name} is damaged"
    with pytest.raises(sl.CheckpointError, match=wanted):
        sl.load_model(kept)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 3}, "has format version 3"), ({"format": "other"}, "was not written by")],
)
def test_another_format_is_refused(kept, change, message):
    manifest = kept / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(sl.CheckpointError, match=f"manifest.json {message}"):
        sl.load_model(kept)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tables": [{"name": 1}]}, r"Expected `str`.*tables\[0\].name"),
        ({"files": {}}, "it does not list graph.msgpack"),
        ({"result": {"set": []}}, "is not a layout"),
        ({"result": {"tuple": []}}, "its layouts do not fit"),
    ],
)
def test_a_malformed_manifest_with_a_right_checksum_is_explained(kept, change, message):
    content = json.loads((kept / "manifest.json").read_text()) | change
    del content["checksum"]
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    content["checksum"] = hashlib.sha256(text.encode()).hexdigest()
    (kept / "manifest.json").write_text(json.dumps(content))
    with pytest.raises(sl.CheckpointError, match=f"manifest.json is damaged: .*{message}"):
        sl.load_model(kept)


def test_other_files_are_never_replaced(model, kept, tmp_path):
    (kept / "notes.txt").write_text("mine")
    before = contents(kept)
    for path in (kept, kept / "notes.txt", tmp_path):
        with pytest.raises(sl.InvalidArgumentError, match="choose another path"):
            sl.export(model, batch(3), path)
    assert (contents(kept), list(tmp_path.iterdir())) == (before, [kept])


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_whole_model_is_there_at_every_moment(model, folder, monkeypatch, can_exchange):
    arguments, seen = batch(4), []
    old = sl.load_model(folder)(*arguments).tolist()

    def observed(action):
        def act(*given, **options):
            result = action(*given, **options)
            seen.append(sl.load_model(folder)(*arguments).tolist())
            return result

        return act

    train(model)
    with monkeypatch.context() as patch:
        if not can_exchange:
            patch.setattr(folder_swap, "_exchange", lambda *folders: False)
        for name in ("fsync", "rename", "replace", "unlink"):
            patch.setattr(os, name, observed(getattr(os, name)))
        sl.export(model, batch(3), folder)
    new, switch = sl.load_model(folder)(*arguments).tolist(), seen.count(old)
    assert new == pytest.approx(model.eval()(*arguments).tolist(), abs=1e-6)
    assert 0 < switch < len(seen)
    assert seen == [old] * switch + [new] * (len(seen) - switch)
    assert list(folder.parent.iterdir()) == [folder]


def test_a_failed_write_keeps_the_earlier_export(model, kept, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writing, "write_table", full_disk)
    with pytest.raises(sl.CheckpointError, match="No space left"):
        sl.export(model, batch(3), kept)
    assert (contents(kept), list(kept.parent.iterdir())) == (contents(KEPT_EXPORT), [kept])


def test_a_load_that_overlaps_a_new_export_gives_the_new_one(model, folder, monkeypatch):
    def read_then_replace(*given):
        monkeypatch.undo()
        table = export_tables.read_table_file(*given)
        sl.export(train(model), batch(3), folder)
        return table

    monkeypatch.setattr(export_tables, "read_table_file", read_then_replace)
    arguments = batch(20)
    torch.testing.assert_close(sl.load_model(folder)(*arguments), model.eval()(*arguments))


def test_an_update_while_the_files_are_written_reaches_none(model, tmp_path, monkeypatch):
    write, arguments = writing.write_table, batch(20)
    expected = train(model).eval()(*arguments)

    def write_then_train(*given):
        write(*given)
        train(model.train())

    monkeypatch.setattr(writing, "write_table", write_then_train)
    sl.export(model, batch(3), tmp_path)
    torch.testing.assert_close(sl.load_model(tmp_path)(*arguments), expected)
    assert not torch.allclose(model.eval()(*arguments), expected)


def test_rows_that_never_hold_still_are_exported_as_of_one_step(tmp_path, monkeypatch):
    model, add = sl.EmbeddingBag(4), SortedRows.add

    def add_then_update(*given):
        add(*given)
        model.table.update(torch.arange(100), torch.ones(100, 4))

    model.table.put(torch.arange(100), torch.ones(100, 4))
    monkeypatch.setattr(SortedRows, "piece_bytes", 1024)
    monkeypatch.setattr(SortedRows, "add", add_then_update)
    sl.export(model, torch.tensor([[1], [2]]), tmp_path)
    (table,) = sl.load_model(tmp_path).tables.values()
    assert table.items()[1].tolist() == [[1.0] * 4] * 100
    assert (model.table.items()[1] != 1).all()


def export_on_rank_1(folder):
    torch.manual_seed(sl.get_rank())
    model = train(Ranker())
    if sl.get_rank() == 1:  # straight after a step that may still be under way
        sl.export(model, batch(3), folder)
    return model.eval()(torch.arange(60).view(30, 2), torch.arange(30)).tolist()


def test_one_rank_exports_shared_tables_alone(tmp_path):
    expected = sl.launch(export_on_rank_1, 2, (tmp_path,))[1]
    found = sl.load_model(tmp_path)(torch.arange(60).view(30, 2), torch.arange(30))
    assert found.tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("path", ["", "a\0b", 7])
def test_a_path_that_cannot_name_a_folder_is_refused(path):
    with pytest.raises(sl.InvalidArgumentError, match="must name a folder"):
        sl.load_model(path)


def test_a_row_that_changes_during_the_check_of_tiny_batches_is_no_special_case(
    tmp_path, monkeypatch
):
    model, calls, isolated = sl.Embedding(2, lr=1.0), [], batch_sizes.isolated

    def update_then_call(*arguments):
        calls.append(len(calls) < 5 and model.table.update([0], torch.ones(1, 2)))
        return isolated(*arguments)

    monkeypatch.setattr(batch_sizes, "isolated", update_then_call)
    sl.export(model, torch.arange(3), tmp_path)
    assert len(calls) > 5
    assert torch.equal(sl.load_model(tmp_path)(torch.arange(2)), model(torch.arange(2)))
