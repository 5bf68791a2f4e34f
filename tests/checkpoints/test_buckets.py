"""Checkpoints on object storage."""

import contextlib
import re
import signal
import subprocess
import sys

import pytest
from checkpointed import NO_MODEL, Learner, churn, contents, load, save
from helpers import assert_equal
from ranks import run_on_ranks
from servers import eventually, in_background
from table_servers import on_stores
from training_job import Training

import sparseloom as sl
from sparseloom.cli.main import main
from sparseloom.core.urls import Url
from sparseloom.store.checkpoints.draft import drafting, find_draft


def versions(bucket):
    return sorted({key.split("/")[1][-1] for key in bucket.keys("run/")})


@on_stores("embedded", "shards")
@pytest.mark.parametrize("page_size", [None, 1])
def test_a_chain_is_saved_loaded_and_pruned(store, bucket, page_size):
    learner, other, url = Learner(store), Learner(seed=1), f"{bucket.url}/run"
    bucket.page_size = page_size
    assert other.load(url, missing_ok=True) is None
    for number, incremental in enumerate([False, True, True, False, True], 1):
        expected = learner.step().state()
        version = learner.save(url, extra=number, incremental=incremental, keep=1)
        assert version == f"{url}/checkpoint-{number:06}"
        assert other.load(url) == other.load(version) == number
        assert_equal(other.state(), expected)
        assert versions(bucket) == [str(n) for n in range(1 if number < 4 else 4, number + 1)]
    assert_equal(contents(sl.read_table(url, "embedding"))[:3], expected[1][:3])


def test_files_copied_between_a_disk_and_a_bucket_load_as_they_are(bucket, tmp_path):
    learner, other = Learner(), Learner(seed=1)
    learner.save(tmp_path / "up")
    for file in (tmp_path / "up").glob("*/*"):
        bucket.put(f"run/{file.parent.name}/{file.name}", file.read_bytes())
    other.load(f"{bucket.url}/run")
    expected = other.step().state()
    other.save(f"{bucket.url}/run", incremental=True)
    for key in bucket.keys("run/"):
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(bucket.get(key))
    learner.load(tmp_path / "run")
    assert_equal(learner.state(), expected)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("key", ["claim", "rank-", "rows-", "manifest"])
def test_a_failed_upload_leaves_the_earlier_version(bucket, key, background):
    learner, other, url = Learner(), Learner(seed=1), f"{bucket.url}/run"
    before = learner.state()
    learner.save(url, extra="old")
    refusal = pytest.raises(sl.CheckpointError, match=f"{url}.*ACCESS_DENIED")
    with bucket.fail("put", key), refusal:
        saving = learner.step().save(url, keep=1, incremental=True, background=background)
        saving.result()
    assert other.load(url) == "old"
    assert_equal(other.state(), before)
    expected = learner.step().state()
    learner.save(url, incremental=True)
    other.load(url)
    assert_equal(other.state(), expected)
    assert len(versions(bucket)) == 2


def test_a_manifest_that_arrives_though_its_upload_fails_has_its_files(bucket):
    learner, other, url = Learner(), Learner(seed=1), f"{bucket.url}/run"
    expected = learner.state()
    with contextlib.ExitStack() as stack:
        for kind in ("put", "finish"):
            stack.enter_context(bucket.fail(kind, "manifest", after=True))
        with pytest.raises(sl.CheckpointError):
            learner.save(url, extra="new")
    if other.load(url, missing_ok=True):
        assert_equal(other.state(), expected)
    assert bucket.keys("rows-")


def test_training_and_loads_go_on_during_a_slow_upload(bucket, tmp_path, run_python):
    learner, other, url = Learner(), Learner(seed=1), f"{bucket.url}/run"
    learner.save(url, extra="old")
    expected = learner.step().state()
    with bucket.hold("put", "rows-") as upload:
        saving = learner.save(url, extra="new", keep=1, background=True)
        upload.wait()
        learner.step()
        program = f"import sparseloom as sl; print(len(sl.read_table({url!r}, 'embedding')))"
        assert int(run_python(program)) > 0 and not saving.done()
    assert other.load(saving.result()) == "new"
    assert_equal(other.state(), expected)


KILLED = """
import sys, sparseloom as sl
model = sl.Embedding(2)
model.table.put([1], [[9.0, 9.0]])
sl.save_checkpoint(sys.argv[1], model)
"""


def test_a_killed_savers_late_upload_spoils_nothing(bucket):
    model, url = sl.Embedding(2), f"{bucket.url}/run"
    model.table.put([1], [[1.0, 2.0]])
    with bucket.hold("put", "000001/rows-") as upload:
        with subprocess.Popen([sys.executable, "-c", KILLED, url]) as saver:
            upload.wait()
            saver.send_signal(signal.SIGKILL)
        assert sl.load_checkpoint(url, model, missing_ok=True) is None
        with pytest.raises(sl.CheckpointError, match="no checkpoint at"):
            sl.load_checkpoint(f"{url}/checkpoint-000001", model)
        assert sl.save_checkpoint(url, model).endswith("2")
    assert sl.read_table(url, "table").lookup([1]).tolist() == [[1.0, 2.0]]
    sl.save_checkpoint(url, model)
    assert versions(bucket) == ["2", "3"]


@pytest.mark.parametrize("key", ["claim", "rows-", "manifest"])
def test_a_saver_that_another_overtakes_is_right_or_loud(store, bucket, key):
    tables, url = [store.create_table(name, 2) for name in "abc"], f"{bucket.url}/run"
    for seed in range(2):
        churn(tables[seed], seed)
    with bucket.hold("put", key, times=1) as upload:
        slow = in_background(save, url, tables[0], extra=0)
        upload.wait()
        eventually(lambda: key == "claim" or bucket.keys("rank-"))  # a file for the other to remove
        save(url, tables[1], extra=1)
    assert (slow.exception(60) is None) == (key == "claim")
    assert key == "claim" or "a folder of its own" in str(slow.exception())
    assert load(url, tables[2]) == (key != "claim")
    assert_equal(contents(tables[2]), contents(tables[key != "claim"]))
    assert len(bucket.keys("manifest")) == 1 + (key == "claim")


def test_a_bucket_that_cannot_be_read_does_not_pass_for_an_empty_one(bucket):
    url = f"{bucket.url}/run"
    save(url, extra=1)
    for kind in ("list", "head", "get"):
        with bucket.fail(kind), pytest.raises(sl.CheckpointError, match=re.escape(url)):
            sl.load_checkpoint(url, NO_MODEL, missing_ok=True)
    with pytest.raises(sl.CheckpointError, match="no bucket"):
        sl.load_checkpoint("s3://nowhere/run", NO_MODEL, missing_ok=True)


def save_and_resume(url):
    training, resumed = Training(), Training(seed=1)
    training.run(2)
    saving = sl.save_checkpoint(url, training.model, [training.dense], background=True)
    expected = training.run(2, 2)
    sl.load_checkpoint(saving.result(), resumed.model, [resumed.dense])
    assert_equal(resumed.run(2, 2), expected)
    return saving.result()


def test_a_job_resumes_from_a_url_with_options(bucket):
    url = f"{bucket.url}/run?region=us-east-1"
    version = f"{bucket.url}/run/checkpoint-000001?region=us-east-1"
    assert run_on_ranks(save_and_resume, 2, url) == [version] * 2


def test_a_host_helps_only_if_its_path_is_of_the_same_kind(bucket, tmp_path):
    url = Url.parse(f"{bucket.url}/run")
    older = save(tmp_path)
    with drafting(url) as in_bucket, drafting(tmp_path) as on_disk:
        assert in_bucket.name == older.name
        assert find_draft(url, in_bucket.sign) == in_bucket.path
        assert find_draft(tmp_path, on_disk.sign) == on_disk.path
        assert find_draft(tmp_path, in_bucket.sign) is find_draft(url, on_disk.sign) is None


def test_inspect_verifies_it(bucket, capsys):
    Learner().save(url := f"{bucket.url}/run")
    with pytest.raises(SystemExit, match="0"):
        main(["inspect", url])
    assert "verified" in capsys.readouterr().out
    (key,) = bucket.keys("rows-")
    bucket.put(key, bucket.get(key)[:-1] + b"?")
    with pytest.raises(SystemExit, match="1"):
        main(["inspect", url])
    assert f"{bucket.url}/{key} is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        "serve --data-dir {}",
        "serve --disk-dir {}",
        "demo --out {}",
        "train {} --label y --out model",
        "train data.csv --label y --out {}",
        "predict {} data.csv",
        "predict model data.csv -o {}",
        "inspect model --draw {}",
    ],
)
def test_commands_that_need_a_file_system_refuse_a_url(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="1"):
        main(command.format("s3://bucket/run").split())
    assert "is a URL" in capsys.readouterr().err and not list(tmp_path.iterdir())
