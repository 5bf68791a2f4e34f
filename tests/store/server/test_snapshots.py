"""Servers that keep snapshots, and what clients find after they are stopped or killed."""

import contextlib
import shutil
import signal
from pathlib import Path

import pytest
import torch
from checkpointed import base_of, churn, load, row_bytes, save
from servers import TOKEN, eventually, in_background
from snapshot_servers import SnapshotServer, connect
from table_servers import needs_shared_memory, status

import sparseloom as sl
from sparseloom.cli.commands.status import show_status
from sparseloom.core.memory.allocator import allocate
from sparseloom.store.embedded import embedded_copy
from sparseloom.store.server import snapshots
from sparseloom.store.server.directory import Directory
from sparseloom.store.transfer.loader import copy_table

VERSION_1 = Path(__file__).parents[2] / "formats" / "snapshot_version_1"
OPTIONS = {
    "adam": {"optimizer": "adam", "lr": 0.1, "betas": (0.8, 0.9), "seed": 1},
    "bounded": {"optimizer": "adagrad", "max_rows": 40, "evict": "lfu", "seed": 2},
    "half": {"dtype": "bfloat16", "admit_after": 2, "init": "uniform", "seed": 3},
}


@pytest.fixture
def server_at(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda name="data": SnapshotServer(tmp_path / name, stack)


def create(store, *names):
    return [store.create_table(name, 3, exist_ok=True, **OPTIONS[name]) for name in names]


def assert_same(tables, twins):
    for table, twin in zip(tables, twins, strict=True):
        assert table.stats()["steps"] == twin.stats()["steps"]
        torch.testing.assert_close(table.items(), twin.items(), rtol=0, atol=0)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_training_goes_on_after_a_stop_as_if_there_had_been_none(server_at):
    server, twins = server_at(), create(sl.Store(), *OPTIONS)
    uids = set()
    for seed, number in enumerate([signal.SIGTERM, signal.SIGINT, signal.SIGTERM]):
        with connect(server.start()) as store:
            held = [each["name"] for each in status(server)["tables"]]
            assert held == (list(OPTIONS) if seed else [])
            tables = create(store, *OPTIONS)
            uids.update(table._handle.settled().uid for table in tables)
            for table in (*tables, *twins):
                churn(table, seed)
            assert_same(tables, twins)
            unnamed = store._catalog.create_held("unnamed", *options_of(tables[0]))
            assert len(unnamed) == 0
            assert server.stop(number) == (0, "")
    assert len(uids) == len(OPTIONS)


def options_of(table):
    return table._handle.settled().read_options(), table._handle.settled().optimizer


def test_timed_snapshots_hold_changes_only_and_survive_a_kill(server_at):
    server = server_at().start(0.02)
    with connect(server) as store:
        table = store.create_table("large", 8)
        table.put(torch.arange(20_000), torch.ones(20_000, 8))
        create(store, "adam")[0].put([1], [[1.0, 2, 3]])
        server.wait_until_saved()
        # The rows may have come as a delta to the empty table, which a full version then follows.
        table.erase([4])
        server.wait_until_saved()
        full = max(map(row_bytes, server.versions()))
        table.erase([5])
        store.drop_table("adam")
        server.wait_until_saved()
        before = server.versions()
        assert base_of(before[-1]) and row_bytes(before[-1]) < full / 100
        table.lookup([1, 2])
        server.wait_until_saved()
        assert server.versions() == before
        rows = table.items()
    server.kill()
    with connect(server.start()) as store:
        assert store.table_names() == ["large"]
        torch.testing.assert_close(store.table("large").items(), rows, rtol=0, atol=0)
    assert server.stop() == (0, "")
    assert server.versions() == before


def test_every_kind_of_change_leads_to_a_snapshot(server_at):
    server = server_at().start(0.01)
    with connect(server) as store:
        (table,) = create(store, "adam")
        backend = table._handle.settled()
        changes = [
            lambda: table.update([1, 2], torch.ones(2, 3)),
            lambda: table.record([1], [1.0], [1.0]),
            lambda: table.shrink(decay=0.5),
            lambda: backend.configure(type(backend.optimizer)("adam", 0.5)),
            lambda: backend.load_optimizer_state(backend.optimizer_state()),
            lambda: copy_table(embedded_copy(backend), backend),
            lambda: backend.replace(*backend.items(), 7),
            lambda: store.drop_table("adam"),
        ]
        for number, change in enumerate(changes):
            server.wait_until_saved()
            before = server.snapshots()["newest"]
            change()
            server.wait_until_saved()
            assert server.snapshots()["newest"] > before, number


@pytest.mark.parametrize("transport", [pytest.param("shm", marks=needs_shared_memory), "tcp"])
def test_a_stop_keeps_every_acknowledged_write(server_at, transport):
    server, acknowledged = server_at().start(0.05), []
    store = connect(server, transport=transport)
    table = store.create_table("log", 1)

    def write(first):
        with pytest.raises(sl.PeerLostError):
            for key in range(first, 10**9, 2):
                table.put([key], [[1.0]])
                acknowledged.append(key)

    writers = [in_background(write, first) for first in range(2)]
    eventually(lambda: len(acknowledged) > 500, 30)
    assert server.stop() == (0, "")
    for writer in writers:
        writer.result()
    store.close()
    with connect(server.start()) as store:
        assert store.table("log").contains(acknowledged).all()


def test_a_failed_snapshot_is_shown_and_tried_again(server_at, run_status):
    server = server_at().start(0.02)
    lock = server.folder / ".lock"
    with connect(server) as store:
        (table,) = create(store, "adam")
        server.wait_until_saved()
        lock.unlink()
        lock.mkdir()
        table.put([1], torch.ones(1, 3))
        eventually(lambda: server.snapshots()["error"])
        assert "Failing cannot save a checkpoint" in run_status(server)
        lock.rmdir()
        server.wait_until_saved()
        eventually(lambda: "Failing" not in run_status(server))
        assert "(up to date)" in run_status(server)
        lock.unlink()
        lock.mkdir()
        table.put([2], torch.ones(1, 3))
    code, errors = server.stop()
    assert code == 1 and "is tried again" in errors and "the last snapshot failed" in errors
    lock.rmdir()
    with connect(server.start()) as store:
        assert store.table("adam").items()[0].tolist() == [1]
        # Unchanged tables must still be saved if their snapshots have vanished.
        shutil.rmtree(server.folder)
    assert server.stop() == (0, "")
    with connect(server.start()) as store:
        assert len(store.table("adam")) == 1


@pytest.fixture
def run_status(capsys, monkeypatch):
    monkeypatch.setenv("SPARSELOOM_TOKEN", TOKEN)

    def run(server):
        show_status([server.address], as_json=False)
        return " ".join(capsys.readouterr().out.split())

    return run


def test_shards_come_back_in_their_places(server_at, recwarn):
    servers = [server_at(f"shard-{number}").start() for number in range(2)]
    twins = create(sl.Store(), "adam")
    with connect(*servers) as old:
        (table,) = create(old, "adam")
        churn(table, 0), churn(twins[0], 0)
        assert servers[1].stop() == (0, "")
        servers[1].start(port=servers[1].address.rpartition(":")[2])
        with pytest.raises(sl.PeerLostError, match="restarted"):
            table.lookup(torch.arange(9))
    with connect(*servers) as store:
        churn(store.table("adam"), 1), churn(twins[0], 1)
    for server in servers:
        assert server.stop() == (0, "")
        server.start()
    with connect(*servers) as store:
        churn(store.table("adam"), 2), churn(twins[0], 2)
        assert_same([store.table("adam")], twins)
    assert not [each for each in recwarn if "shards" in str(each.message)]
    with pytest.raises(sl.InvalidArgumentError, match="is shard 1 of 2"):
        connect(*reversed(servers))
    with pytest.raises(sl.InvalidArgumentError, match="restarted without its snapshots"):
        connect(servers[0], server_at("empty").start())


def test_shards_that_come_back_from_different_moments(server_at, tmp_path, recwarn):
    first, second = (server_at(f"shard-{number}").start() for number in range(2))
    with connect(first, second) as store:
        churn(create(store, "adam")[0], 0)
    second.stop()
    with connect(first, second.start()) as store:
        for table in create(store, "adam", "half"):
            churn(table, 1)
        save(tmp_path / "model", store.table("adam"))
        saved = store.table("adam").items()
    second.kill()
    with connect(first, second.start()) as store:
        for attempt in (lambda: store.table("half"), lambda: create(store, "half")):
            with pytest.raises(sl.InvalidArgumentError, match=f"{second.address} lacks.*'half'"):
                attempt()
        store.drop_table("half")
        assert len(create(store, "half")[0]) == 0
        with pytest.warns(RuntimeWarning, match=r"'adam' have taken \[10, 5\] steps"):
            table = store.table("adam")
        churn(table, 2)
        load(tmp_path / "model", table)
    with connect(first, second) as store:
        torch.testing.assert_close(store.table("adam").items(), saved, rtol=0, atol=0)
    assert not [each for each in recwarn if "shards" in str(each.message)]


def claim(folder):
    return snapshots.Snapshots(folder, 1e6, Directory(allocate))


def test_two_servers_on_one_folder(server_at):
    server = server_at().start()
    with pytest.raises(sl.CheckpointError, match="another server is using"):
        claim(server.folder)


def test_folders_for_other_uses_are_refused_untouched(tmp_path):
    version = save(tmp_path / "model", *create(sl.Store(), "adam"))
    (tmp_path / "file").write_text("text")
    before = files_in(tmp_path)
    for path, message in [
        (version.parent, "is a model's checkpoint"),
        (version, "is itself one checkpoint"),
        (tmp_path / "file", "is not a folder"),
        (tmp_path / "file" / "below", "Not a directory"),
    ]:
        with pytest.raises(sl.CheckpointError, match=message):
            claim(path)
    assert files_in(tmp_path) == before


def test_damage_stops_the_start_and_changes_nothing(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "data")
    (folder / ".server.lock").touch()
    paths = sorted(folder.glob("checkpoint-*/*"))
    assert len(paths) == 4
    for path in paths:
        whole = path.read_bytes()
        for content in (whole[:-5] + bytes([whole[-5] ^ 1]) + whole[-4:], None):
            path.unlink() if content is None else path.write_bytes(content)
            before = files_in(folder)
            with pytest.raises(sl.CheckpointError) as raised:
                claim(folder)
            assert str(path) in str(raised.value) and files_in(folder) == before
        path.write_bytes(whole)


def test_version_1_keeps_loading(server_at):
    """The folder holds a full snapshot and a delta, and must never be written anew."""
    server = server_at()
    shutil.copytree(VERSION_1, server.folder)
    with connect(server.start()) as store:
        assert store.table_names() == ["users"]
        table = store.create_table(
            "users", 2, exist_ok=True, init="zeros", seed=1, optimizer="adagrad", lr=0.5
        )
        assert [part.tolist() for part in table.items()] == [[-1, 7], [[-0.5, 0.5], [3, 4]]]
        # The saved sums of squares, 9, make this step 0.5 * 4 / 5.
        table.update([-1], [[4.0, 4.0]])
        torch.testing.assert_close(table.lookup([-1]), torch.tensor([[-0.9, 0.1]]))
        with pytest.raises(sl.CheckpointError, match="server's snapshot"):
            load(server.folder, table)
