"""Exports and their followers on object storage."""

import gc
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import assert_close, assert_equal
from served_models import IDS, Scorer
from servers import eventually

import sparseloom as sl
from sparseloom.cli.commands.inspect import inspect_path
from sparseloom.imperative.export.files import uploading, writing

both_ways = pytest.mark.parametrize("mmap", [False, True])
both_kinds = pytest.mark.parametrize("incremental", [False, True])


@pytest.fixture
def url(bucket):
    return f"{bucket.url}/ranker"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (path := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    return path


def drafts_in(scratch):
    return [name for name in os.listdir(scratch) if not name.startswith("torchinductor")]


def manifest_in(bucket):
    return json.loads(bucket.get("ranker/manifest.json"))


def left_overs(bucket):
    manifest = manifest_in(bucket)
    listed = {"manifest.json", *manifest["files"], *manifest.get("retired", ())}
    return {key.removeprefix("ranker/") for key in bucket.keys("ranker/")} - listed


def download(bucket, path):
    path.mkdir()
    for key in bucket.keys("ranker/"):
        (path / Path(key).name).write_bytes(bucket.get(key))
    return path


def assert_serves(url, expected, *followers):
    for loaded in (*followers, sl.load_model(url)):
        loaded.refresh()
        assert_equal(loaded(IDS), expected)


@both_ways
def test_a_follower_gets_bases_and_deltas_through_paged_listings(bucket, url, scratch, mmap):
    model, lengths, bucket.page_size = Scorer(), [], 4
    model.publish(url, incremental=False)
    loaded = sl.load_model(url, mmap=mmap)
    for number, incremental in enumerate([True, True, False, False, True], 2):
        expected = model.change().publish(url, incremental)
        assert (loaded.refresh(), loaded.refresh(), loaded.version) == (True, False, number)
        assert_equal(loaded(IDS), expected)
        lengths.append(len(manifest_in(bucket).get("deltas", ())))
    assert lengths == [1, 2, 0, 0, 1]
    assert not left_overs(bucket) and len(bucket.keys("table-")) == 4
    item = model.features.tables["item"]
    assert_equal(sl.read_table(url, "features.tables.item").items(), item.items())
    assert not drafts_in(scratch)


def test_a_poll_is_one_request_and_a_refresh_downloads_what_is_new(bucket, url):
    (model := Scorer()).publish(url)
    loaded = sl.load_model(url, mmap=True)
    model.change().publish(url)
    bucket.requests.clear()
    assert loaded.refresh()
    read = [re.match(r"ranker/(\w+)", key)[1] for kind, key in bucket.requests if kind == "get"]
    assert read == ["manifest", "graph", "delta"]
    bucket.requests.clear()
    assert not loaded.refresh()
    assert bucket.requests == [("head", "ranker/manifest.json")]


def test_a_following_thread_outlasts_an_outage(bucket, url):
    first = (model := Scorer()).publish(url)
    loaded = sl.load_model(url, follow=0.02)
    with bucket.fail("any"):
        eventually(lambda: loaded.refresh_error)
        assert "ACCESS_DENIED" in str(loaded.refresh_error)
        assert_equal(loaded(IDS), first)
    expected = model.change().publish(url)
    eventually(lambda: loaded.version == 2)
    loaded.stop_following()
    assert_equal(loaded(IDS), expected)


@both_kinds
@pytest.mark.parametrize("name", ["graph", "safetensors", "manifest"])
def test_a_failed_upload_leaves_the_last_version(bucket, url, scratch, name, incremental):
    first = (model := Scorer()).publish(url)
    loaded, before = sl.load_model(url), bucket.keys()
    with bucket.fail("put", name), pytest.raises(sl.CheckpointError, match="ACCESS_DENIED"):
        model.change().publish(url, incremental)
    assert not drafts_in(scratch) and (name == "manifest" or bucket.keys() == before)
    assert_serves(url, first, loaded)
    for _ in range(2):
        assert_serves(url, model.change().publish(url), loaded)
    assert not left_overs(bucket)


def test_a_lost_answer_to_the_commit_leaves_the_new_version(bucket, url):
    (model := Scorer()).publish(url)
    loaded = sl.load_model(url)
    with bucket.fail("finish", "manifest", after=True), pytest.raises(sl.CheckpointError):
        model.change().publish(url)
    assert_serves(url, model(IDS).detach(), loaded)
    assert_serves(url, model.change().publish(url), loaded)


@pytest.mark.parametrize("skip", range(4))
def test_a_manifest_that_cannot_be_read_is_not_taken_for_none(bucket, url, monkeypatch, skip):
    monkeypatch.setattr(uploading, "_ABANDONED_SECONDS", -3600)
    first = (model := Scorer()).publish(url)
    with (
        bucket.fail("get", "manifest", skip=skip, times=1),
        pytest.raises(sl.CheckpointError, match="ACCESS_DENIED"),
    ):
        model.change().publish(url)
    assert_serves(url, first)


def test_a_slow_upload_shows_nothing_until_it_is_whole(bucket, url):
    first = (model := Scorer()).publish(url)
    loaded = sl.load_model(url, mmap=True)
    with ThreadPoolExecutor() as pool, bucket.hold("put", "table-1") as rule:
        export = pool.submit(model.change().publish, url, False)
        rule.wait()
        assert_serves(url, first, loaded)
    assert_serves(url, export.result(), loaded)


def test_a_slow_load_starts_again_when_whole_exports_take_its_files(bucket, url):
    (model := Scorer()).publish(url, False)
    with ThreadPoolExecutor() as pool, bucket.hold("get", "table-1", times=1) as rule:
        load = pool.submit(sl.load_model, url)
        rule.wait()
        expected = [model.change().publish(url, False) for _ in range(2)][-1]
    assert_equal(load.result()(IDS), expected)


def test_what_a_killed_exporter_leaves_is_removed(bucket, url, scratch):
    first = (model := Scorer()).publish(url)
    source = f"import sparseloom as sl, torch\nsl.export(sl.Embedding(2), torch.arange(3), {url!r})"
    with bucket.hold("put", "ranker/table-0") as rule:
        environment = {**os.environ, "TMPDIR": str(scratch)}
        with subprocess.Popen([sys.executable, "-c", source], env=environment) as exporter:
            try:
                rule.wait()
                model.publish(f"{url}-2")  # must leave a live exporter's draft alone
            finally:
                exporter.kill()
    assert left_overs(bucket) and list(scratch.glob("sparseloom-upload-*/table-*"))
    assert_serves(url, first)
    for _ in range(2):
        expected = model.change().publish(url)
    assert not left_overs(bucket) and not drafts_in(scratch)
    assert_serves(url, expected)


def test_files_of_a_number_that_never_comes_go_after_a_day(bucket, url, monkeypatch):
    bucket.put("ranker/graph-000500-0123abcd.msgpack", b"left")
    (model := Scorer()).publish(url)
    assert left_overs(bucket)
    monkeypatch.setattr(uploading, "_ABANDONED_SECONDS", -3600)
    assert_serves(url, model.publish(url))
    assert not left_overs(bucket)


@pytest.mark.parametrize("overtaken_by", [1, 2])
def test_the_slower_of_two_exporters_is_refused(bucket, url, overtaken_by):
    slow, quick = Scorer(), Scorer()
    slow.publish(url)
    with ThreadPoolExecutor() as pool, bucket.hold("put", "graph", times=1) as rule:
        export = pool.submit(slow.change().publish, url)
        rule.wait()
        expected = [quick.change().publish(url) for _ in range(overtaken_by)][-1]
    with pytest.raises(sl.CheckpointError, match="give each exporter its own URL"):
        export.result()
    assert_serves(url, expected)
    assert not left_overs(bucket)


@pytest.mark.parametrize("overtaken_by", [1, 2])
def test_an_exporter_that_is_overtaken_in_its_commit_is_right_or_loud(bucket, url, overtaken_by):
    slow, quick = Scorer(), Scorer()
    slow.publish(url)
    with ThreadPoolExecutor() as pool, bucket.hold("finish", "manifest", times=1) as rule:
        export = pool.submit(slow.change().publish, url)
        rule.wait()
        expected = [quick.change().publish(url) for _ in range(overtaken_by)][-1]
        loaded = sl.load_model(url)
    if overtaken_by == 1:
        assert_serves(url, export.result(), loaded)
    else:
        for call in (export.result, loaded.refresh):
            with pytest.raises(sl.CheckpointError, match="was removed|No such object"):
                call()
        assert_equal(loaded(IDS), expected)
    assert_serves(url, quick.change().publish(url), loaded)


@both_kinds
def test_a_folder_is_copied_to_a_bucket_and_back(bucket, url, tmp_path, incremental):
    model, there = Scorer(), tmp_path / "there"
    model.publish(there, incremental)
    expected = model.change().publish(there, incremental)
    for path in there.iterdir():
        bucket.put(f"ranker/{path.name}", path.read_bytes())
    assert_serves(url, expected)
    for _ in range(2):
        expected = model.change().publish(url, incremental)
    assert not left_overs(bucket)
    back = download(bucket, tmp_path / "back")
    assert_serves(back.as_uri(), expected)
    assert_serves(back, model.change().publish(back, incremental))


def test_an_onnx_model_replaces_another(bucket, url, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    (model := Scorer()).publish(url)
    expected = [model.change().publish(url, False, format="onnx") for _ in range(2)][-1]
    name = manifest_in(bucket)["graph"]
    session = onnxruntime.InferenceSession(download(bucket, tmp_path / "copy") / name)
    assert_close(torch.from_numpy(session.run(None, {"ids": IDS.numpy()})[0]), expected)
    assert len(bucket.keys()) == 5
    inspect_path(url, True, None, verify=True)
    with pytest.raises(sl.CheckpointError, match=f"run {name} in onnxruntime"):
        sl.load_model(url)


def test_damage_is_found_in_a_download_and_by_inspect(bucket, url, tmp_path, capsys):
    (model := Scorer()).publish(url)
    model.change().publish(url)
    described = []
    for place in (url, download(bucket, tmp_path / "copy")):
        inspect_path(place, True, None)
        described.append(re.sub('"written".*', "", capsys.readouterr().out))
    assert described[0] == described[1] and '"rows": 300' in described[0]
    (key,) = bucket.keys("table-1")
    content = bytearray(bucket.get(key))
    content[5000] ^= 1
    bucket.put(key, content)
    inspect_path(url, True, None)  # it downloads only the ends
    for call in (
        lambda: inspect_path(url, True, None, True),
        lambda: sl.load_model(url, mmap=True),
    ):
        with pytest.raises(sl.CheckpointError, match=f"{key} is damaged"):
            call()
    bucket.delete(key)
    assert_serves(url, model.publish(url))


def test_mistakes_are_named_without_the_keys(bucket, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, secret = Scorer(), url.replace("//", "//me:hush@")
    bucket.put("ranker/notes/a.txt", b"mine")
    for message, call in (
        ("holds notes", lambda: model.publish(secret)),
        ("No such object; name a folder", lambda: sl.load_model(secret)),
        ("bucket 'missing'", lambda: model.publish("s3://me:hush@missing/ranker")),
        ("bucket 'missing'", lambda: sl.load_model("s3://missing/ranker")),
        ("bucket 'missing'", lambda: sl.read_table("s3://missing/ranker", "a")),
        ("through pathlib", lambda: model.publish(Path(secret))),
    ):
        with pytest.raises(sl.SparseloomError, match=message) as caught:
            call()
        assert "hush" not in str(caught.value)
    assert bucket.keys() == ["ranker/notes/a.txt"] and os.listdir() == ["scratch"]


def test_a_tables_own_failure_is_not_blamed_on_the_store(url, monkeypatch):
    def fail(*_):
        raise sl.DiskError("its rows cannot be read")

    monkeypatch.setattr(writing, "write_table", fail)
    with pytest.raises(sl.CheckpointError, match="ranker: its rows cannot be read$"):
        Scorer().publish(url)


def test_a_full_temporary_folder_is_named(url, scratch):
    first = (model := Scorer()).publish(url)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        for call in (lambda: model.publish(url, False), lambda: sl.load_model(url)):
            with pytest.raises(sl.CheckpointError, match=f"{scratch}.* set TMPDIR"):
                call()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_serves(url, first)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_downloads_last_only_while_they_are_served(url, scratch):
    def downloads():
        gc.collect()
        return Path("/proc/self/maps").read_text().count(str(scratch))

    (model := Scorer()).publish(url, False)
    loaded = sl.load_model(url, mmap=True)
    assert downloads() == 3
    assert_serves(url, model.change().publish(url, False), loaded)
    assert downloads() == 3
    del loaded
    assert downloads() == 0


def test_a_forked_worker_follows_beside_its_parent(url, run_python):
    source = f"""
        import logging, os, sys, time, torch, sparseloom as sl

        logging.basicConfig(stream=sys.stdout)
        model, ids = sl.Embedding(1), torch.tensor([7, 8])
        sl.export(model, ids, {url!r}, incremental=True)
        loaded = sl.load_model({url!r}, mmap=True, follow=0.01)
        if child := os.fork():
            model.table.put([7], [[5.0]])
            sl.export(model, ids, {url!r}, incremental=True)
        while loaded(ids)[0].item() != 5:
            time.sleep(0.01)
        if child:
            print(os.waitpid(child, 0)[1], loaded.refresh_error)
    """
    assert run_python(source) == "0 None"
