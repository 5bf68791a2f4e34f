import functools
import gc
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import compile_kernels
import forking
import object_store
import pytest
import table_servers
import torch
from hypothesis import HealthCheck, settings

import sparseloom as sl

# The same examples on every run, and no deadline: a first call may compile a kernel.
settings.register_profile(
    "sparseloom",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("sparseloom")

# On a busy machine torch's spinning pool makes small tensors many times slower. Tests of threading
# ask for more through `set_threads`.
torch.set_num_threads(1)

# A shell's background job ignores SIGINT, and so would every process that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Starting processes is most of the suite's work. These settings reach pytest's workers too.
STARTUP = str(Path(__file__).parent / "support" / "startup")
if STARTUP not in (search_path := os.environ.get("PYTHONPATH", "")):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP, search_path]))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

LONG_FILES = {
    "test_compilers.py",
    "test_demo.py",
    "test_dict_model.py",
    "test_disagreement.py",
    "test_examples.py",
    "test_loading.py",
    "test_lost_ranks.py",
    "test_on_the_double.py",
    "test_run.py",
    "test_trace.py",
    "test_train.py",
    "test_train_ranks.py",
    "test_train_resume.py",
}


def pytest_addoption(parser):
    parser.addoption(
        "--real-start",
        action="store_true",
        help="start every Python process from nothing, with a hash seed of its own",
    )


def pytest_configure(config):
    if config.getoption("--real-start"):
        os.environ.pop("PYTHONHASHSEED", None)
    elif not torch.cuda.is_available():  # CUDA does not survive a fork
        forking.install()


def pytest_sessionstart(session):
    if getattr(session.config.option, "numprocesses", None):  # not in the workers
        compile_kernels.in_parallel()


def pytest_collection_modifyitems(items):
    """Long files go first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: item.path.name not in LONG_FILES)


def pytest_collection_finish():
    forking.enabled = True
    gc.freeze()  # or each `gc.collect()` in a test would walk all of torch


def pytest_unconfigure():
    gc.unfreeze()  # or triton reports its objects as leaks


@pytest.fixture(autouse=True)
def choose_how_to_start(request, monkeypatch):
    monkeypatch.setattr(forking, "enabled", not request.node.get_closest_marker("real_start"))


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def lasting_servers():
    with table_servers.started(3) as servers:
        yield servers


@pytest.fixture
def three_servers(lasting_servers):
    """Empty table servers, which must outlive the test."""
    yield lasting_servers
    table_servers.drop_every_table(lasting_servers)


@pytest.fixture(scope="session")
def lasting_object_store():
    with object_store.started() as server:
        yield server


@pytest.fixture
def bucket(lasting_object_store):
    """An empty bucket on loopback, whose requests the test can count, fail and hold."""
    with lasting_object_store.new_bucket() as bucket:
        yield bucket


@pytest.fixture
def store(request, tmp_path_factory):
    """An empty store, made the current one. Embedded, unless `on_stores` marks the test.

    The tables of a kind such as "disk:embedded" keep only a few rows in memory.
    """
    on_disk, _, kind = getattr(request, "param", "embedded").rpartition(":")
    if kind == "embedded":
        store = sl.Store()
    else:
        store = table_servers.connect(request.getfixturevalue("three_servers"), kind)
    if on_disk:
        tier = {"disk": tmp_path_factory.mktemp("disk"), "memory_rows": 5}
        store.create_table = functools.partial(store.create_table, **tier)
    with store, sl.use_store(store):
        yield store


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def run_python(tmp_path):
    """Runs source in a new process inside `tmp_path`, and returns what it printed."""

    def run(source):
        command = [sys.executable, "-c", textwrap.dedent(source)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
