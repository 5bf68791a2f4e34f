"""Chains of deltas: what is written, what a refresh makes of it, and what survives faults."""

import copy
import gc
import hashlib
import json
import os
import pickle
import shutil
import signal
import weakref
from pathlib import Path

import pytest
import torch
from helpers import assert_equal
from power_loss import Recording, write_tree
from served_models import IDS, Scorer, deltas_of, flip_byte, manifest_of

import sparseloom as sl
from sparseloom.imperative.export import forward
from sparseloom.imperative.export.files import tables as export_tables
from sparseloom.imperative.export.files import writing
from sparseloom.imperative.export.files.manifest import decode_manifest

KEPT_CHAIN = Path(__file__).parents[2] / "formats" / "export_version_2"
both_ways = pytest.mark.parametrize("mmap", [False, True])


def assert_same_tables(loaded, model):
    for name, table in model.features.tables.items():
        own = loaded.tables[f"features.tables.{name}"]
        assert_equal(own.items(), table.items())
        assert len(own) == len(table)


@both_ways
@pytest.mark.parametrize("options", [{}, {"max_rows": 290}, {"dtype": "bfloat16", "count": True}])
def test_each_refresh_gives_the_model_as_it_was_exported(tmp_path, mmap, options):
    model, lengths = Scorer(**options), []
    model.publish(tmp_path)
    eager, lagging = (sl.load_model(tmp_path, mmap=mmap) for _ in range(2))
    for number in range(2, 40):
        expected = model.change().publish(tmp_path)
        lengths.append(len(deltas_of(tmp_path)))
        for loaded in (eager, lagging)[: 1 + (number % 5 == 0)]:
            assert (loaded.refresh(), loaded.refresh(), loaded.version) == (True, False, number)
            assert_equal(loaded(IDS), expected)
            assert_equal(loaded.graph(IDS), (expected,))
            assert_same_tables(loaded, model)
    assert_equal(sl.load_model(tmp_path, mmap=mmap)(IDS), expected)
    item = model.features.tables["item"]
    assert_equal(sl.read_table(tmp_path, "features.tables.item").items(), item.items())
    assert max(lengths) > 5 and lengths.count(0) >= 2


def test_a_delta_holds_only_the_changes_and_old_files_go(tmp_path):
    model = Scorer(rows=3000)
    model.publish(tmp_path, incremental=False)
    model.change().publish(tmp_path)
    (delta,) = deltas_of(tmp_path)
    assert (tmp_path / delta).stat().st_size < 1500
    for _ in range(40):
        model.change(600).publish(tmp_path)
    manifest = manifest_of(tmp_path)
    listed = {".lock", "manifest.json", *manifest["files"], *manifest["retired"]}
    assert set(os.listdir(tmp_path)) == listed
    assert len(list(tmp_path.glob("table-*"))) == 4


def test_a_whole_export_lists_its_files_as_the_first_release_compares_them(tmp_path):
    Scorer().publish(tmp_path, incremental=False)
    manifest = manifest_of(tmp_path)
    contents = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    del contents["manifest.json"]
    assert manifest["files"] == {
        name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in contents.items()
    }
    read = decode_manifest(tmp_path, (tmp_path / "manifest.json").read_bytes())
    assert all(read.files[name].ends for name in read.base_files)


def test_a_long_chain_of_small_deltas_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_MOST_DELTAS", 2)
    model, lengths = Scorer(), []
    for _ in range(5):
        model.publish(tmp_path)
        lengths.append(len(deltas_of(tmp_path)))
    assert lengths == [0, 1, 2, 0, 1]


def load_a_state(model, folder):
    model.load_state_dict(Scorer().state_dict())


def replace_a_table(model, folder):
    model.features = Scorer().features


def let_another_export(model, folder):
    Scorer().publish(folder)


def lose_a_delta(model, folder):
    (folder / deltas_of(folder)[0]).unlink()


def damage_the_manifest(model, folder):
    content = manifest_of(folder) | {"number": 7}
    (folder / "manifest.json").write_text(json.dumps(content))


def remove_the_folder(model, folder):
    shutil.rmtree(folder)


@both_ways
@pytest.mark.parametrize(
    "event",
    [
        load_a_state,
        replace_a_table,
        let_another_export,
        lose_a_delta,
        damage_the_manifest,
        remove_the_folder,
    ],
)
def test_a_base_follows_whatever_a_delta_could_not(tmp_path, mmap, event):
    model, folder = Scorer(), tmp_path / "export"
    model.publish(folder)
    before = model.change().publish(folder)
    loaded = sl.load_model(folder, mmap=mmap)
    event(model, folder)
    expected = model.change().publish(folder)
    assert deltas_of(folder) == []
    assert_equal(loaded(IDS), before)
    assert loaded.refresh()
    assert_equal(loaded(IDS), expected)


def test_another_dtype_starts_a_base_and_each_folder_has_its_own_chain(tmp_path):
    model = Scorer()
    for folder in ("often", "seldom", *["often"] * 9, "seldom"):
        expected = model.change(1).publish(tmp_path / folder)
    assert len(deltas_of(tmp_path / "seldom")) == 1
    assert_equal(sl.load_model(tmp_path / "seldom")(IDS), expected)
    model.publish(tmp_path / "seldom", dtype="int8")
    assert deltas_of(tmp_path / "seldom") == []


@both_ways
def test_whole_exports_and_a_moved_link_are_followed_too(tmp_path, mmap):
    model, link = Scorer(), tmp_path / "current"
    model.publish(tmp_path / "a")
    link.symlink_to("a")
    loaded = sl.load_model(link, mmap=mmap)
    expected = model.change().publish(link, incremental=False)
    assert (loaded.refresh(), loaded.version, manifest_of(link)["version"]) == (True, 2, 1)
    assert_equal(loaded(IDS), expected)
    expected = model.change().publish(tmp_path / "b")
    link.unlink()
    link.symlink_to("b")
    assert loaded.refresh()
    assert_equal(loaded(IDS), expected)


def test_the_capture_is_reused_only_while_the_model_would_give_the_same(tmp_path, monkeypatch):
    model, captures, capture = Scorer(), [], forward._capture
    monkeypatch.setattr(forward, "_capture", lambda *given: captures.append(1) or capture(*given))
    model.publish(tmp_path)
    loaded = sl.load_model(tmp_path, mmap=True)
    for change, count in [
        (model.change, 1),
        (lambda: setattr(model, "scale", 2.0), 2),
        (lambda: setattr(model, "head", torch.nn.Linear(16, 1)), 3),
        (lambda: setattr(model.head.bias, "data", torch.ones(1)), 3),
        (lambda: model.head.register_forward_hook(lambda _, given, result: result.tanh()), 4),
    ]:
        change()
        expected = model.publish(tmp_path)
        assert (loaded.refresh(), len(captures)) == (True, count)
        assert_equal(loaded(IDS), expected)
    assert len(deltas_of(tmp_path)) == 5


def test_a_shallow_copy_is_not_exported_as_its_original(tmp_path):
    model = Scorer()
    model.publish(tmp_path)
    other = copy.copy(model)
    other.scale = 3.0
    expected = other.publish(tmp_path)
    assert_equal(sl.load_model(tmp_path)(IDS), expected)


class Flattening(Scorer):
    def forward(self, ids):
        return super().forward(ids) + self.grid.reshape(-1)[1]


def test_a_weight_with_other_strides_is_captured_again(tmp_path):
    model = Flattening()
    model.grid = torch.nn.Parameter(torch.randn(3, 3))
    model.publish(tmp_path)
    model.grid.data = torch.randn(3, 3).T
    expected = model.publish(tmp_path)
    assert_equal(sl.load_model(tmp_path)(IDS), expected)


class InOrder(Scorer):
    def forward(self, batch):
        return super().forward(torch.stack(list(batch.values()), 1))


class OddForOne(Scorer):
    def forward(self, ids):
        return super().forward(ids) * (5 if ids.shape[0] == 1 else 1)


def test_an_order_of_keys_that_matters_only_after_training_is_noticed(tmp_path):
    model, batch = InOrder(), {"user": IDS[40:44, 0], "item": IDS[40:44, 1]}
    torch.nn.init.zeros_(model.head.weight)
    sl.export(model, batch, tmp_path, incremental=True)
    loaded = sl.load_model(tmp_path)
    sl.export(model.change(), batch, tmp_path, incremental=True)
    loaded.refresh()
    assert_equal(loaded(batch), model(batch).detach())
    with pytest.raises(sl.InvalidArgumentError, match="order"):
        loaded(dict(reversed(batch.items())))


def test_a_special_case_that_shows_only_after_training_is_refused(tmp_path):
    model = OddForOne()
    torch.nn.init.zeros_(model.head.weight), torch.nn.init.zeros_(model.head.bias)
    model.publish(tmp_path)
    with pytest.raises(sl.TraceError, match="for a batch of 1"):
        model.change().publish(tmp_path)


class Merging(Scorer):
    """As LoRA layers do, it has an update in its weight only for evaluation."""

    def train(self, mode=True):
        self.head.weight.data += int(self.training) - int(mode)
        return super().train(mode)


@pytest.mark.parametrize("incremental", [False, True])
def test_weights_are_written_as_they_are_in_evaluation_mode(tmp_path, incremental):
    model = Merging()
    for _ in range(2):
        model.train().change().publish(tmp_path, incremental)
        assert model.training
        torch.testing.assert_close(sl.load_model(tmp_path)(IDS), model.eval()(IDS))


def test_a_model_without_tables_heals_its_folder_too(tmp_path):
    model, rows = torch.nn.Linear(2, 1), torch.randn(3, 2)
    sl.export(model, rows, tmp_path, incremental=True)
    (tmp_path / manifest_of(tmp_path)["index"]).unlink()
    sl.export(model, rows, tmp_path, incremental=True)
    assert_equal(sl.load_model(tmp_path)(rows), model(rows).detach())


def test_the_kept_capture_neither_travels_with_the_model_nor_keeps_it(tmp_path):
    model = Scorer()
    model.publish(tmp_path)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        expected = other.change().publish(tmp_path)
        assert_equal(sl.load_model(tmp_path)(IDS), expected)
    table = weakref.ref(model.features.tables["user"]._handle)
    del model
    gc.collect()
    assert table() is None


@both_ways
@pytest.mark.parametrize("fault", ["missing", "truncated", "altered"])
@pytest.mark.parametrize("kind", ["delta", "graph"])
def test_a_damaged_version_leaves_the_last_good_one(tmp_path, mmap, fault, kind):
    model = Scorer()
    good = model.publish(tmp_path)
    loaded = sl.load_model(tmp_path, mmap=mmap)
    for _ in range(3):
        newest = model.change().publish(tmp_path)
    path = tmp_path / (
        deltas_of(tmp_path)[1] if kind == "delta" else manifest_of(tmp_path)["graph"]
    )
    content = path.read_bytes()
    flip_byte(path, -20)
    if fault != "altered":
        path.unlink() if fault == "missing" else path.write_bytes(content[:-1])
    for attempt in (loaded.refresh, lambda: sl.load_model(tmp_path, mmap=mmap)):
        with pytest.raises(sl.CheckpointError, match=path.name):
            attempt()
    assert (loaded.version, path.name in str(loaded.refresh_error)) == (1, True)
    assert_equal(loaded(IDS), good)
    path.write_bytes(content)
    assert (loaded.refresh(), loaded.version, loaded.refresh_error) == (True, 4, None)
    assert_equal(loaded(IDS), newest)


@both_ways
def test_a_refresh_that_is_cut_short_is_finished_before_the_next_answer(
    tmp_path, mmap, monkeypatch
):
    model, prepare = Scorer(), export_tables.prepare_change
    model.publish(tmp_path)
    loaded, interrupts = sl.load_model(tmp_path, mmap=mmap), [KeyboardInterrupt]

    def interrupted(table, delta):
        def change(step=prepare(table, delta)):  # noqa: B008
            step()
            if interrupts:
                raise interrupts.pop()

        return change

    monkeypatch.setattr(export_tables, "prepare_change", interrupted)
    expected = model.change().publish(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        loaded.refresh()
    assert_equal(loaded(IDS), expected)
    assert_same_tables(loaded, model)
    assert loaded.version == 2


def test_a_full_disk_leaves_the_chain_and_the_next_delta_has_the_changes(tmp_path, monkeypatch):
    model = Scorer()
    good, before = model.publish(tmp_path), set(os.listdir(tmp_path))

    def full_disk(path, *_):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(sl.CheckpointError, match="No space left"):
        patch.setattr(writing, "write_arrays", full_disk)
        model.change().publish(tmp_path)
    assert set(os.listdir(tmp_path)) == before
    assert_equal(sl.load_model(tmp_path)(IDS), good)
    expected = model.change().publish(tmp_path)
    assert len(deltas_of(tmp_path)) == 1
    assert_equal(sl.load_model(tmp_path)(IDS), expected)


def test_other_files_are_never_pruned(tmp_path):
    model = Scorer()
    model.publish(tmp_path)
    (tmp_path / "delta-notes.txt").write_text("mine")
    with pytest.raises(sl.InvalidArgumentError, match="holds delta-notes.txt"):
        model.publish(tmp_path)


@pytest.mark.parametrize("is_base", [False, True])
def test_a_kill_at_each_sync_leaves_followers_on_a_whole_version(tmp_path, is_base):
    model, reached = Scorer(), []
    for survived in range(100):
        old = model.change().publish(tmp_path, incremental=False)
        followers = [sl.load_model(tmp_path, mmap=mmap) for mmap in (False, True)]
        old = model.change().publish(tmp_path)
        if is_base:
            load_a_state(model, tmp_path)
        new = model.change()(IDS).detach()
        if (child := os.fork()) == 0:
            left = iter(range(survived, -1, -1))
            os.fsync = lambda _: next(left) or os.kill(os.getpid(), signal.SIGKILL)  # noqa: B023
            try:
                model.publish(tmp_path)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL) and all(each.refresh() for each in followers)
        reached.append(torch.equal(sl.load_model(tmp_path)(IDS), new))
        for each in followers:
            assert_equal(each(IDS), new if reached[-1] else old)
        if status == 0:
            break
    assert reached == sorted(reached) and reached.count(False) >= 4 and reached.count(True) >= 2


def test_a_loss_of_power_keeps_every_export_that_had_returned(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_MOST_DELTAS", 2)
    model, answers, root, after = Scorer(), [], tmp_path / "disk", tmp_path / "after"
    root.mkdir()
    with Recording(root) as recording:
        recording.note(0)
        for number in range(1, 6):
            answers.append(model.change().publish(root / "export"))
            recording.note(number)
    for tree, returned in recording.disks():
        shutil.rmtree(after, ignore_errors=True)
        write_tree(after, tree)
        if returned or (after / "export" / "manifest.json").exists():
            loaded = sl.load_model(after / "export", mmap=True, verify=True)
            assert loaded.version >= returned
            assert_equal(loaded(IDS), answers[loaded.version - 1])


def train_and_export(folder):
    torch.manual_seed(0)
    model = Scorer()
    optimizer, answers, loaded = sl.SparseSGD(model, lr=0.1), [], None
    for _ in range(3):
        model(torch.randint(400, (4, 2)) + sl.get_rank()).sum().backward()
        optimizer.step()
        if sl.get_rank() == 1:
            model.features.tables["item"].erase(torch.randint(300, (5,)))
            expected = model.publish(folder)
            loaded = loaded or sl.load_model(folder, mmap=True)
            loaded.refresh()
            answers.append(torch.equal(loaded(IDS), expected))
    return answers


def test_one_rank_of_a_job_writes_deltas(tmp_path):
    assert sl.launch(train_and_export, 2, (tmp_path,))[1] == [True] * 3
    assert len(deltas_of(tmp_path)) == 2


@pytest.mark.parametrize("store", ["shards"], indirect=True)
def test_deltas_come_from_all_shards(tmp_path, store):
    model = Scorer()
    tables = {name: store.create_table(name, 8, max_rows=280) for name in ("user", "item")}
    model.features = sl.EmbeddingCollection(tables, 8)
    model.change(600).publish(tmp_path)
    loaded = sl.load_model(tmp_path, mmap=True)
    for _ in range(2):
        expected = model.change(30).publish(tmp_path)
        loaded.refresh()
        assert_equal(loaded(IDS), expected)
        assert_same_tables(loaded, model)
    assert len(deltas_of(tmp_path)) == 2


@both_ways
def test_a_chain_of_format_version_2_still_loads(mmap):
    loaded = sl.load_model(KEPT_CHAIN, mmap=mmap, verify=True)
    ids = torch.tensor([-(2**63), 1, 2, 39, 77])
    assert loaded(ids).tolist() == [[127, 0], [-127, 5], [0, 0], [127, 39], [254, 2]]
    assert (loaded.version, loaded.tables["items"].counts([77, 1]).tolist()) == (3, [2, 0])
