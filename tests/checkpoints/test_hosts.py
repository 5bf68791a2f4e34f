"""Each host writes and reads its own shard. The hosts are network namespaces."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import msgspec
import pytest
import torch
from checkpointed import NO_MODEL, base_of, churn, contents, load, save, saves_held
from helpers import assert_equal
from namespaces import linked_hosts
from ranks import TOKEN, Ranks, environment

import sparseloom as sl
from sparseloom.comm.job import current_job
from sparseloom.store.checkpoints import writing
from sparseloom.store.checkpoints.history import versions_in
from sparseloom.store.checkpoints.manifest import read_manifest, seal

DIM = 64
# What a rank keeps from one call to the next.
own = {}


@contextlib.contextmanager
def job_on(hosts):
    command = [sys.executable, "-m", "sparseloom", "serve", "--group", "--host", hosts[0].ip]
    with subprocess.Popen(
        [*hosts[0].prefix, *command, "--port", "7000"],
        env=environment(SPARSELOOM_TOKEN=TOKEN),
        stdout=subprocess.DEVNULL,
    ) as server:
        try:
            prefixes = [host.prefix for host in hosts]
            with Ranks(len(hosts), prefixes=prefixes, group=f"{hosts[0].ip}:7000") as ranks:
                yield ranks
        finally:
            server.kill()


@pytest.fixture(scope="module")
def hosts():
    with linked_hosts(3) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def ranks(hosts):
    with job_on(hosts) as ranks:
        yield ranks


def rows_of(count):
    return torch.arange(count), torch.arange(count * DIM, dtype=torch.float32).view(count, DIM)


def new_table(rows=0, **options):
    module = own["module"] = sl.Embedding(DIM, **options)
    sl.broadcast_parameters(module)
    if rows and sl.get_rank() == 0:
        module.table.put(*rows_of(rows))
    sl.group_barrier()


def path_here(folder):
    """A list has a folder for each rank."""
    return folder[sl.get_rank()] if isinstance(folder, list) else folder


def save_own(folder, background=False, **options):
    saved = save(path_here(folder), own["module"].table, background=background, **options)
    return saved.result() if background else saved


def load_own(folder):
    load(path_here(folder), own["module"].table)


def change_own(seed):
    if sl.get_rank() == 0:
        churn(own["module"].table, seed)
    sl.group_barrier()


def own_contents():
    return contents(own["module"].table)


def traffic_of(host, action):
    before = sum(host.traffic())
    action()
    return sum(host.traffic()) - before


@pytest.mark.parametrize("background", [False, True])
def test_rank_0s_traffic_does_not_grow_with_the_tables(hosts, ranks, tmp_path, background):
    saves, loads = [], []
    for rows in (1_000, 100_000):
        ranks.run(new_table, rows)
        saves.append(traffic_of(hosts[0], lambda: ranks.run(save_own, tmp_path, background)))
        ranks.run(new_table)
        loads.append(traffic_of(hosts[0], lambda: ranks.run(load_own, tmp_path)))
        assert_equal(ranks.run(own_contents, on=[2])[0][0], rows_of(rows))
    assert max(saves[1] - saves[0], loads[1] - loads[0]) < 100_000 * DIM * 4 / 100


def test_rank_0_does_the_share_of_a_host_that_lacks_the_folder(hosts, ranks, tmp_path):
    folders, rows = [tmp_path / "shared", tmp_path / "shared", tmp_path / "local"], 30_000
    ranks.run(new_table, rows)
    third = pytest.approx(rows * DIM * 4 / 3, rel=0.25)
    assert traffic_of(hosts[0], lambda: ranks.run(save_own, folders)) == third
    assert not folders[2].exists()
    # Another checkpoint of the same name is not taken for it.
    save(folders[2], sl.Embedding(DIM).table)
    ranks.run(new_table)
    assert traffic_of(hosts[0], lambda: ranks.run(load_own, folders)) == third
    assert_equal(ranks.run(own_contents, on=[1])[0][0], rows_of(rows))


def test_a_chain_loads_on_any_number_of_hosts(hosts, ranks, tmp_path):
    ranks.run(new_table, 3_000)
    for seed in range(3):
        ranks.run(change_own, seed)
        (version, *_) = ranks.run(save_own, tmp_path / "three", seed == 1, incremental=True)
    assert base_of(version)
    (expected,) = ranks.run(own_contents, on=[0])
    alone = sl.Embedding(DIM).table
    load(tmp_path / "three", alone)
    assert_equal(contents(alone), expected)
    assert_equal(contents(sl.read_table(tmp_path / "three", "@0")), expected)
    with job_on(hosts[1:]) as two:
        two.run(new_table)
        two.run(load_own, tmp_path / "three")
        two.run(save_own, tmp_path / "two")
    ranks.run(new_table)
    ranks.run(load_own, tmp_path / "two")
    assert_equal(ranks.run(own_contents, on=[0])[0], expected)


def test_deltas_follow_a_version_whose_files_name_no_shard(ranks, tmp_path):
    """As the first release wrote them."""
    ranks.run(new_table, 3_000)
    (version, *_) = ranks.run(save_own, tmp_path)
    manifest = read_manifest(version)[0]
    for summary in manifest.files.values():
        summary.shard = None
    (version / "manifest.json").write_bytes(seal(msgspec.json.encode(manifest))[0])
    ranks.run(load_own, tmp_path)
    ranks.run(change_own, 0)
    assert base_of(ranks.run(save_own, tmp_path, incremental=True)[0]) == version.name
    (expected,) = ranks.run(own_contents, on=[0])
    ranks.run(new_table)
    ranks.run(load_own, tmp_path)
    assert_equal(ranks.run(own_contents, on=[0])[0], expected)


def save_with_fault(folder, fault, message):
    write = writing.write_synced

    def faulty(path, parts):
        if fault == "full":
            raise OSError(28, "No space left on device")
        write(path, parts[:1])

    patch = mock.patch.object(writing, "write_synced", faulty if sl.get_rank() == 2 else write)
    with patch, pytest.raises(sl.CheckpointError, match=message):
        save_own(folder)


@pytest.mark.parametrize(
    ("fault", "message"), [("full", "on rank 2, .*No space left"), ("unseen", "not there in full")]
)
def test_one_hosts_fault_is_raised_on_all_and_leaves_no_version(ranks, tmp_path, fault, message):
    ranks.run(new_table, 1_000)
    ranks.run(save_with_fault, tmp_path, fault, message)
    assert os.listdir(tmp_path) == [".lock"]
    assert ranks.run(save_own, tmp_path) == [tmp_path / "checkpoint-000001"] * 3


def load_damaged(folder):
    with pytest.raises(sl.CheckpointError, match=r"on rank 2, .*rows-2000000000.* is damaged"):
        load_own(folder)


def test_damage_that_another_host_finds_changes_nothing(ranks, tmp_path):
    ranks.run(new_table, 1_000)
    file = ranks.run(save_own, tmp_path)[0] / "rows-2000000000.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    ranks.run(change_own, 0)
    before = ranks.run(own_contents, on=[0])
    ranks.run(load_damaged, tmp_path)
    assert_equal(ranks.run(own_contents, on=[0]), before)


def save_slowly(folder, seconds):
    write = writing.write_synced

    def slow(path, parts):
        time.sleep(seconds * (sl.get_rank() == 2))
        write(path, parts)

    with mock.patch.object(writing, "write_synced", slow):
        started = time.monotonic()
        try:
            return save_own(folder, background=True) and time.monotonic() - started
        except sl.CheckpointError as error:
            return str(error)


def test_a_save_may_outlast_the_timeout_but_may_not_stand_still(hosts, tmp_path):
    with job_on(hosts[::-1]) as ranks:
        ranks.run(new_table, 150_000)
        ranks.run(shorten_timeout, 3)
        assert min(ranks.run(save_slowly, tmp_path, 0.3)) > 3
        ranks.run(new_table, 1_000)
        assert "made no progress for 3 s" in ranks.run(save_slowly, tmp_path, 7)[0]


def shorten_timeout(seconds):
    current_job().timeout = seconds


def hold_a_save(folder):
    own["held"] = saves_held()
    has_asked = own["held"].__enter__()
    own["saving"] = save(folder, own["module"].table, extra="new", background=True)
    assert has_asked.wait(60)


def error_of_held_save():
    own["held"].__exit__(None, None, None)
    return own["saving"].exception(30)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_version_is_absent_if_a_host_dies_before_its_part_is_written(tmp_path, lost):
    with linked_hosts(2) as hosts, job_on(hosts) as ranks:
        ranks.run(new_table, 1_000)
        first = ranks.run(save_own, tmp_path, extra="old")[0]
        ranks.run(hold_a_save, tmp_path)
        os.kill(ranks.processes[lost].pid, signal.SIGKILL)
        assert isinstance(ranks.run(error_of_held_save, on=[1 - lost])[0], sl.SparseloomError)
    assert versions_in(tmp_path) == [first]
    assert sl.load_checkpoint(tmp_path, NO_MODEL) == "old"
