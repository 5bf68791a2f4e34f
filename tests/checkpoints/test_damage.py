"""Any damage is a `CheckpointError` that names the file, and the model stays as it was."""

import json
import re
import shutil

import pytest
from checkpointed import Learner, base_of
from helpers import assert_equal
from table_servers import on_stores

import sparseloom as sl
from sparseloom.store.checkpoints.manifest import seal
from sparseloom.store.checkpoints.reading import opened

pytestmark = on_stores("embedded", "shards")


class Case:
    """A full version and three deltas, and another model to load them into."""

    def __init__(self, store, folder):
        self.folder, self.saver = folder, Learner(store)
        self.versions = [self.saver.step().save(folder, incremental=True) for _ in range(4)]
        assert base_of(self.versions[3]) == self.versions[2].name
        self.saved, self.files = self.saver.state(), sorted(folder.glob("checkpoint-*/*"))
        assert len(self.files) == 4 * (2 + max(len(store.addresses), 1))
        self.learner = Learner(store, seed=1)
        self.before = self.learner.state()

    def assert_refused(self, path, message=""):
        with pytest.raises(sl.CheckpointError, match=re.escape(str(path)) + ".*" + message):
            self.learner.load(self.folder, missing_ok=True)
        assert_equal(self.learner.state(), self.before)

    def assert_loads(self):
        self.learner.load(self.folder)
        assert_equal(self.learner.state(), self.saved)


@pytest.fixture
def case(store, tmp_path):
    return Case(store, tmp_path / "history")


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :]


def test_any_file_may_be_flipped_cut_extended_or_missing(case):
    for path in case.files:
        data = path.read_bytes()
        flips = [flipped(data, place) for place in (0, 40, len(data) // 2, len(data) - 1)]
        for spoiled in (*flips, data[:-1], b"", data + b"\n"):
            path.write_bytes(spoiled)
            case.assert_refused(path, "is damaged")
        path.unlink()
        case.assert_refused(path, "No such file")
        path.write_bytes(data)
    case.assert_loads()


def test_verifying_finds_what_a_load_would(case):
    for path in case.files:
        data = path.read_bytes()
        path.write_bytes(flipped(data, len(data) - 2))
        named = pytest.raises(sl.CheckpointError, match=re.escape(str(path)))
        with named, opened(case.folder) as checkpoint:
            checkpoint.verify()
        path.write_bytes(data)


def test_every_byte_of_a_manifests_envelope_counts(case):
    path = case.versions[3] / "manifest.json"
    data = path.read_bytes()
    for place in (*range(data.index(b'"name"')), -3 % len(data), -2 % len(data)):
        path.write_bytes(flipped(data, place))
        with pytest.raises(sl.CheckpointError, match=re.escape(f"{path} is damaged")):
            case.learner.load(case.folder)


@pytest.mark.parametrize("number", [0, 2])
def test_a_missing_version(case, tmp_path, number):
    case.versions[number].rename(tmp_path / "aside")
    case.assert_refused(case.versions[number], "is missing")
    (tmp_path / "aside").rename(case.versions[number])
    case.assert_loads()


@pytest.mark.parametrize("name", ["checkpoint-000003", "checkpoint-000005"])
def test_a_repeated_delta(case, name):
    shutil.copytree(case.versions[1], case.folder / name, dirs_exist_ok=True)
    case.assert_refused(case.folder / name / "manifest.json", "saved as checkpoint-000002")


@pytest.mark.parametrize("part", ["", "rows-000000.safetensors"])
def test_swapped_deltas(case, tmp_path, part):
    first, second = case.versions[1] / part, case.versions[2] / part
    first.rename(tmp_path / "aside")
    second.rename(first)
    (tmp_path / "aside").rename(second)
    case.assert_refused(case.folder / "checkpoint-00000", f"[23]/{part or 'manifest.json'}")


def test_a_delta_of_another_run(case, tmp_path):
    other = Learner()
    versions = [other.step().save(tmp_path / "other", incremental=True, extra=1) for _ in range(2)]
    shutil.copytree(versions[1], case.versions[1], dirs_exist_ok=True)
    case.before = case.learner.state()
    case.assert_refused(case.versions[1] / "manifest.json", "restore the right one")


@pytest.mark.parametrize("number", [0, 3])
def test_a_newer_format(case, number):
    path = case.versions[number] / "manifest.json"
    path.write_bytes(seal(b'{"unheard of": true}', 2)[0])
    case.assert_refused(path, "format version 2.*upgrade")


@pytest.mark.parametrize(
    ("key", "value"),
    [("rows", 7), ("rows", -1), ("rows", 2**70), ("steps", -1), ("options", {}), ("shards", 0)],
)
def test_wrong_facts_under_a_right_checksum(case, key, value):
    path = case.versions[3] / "manifest.json"
    content = json.loads(path.read_bytes())["content"]
    (table,) = content["tables"].values()
    table["facts"][key] = value
    path.write_bytes(seal(json.dumps(content).encode())[0])
    case.assert_refused(path, "is damaged")


def test_a_run_goes_on_from_the_version_before_a_damaged_one(case):
    case.files[-1].write_bytes(flipped(case.files[-1].read_bytes(), 9))
    case.learner.load(case.versions[2])
    case.saved = case.learner.step().state()
    assert base_of(case.learner.save(case.folder, incremental=True)) is None
    case.learner.step()
    case.assert_loads()
