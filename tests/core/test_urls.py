import gc
import os
import pickle
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import sparseloom as sl
from sparseloom.core import urls
from sparseloom.core.checks import check_folder, check_location
from sparseloom.core.urls import Url


@pytest.fixture
def run(bucket):
    return Url.parse(f"{bucket.url}/run")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(urls, "_BYTES_AT_ONCE", 1000)


def test_a_url_is_a_value_that_shows_no_secret():
    url = check_location("path", "S3://me:hush%2F@b/runs//a%20b/?region=eu-west-1") / "x"
    assert (str(url), url.name, url.parent.name) == ("s3://b/runs/a b/x", "x", "a b")
    assert "hush" not in repr(url)
    assert url.text == "s3://me:hush%2F@b/runs/a%20b/x?region=eu-west-1"
    assert len({url, Url.parse(url.text), pickle.loads(pickle.dumps(url)), url.absolute()}) == 1


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("ftp://me:hush@b/x", "ftp://, which is not supported"),
        ("hdfs://b/x", "hdfs://, which is not supported"),
        (Path("s3://me:hush@b/x"), "through pathlib"),
        ("s3:/b/x", "through pathlib"),
        ("s3://", "must have the form"),
        ("s3://me:hush/hush@b/x", "must have the form"),
        ("s3://b/x/../y", "must have the form"),
        ("s3://b/x?allow_bucket_creation=true", "has the option 'allow_bucket_creation'"),
        ("s3://b/x?request_timeout=0", "from 1 to"),
        ("file://host/x", "file:///folder"),
        (7, "must name a folder"),
    ],
)
def test_what_is_no_location_is_refused(value, message):
    with pytest.raises(sl.InvalidArgumentError, match=message) as caught:
        check_location("path", value)
    assert "hush" not in str(caught.value)


def test_local_locations_are_paths():
    assert check_location("path", "file:///runs/a%20b") == Path("/runs/a b")
    assert check_location("path", "runs/12:30/a") == Path("runs/12:30/a")


@pytest.mark.parametrize("value", ["s3://b/x", Path("gs://b/x")])
def test_a_folder_is_no_url(value):
    with pytest.raises(sl.InvalidArgumentError, match="disk must be a path on a file system"):
        check_folder("disk", value)


def test_objects_are_written_listed_read_and_removed(bucket, run, small_blocks):
    assert (run.exists(), run.names(), run.sizes()) == (False, [], {})
    numbers = np.arange(700).reshape(7, 100)
    (run / "a.gz").write([b"x", numbers.data, numbers[:0].data])
    (run / "empty").write([])
    (run / "inner/b").write([b"b"])
    bucket.put("run-2/other", b"other")
    assert bucket.get("run/a.gz") == (run / "a.gz").read_bytes() == b"x" + numbers.tobytes()
    assert (run / "empty").read_bytes() == b""
    assert run.exists() and run.names() == ["a.gz", "empty", "inner"]
    assert [(run / name).is_dir() for name in ("inner", "empty", "none")] == [True, False, False]
    assert run.sizes() == {"a.gz": 5601, "empty": 0}
    with (run / "a.gz").open("rb") as file:
        file.seek(1)
        assert file.readinto(copy := np.empty_like(numbers)) == 5600
        assert (copy == numbers).all() and file.read(1) == b""
    (run / "empty").unlink()
    (run / "empty").unlink(missing_ok=True)
    for call in (Url.unlink, Url.read_bytes):
        with pytest.raises(FileNotFoundError, match="No such object"):
            call(run / "empty")
    (run / "inner").remove_tree()
    assert run.names() == ["a.gz"]
    run.remove_tree()
    run.remove_tree()
    assert bucket.keys() == ["run-2/other"]


def test_a_listing_has_all_pages(bucket, run):
    names = [f"file-{number}" for number in range(7)]
    for name in names:
        bucket.put(f"run/{name}", b"x")
    bucket.page_size = 2
    assert run.names() == names
    assert [each.kind for each in bucket.requests] == ["list"] * 4
    with bucket.fail("list", skip=2), pytest.raises(PermissionError):
        run.names()
    run.remove_tree()
    assert bucket.keys() == []


CALLS = [
    Url.exists,
    Url.names,
    Url.sizes,
    Url.read_bytes,
    Url.remove_tree,
    lambda url: url.unlink(missing_ok=True),
    lambda url: url.write([b"x"]),
]


@pytest.mark.parametrize("call", CALLS)
def test_a_missing_bucket_or_a_refusal_is_not_an_empty_prefix(bucket, run, call):
    with pytest.raises(OSError) as caught:
        call(Url.parse("s3://missing/run"))
    assert not isinstance(caught.value, FileNotFoundError)
    assert "bucket" in caught.value.strerror
    with bucket.fail("any"), pytest.raises(PermissionError) as caught:
        call(run)
    assert "ACCESS_DENIED" in caught.value.strerror


def test_a_key_may_be_limited_to_its_prefix(bucket, run):
    with bucket.fail("head", "^$") as rule:
        assert run.names() == [] and rule.reached.is_set()


@pytest.mark.parametrize("kind", ["begin", "put", "finish"])
def test_a_failed_upload_leaves_the_old_object(bucket, run, kind):
    bucket.put("run", b"old")
    with bucket.fail(kind, times=1), pytest.raises(PermissionError):
        run.write([bytes(11 << 20)])
    gc.collect()
    assert bucket.get("run") == b"old"


def test_a_request_is_repeated_after_a_passing_failure(bucket, run):
    with bucket.fail("put", status=503, times=1) as rule:
        run.write([b"new"])
    assert rule.reached.is_set() and bucket.get("run") == b"new"


def test_an_error_among_the_parts_leaves_the_old_object(bucket, run, small_blocks):
    def parts():
        yield bytes(2500)
        raise ValueError("the caller's own")

    bucket.put("run", b"old")
    with pytest.raises(ValueError, match="the caller's own"):
        run.write(parts())
    gc.collect()
    assert bucket.get("run") == b"old"


def test_a_read_during_a_replacement_gives_one_version(bucket, run):
    bucket.put("run", b"old")
    with ThreadPoolExecutor() as pool, bucket.hold("get") as rule:
        read = pool.submit(run.read_bytes)
        rule.wait()
        bucket.put("run", b"a longer one")
    assert read.result() == b"a longer one"


def test_a_silent_store_is_an_error(bucket, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with bucket.hold("list"), pytest.raises(OSError, match="Timeout"):
        Url.parse(f"{bucket.url}/run?request_timeout=1").names()


def start(source, run):
    source = "from sparseloom.core.urls import Url\nrun = Url.parse(sys.argv[1])\n" + (
        textwrap.dedent(source)
    )
    # Python 3.12 and later warn of a fork beside threads.
    python = ["env", sys.executable, "-W", "ignore::DeprecationWarning"]
    command = [*python, "-c", "import os, sys, threading\n" + source, run.text]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes)


def finish(process):
    try:
        return *process.communicate(timeout=60), process.returncode
    finally:
        process.kill()


def test_ctrl_c_while_an_upload_begins_leaves_the_old_object(bucket, run):
    bucket.put("run", b"old")
    with bucket.hold("begin") as rule:
        process = start("run.write([b'new'])", run)
        rule.wait()
        process.send_signal(signal.SIGINT)
    assert finish(process)[1].endswith("KeyboardInterrupt\n")
    assert bucket.get("run") == b"old"


def test_forked_children_use_the_store_beside_their_parent(bucket, run):
    source = """
        def work(name):
            for number in range(5):
                (run / name).write([content := f"{name} {number}".encode()])
                assert (run / name).read_bytes() == content and name in run.names()

        work("parent")
        (thread := threading.Thread(target=work, args=["thread"])).start()
        children = []
        for name in ("a", "b", None):
            if not (child := os.fork()):
                sys.exit(work(name) if name else 3)
            children.append(child)
        work("parent")
        print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children])
    """
    assert finish(start(source, run)) == ("[0, 0, 3]\n", "", 0)
    assert bucket.keys() == ["run/a", "run/b", "run/parent", "run/thread"]


def test_exit_during_another_threads_upload_is_clean(bucket, run):
    source = """
        import atexit, contextlib, itertools

        def upload():
            with contextlib.suppress(OSError):
                run.write(itertools.repeat(bytes(1 << 20)))

        threading.Thread(target=upload, daemon=True).start()
        input()
        atexit.register(print, "exiting", flush=True)
    """
    with bucket.hold("put") as rule:
        process = start(source, run)
        rule.wait()
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "exiting\n"
    assert finish(process) == ("", "", 0)
    assert bucket.keys() == []


def test_an_exit_handler_can_still_write(bucket, run):
    source = """
        import atexit

        atexit.register(run.write, [b"last"])
        run.write([b"first"])
    """
    assert finish(start(source, run)) == ("", "", 0)
    assert bucket.get("run") == b"last"


def test_an_endpoint_needs_no_region(bucket, monkeypatch):
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    monkeypatch.delenv("AWS_REGION")
    for name, query in (("a", ""), ("b", f"?endpoint_override={endpoint}")):
        Url.parse(f"{bucket.url}/{name}{query}").write([b"x"])
    assert bucket.keys() == ["a", "b"]
