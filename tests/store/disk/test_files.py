"""The scratch files: their size, whose they are, and what a fault in them does."""

import contextlib
import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
import table_servers
import torch
from checkpointed import load, row_bytes, save
from helpers import assert_equal, refused

import sparseloom as sl
from sparseloom.store.commit.shard_step import Step
from sparseloom.store.disk import files, reads
from sparseloom.store.disk.storage import TieredStorage
from sparseloom.store.transfer import copier

ROWS, DIM = 20_000, 16
IDS = torch.arange(ROWS)


def filled(folder, name="t", store=None, **options):
    options = {"disk": folder, "memory_rows": 1000, **options}
    table = (store or sl.Store()).create_table(name, DIM, **options)
    for some in IDS.split(500):
        table.put(some, some[:, None].expand(-1, DIM).float())
    return table


def bytes_in(folder):
    return sum(512 * each.stat().st_blocks for each in folder.glob("*.rows"))


def settled(table):
    """Once its compaction has ended."""
    with table._handle.backend.storage._compactor:
        return table.stats()["disk"]


@contextlib.contextmanager
def full_disk():
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "pwrite", refuse)
        yield


def test_memory_and_disk_stay_bounded_while_every_row_is_rewritten(tmp_path):
    table = filled(tmp_path)
    for _ in range(5):
        for some in torch.randperm(ROWS).split(400):
            table.update(some, torch.ones(400, DIM), lr=1.0)
            assert table.stats()["disk"]["rows_in_memory"] <= 1000
            assert bytes_in(tmp_path) < 2 * ROWS * 4 * DIM
    assert_equal(table.items()[1][:, 3], IDS - 5.0)
    assert settled(table)["bytes"] == bytes_in(tmp_path)
    assert table.stats()["bytes"] < 1000 * (4 * DIM + 16) + ROWS * 24
    table.erase(IDS[IDS % 10 != 0])
    assert settled(table)["bytes"] < ROWS * 4 * DIM // 3


def test_writers_compact_by_themselves_if_no_thread_does(tmp_path, monkeypatch):
    monkeypatch.setattr(TieredStorage, "_compact_in_background", lambda _: None)
    table = filled(tmp_path)
    for some in torch.randint(ROWS, (200, 500)):
        table.update(some, torch.ones(500, DIM))
    assert bytes_in(tmp_path) < 2 * ROWS * 4 * DIM


def test_one_large_call_gives_its_memory_back(tmp_path):
    table = filled(tmp_path)
    before = table.stats()["bytes"]
    assert_equal(table.lookup(IDS)[:, 0], IDS.float())
    table.lookup([1])
    assert table.stats()["bytes"] == before


def test_the_statistics_and_an_id_without_a_row_costs_no_read(tmp_path, monkeypatch):
    table = filled(tmp_path)
    for _ in range(4):
        table.lookup(IDS[:100])
    stats = table.stats()["disk"]
    assert (stats["misses"], stats["hits"], stats["hit_rate"]) == (100, 300, 0.75)
    assert (stats["rows_in_memory"], stats["rows_on_disk"]) == (1000, ROWS - 1000)
    monkeypatch.setattr(reads.Reads, "run", None)
    table.update(-1 - IDS[:500], table.lookup(-1 - IDS[:500]))
    assert table.contains(IDS).all() and table.erase(IDS) == ROWS


def test_popular_rows_stay_in_memory(tmp_path):
    table = filled(tmp_path)
    for some in IDS[300:].split(100):
        table.lookup(torch.cat([IDS[:300], some]))
    assert table.stats()["disk"]["misses"] <= ROWS


@pytest.mark.parametrize("other", ["topk", "save"])
def test_other_readers_cannot_keep_a_save_from_ending(tmp_path, monkeypatch, other):
    table, ask, pieces = filled(tmp_path / "rows"), copier.ask, []
    alone = row_bytes(save(tmp_path / "alone", table))

    def ask_after_the_other(*request):
        pieces.append(request)
        assert len(pieces) < 10
        with monkeypatch.context() as patch:
            patch.setattr(copier, "ask", ask)
            table.topk(torch.ones(1, DIM), 1) if other == "topk" else save(tmp_path / "b", table)
        return ask(*request)

    monkeypatch.setattr(copier, "ask", ask_after_the_other)
    assert row_bytes(save(tmp_path / "beside", table)) <= 1.01 * alone
    assert len(pieces) > 1
    assert_equal(sl.read_table(tmp_path / "beside", "@0").items(), table.items())


def test_a_full_disk_fails_the_step_of_every_table_and_loses_nothing(tmp_path):
    tables = {"memory": filled(None, memory_rows=None), "disk": filled(tmp_path / "rows")}
    model = sl.EmbeddingCollection(tables, DIM)
    optimizer, ids = sl.SparseSGD(model, lr=1.0), torch.arange(-900, 900)[:, None].expand(-1, 2)
    with full_disk():
        model(ids).sum().backward()
        with refused(r"\.rows: No space left", *tables.values(), error=sl.DiskError):
            optimizer.step()
        with refused("No space left", *tables.values(), error=OSError):
            tables["disk"].put(-1 - IDS, torch.ones(ROWS, DIM))
        for some in IDS.split(2000):
            assert_equal(tables["disk"].lookup(some)[:, 0], some.float())
        assert tables["disk"].stats()["disk"]["rows_in_memory"] <= 3000
        save(tmp_path / "saved", tables["disk"])
    load(tmp_path / "saved", tables["disk"])
    optimizer.zero_grad()
    model(ids).sum().backward()
    optimizer.step()
    assert_equal(*(each.items() for each in tables.values()))


def test_a_load_onto_a_full_disk_keeps_the_old_rows(tmp_path):
    table = filled(tmp_path / "rows")
    save(tmp_path / "saved", table)
    table.erase(IDS[:5])
    with full_disk(), refused("No space left", table, error=sl.DiskError):
        load(tmp_path / "saved", table)


def test_a_shard_with_a_full_disk_stops_the_step_on_all(tmp_path):
    resource = pytest.importorskip("resource")
    with table_servers.started(3) as servers, table_servers.connect(servers, "shards") as store:
        model = sl.Embedding(DIM, table=filled(tmp_path, store=store))
        optimizer = sl.SparseSGD(model)
        limit = resource.prlimit(servers[1].pid, resource.RLIMIT_FSIZE)
        model(-1 - IDS[:900]).sum().backward()
        resource.prlimit(servers[1].pid, resource.RLIMIT_FSIZE, (1, limit[1]))
        with refused("File too large", model.table, error=sl.CommitError):
            optimizer.step()
            len(model.table)
        resource.prlimit(servers[1].pid, resource.RLIMIT_FSIZE, limit)
        model(-1 - IDS[:900]).sum().backward()
        optimizer.step()
        assert len(model.table) == ROWS + 900


def test_a_step_that_was_prepared_while_its_table_fitted_needs_no_read(tmp_path, monkeypatch):
    store, prepare = sl.Store(), Step.prepare
    table = store.create_table("t", DIM, init="zeros", disk=tmp_path, memory_rows=1000)
    table.put(IDS[:100], torch.zeros(100, DIM))

    def prepare_and_outgrow_memory(step, reserve):
        prepare(step, reserve=True)  # as on one of several shards
        for some in IDS[200:].split(500):
            table.put(some, torch.zeros(len(some), DIM))
        monkeypatch.setattr(reads.Reads, "run", None)

    monkeypatch.setattr(Step, "prepare", prepare_and_outgrow_memory)
    with sl.use_store(store):
        step = "t", IDS[:200], torch.ones(200, DIM), "s", 0, 0, 1, 1.0, 1.0
        sl.sparse_gradient_commit_wait(sl.sparse_gradient_commit_async(*step))
    monkeypatch.undo()
    assert len(table) == ROWS and table.lookup(IDS).sum() == -200 * DIM


@pytest.mark.parametrize("fault", ["a bit", "zeros", "another record", "a short file", "a read"])
def test_damage_names_the_file_and_never_gives_a_row(tmp_path, monkeypatch, fault):
    table, first, size = filled(tmp_path), 4096, 4 * DIM + 8
    (path,) = tmp_path.iterdir()
    with path.open("r+b") as file:
        record, following = (os.pread(file.fileno(), size, first + n * size) for n in (0, 1))
        wrong = {"a bit": b"\1" + record[1:], "zeros": bytes(size), "another record": following}
        os.pwrite(file.fileno(), wrong.get(fault, record), first)
        if fault == "a short file":
            file.truncate(first + 10)
        elif fault == "a read":
            monkeypatch.setattr(reads.reading, "read_all", lambda *_: None)
            monkeypatch.setattr(os, "preadv", lambda *_: os.read(-1, 1))
        os.fsync(file.fileno())
    for call in (
        lambda: table.lookup([0]),
        lambda: table.update([0, -7], torch.ones(2, DIM)),
        lambda: [table.lookup(ids) for ids in sl.prefetch([IDS[:50]], table)],
        table.items,
        lambda: table.topk(torch.ones(1, DIM), 1),
    ):
        with pytest.raises(sl.DiskError, match=path.name):
            call()
    assert (len(table), table.lookup([ROWS - 1])[0, 0]) == (ROWS, ROWS - 1)
    if fault in wrong:  # compaction leaves the record alone, and erasing its row is a way out
        table.erase(IDS[IDS % 4 != 0])
        settled(table)
        with pytest.raises(sl.DiskError, match="the record of id 0 "):
            table.lookup([0])
        table.erase([0])
        assert_equal(table.items()[1][:, 0], IDS[4::4].float())


def test_only_a_dead_process_s_files_are_reclaimed(tmp_path):
    code = f"""if True:
        import sparseloom as sl
        table = sl.Store().create_table("t", 2, disk={str(tmp_path)!r}, memory_rows=1)
        print(flush=True)
        input()"""
    others = [tmp_path / "notes.rows", tmp_path / f"sparseloom-{'0' * 16}.rows"]
    for path in others:
        path.write_text("mine")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        try:
            process.stdout.readline()
            (its_own,) = set(tmp_path.iterdir()) - {*others}
            with sl.Store() as store:
                filled(tmp_path, store=store)
                assert len(list(tmp_path.iterdir())) == 4
            assert set(tmp_path.iterdir()) == {*others, its_own}
        finally:
            process.kill()
    sl.Store().create_table("t", 2, disk=tmp_path, memory_rows=1)
    assert set(tmp_path.iterdir()) == {*others}


def test_a_forked_child_neither_uses_nor_deletes_the_file(run_python):
    printed = run_python("""
        import os, torch
        import sparseloom as sl

        table = sl.Store().create_table("t", 64, disk="rows", memory_rows=10)
        table.put(torch.arange(500), torch.ones(500, 64))
        if os.fork() == 0:
            new = torch.arange(600, 999), torch.ones(399, 64)
            for call in (table.items, lambda: table.put(*new)):
                try:
                    call()
                    table.lookup([0])
                except sl.DiskError as error:
                    print("forked from" in str(error) and "rows=" in repr(table))
        else:
            os.wait()
            print(len(os.listdir("rows")), int(table.items()[1].sum()))
    """)
    assert printed.split() == ["True", "True", "1", "32000"]


def test_a_dropped_file_takes_no_space_while_a_forked_worker_has_it_open(tmp_path):
    with sl.Store() as store:
        settled(filled(tmp_path, store=store))
        (path,) = tmp_path.iterdir()
        with path.open("rb") as inherited:
            store.drop_table("t")
            assert not path.exists() and os.fstat(inherited.fileno()).st_size <= 4096


def test_the_file_can_be_used_while_the_process_exits(run_python, tmp_path):
    printed = run_python("""
        import weakref, torch
        import sparseloom as sl

        # Those made first run last.
        weakref.finalize(sl, lambda: print(int(table.items()[1].sum())))
        table = sl.Store().create_table("t", 64, disk="rows", memory_rows=10)
        table.put(torch.arange(500), torch.ones(500, 64))
    """)
    assert (printed, list((tmp_path / "rows").iterdir())) == ("32000", [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disk": "rows"}, "go together"),
        ({"memory_rows": 5}, "go together"),
        ({"disk": "rows", "memory_rows": 0}, "memory_rows must be from 1"),
        ({"disk": "", "memory_rows": 5}, "disk must name a folder"),
        ({"disk": True, "memory_rows": 5}, "--disk-dir; name a folder"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(sl.InvalidArgumentError, match=message):
        sl.Embedding(2, **options)


def test_a_folder_that_cannot_be_made_is_reported_at_once():
    with pytest.raises(sl.DiskError, match=f"cannot create {Path(files.__file__)}.*Not a dir"):
        sl.Embedding(2, disk=files.__file__, memory_rows=5)


def name_folders(folder):
    store, tier = sl.current_store(), {"disk": folder / "both", "memory_rows": 2}
    table = store.create_table("both", 4, exist_ok=True, **tier)
    with pytest.raises(sl.InvalidArgumentError, match="a path in UTF-8"):
        store.create_table("latin", 4, disk=folder / os.fsdecode(b"caf\xe9"), memory_rows=2)
    if sl.get_rank() == 1:
        store._catalog.cluster.timeout = 0.2
        with pytest.raises(sl.InvalidArgumentError, match="on every rank"):
            store.create_table("one", 4, disk=folder / "one", memory_rows=2)
    sl.group_barrier()
    return table.stats()["disk"]["bytes"]


def test_a_job_s_server_opens_only_folders_that_its_own_rank_names(tmp_path):
    assert min(sl.launch(name_folders, 2, (tmp_path,))) > 0
    assert [each.name for each in tmp_path.iterdir()] == ["both"]
