"""`import sparseloom` puts off loading the library, and no program can tell."""

import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from ranks import TOKEN, environment
from table_servers import connect

import sparseloom as sl

pytestmark = pytest.mark.real_start

OLD_PICKLE = Path(__file__).with_name("formats") / "table_version_1.pickle"
BARE_IMPORT = """
import pickle, sys
import sparseloom as sl
assert "torch" not in sys.modules
"""
# Uses no name of the package, since that would load what is missing.
IS_LOADED = """
import torch
assert torch.ops.sparseloom.table_lookup.default and torch.ops.sparseloom.pull_gpups_sparse.default
names = vars(sl)
assert set(names["__all__"]) <= names.keys() and "__getattr__" not in names
assert names["OpDef"].from_dict({"op": "sparseloom.ops.TableErase", "fields": {"table": "t"}})
assert type(torch.__spec__.loader) is type(torch.__loader__) is type(pickle.__loader__)
assert not {"torch._dynamo", "sympy"} & sys.modules.keys()  # the compiler takes seconds to import
print("loaded")
"""
FIRST_USES = {
    "a name": "sl.TensorSpec",
    "ops": "sl.ops.TableLookup",
    "dir": "assert {'Table', 'ops', '__version__'} <= set(dir(sl))",
    "star": "from sparseloom import *; Embedding, ops",
    "torch": "import importlib.util; importlib.util.find_spec('torch'); import torch",
    "a module that imports torch": "from sparseloom.core.op_def import OpDef",
    "a pickle": f"pickle.loads({pickle.dumps(sl.SparseSGD)!r})",
    "an old pickle": f"pickle.load(open({str(OLD_PICKLE)!r}, 'rb'))",
    "a forked child": """
        import os
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]) or "torch" in sys.modules)
        sl.Table
    """,
    "threads": """
        from concurrent.futures import ThreadPoolExecutor
        uses = ["sl.Table", "import torch", "sl.ops.TablePut", "from sparseloom import trace"]
        list(ThreadPoolExecutor(4).map(lambda use: exec(use, {"sl": sl}), uses))
    """,
}


@pytest.mark.parametrize("use", FIRST_USES.values(), ids=FIRST_USES)
def test_any_first_use_loads_everything(run_python, use):
    assert run_python(BARE_IMPORT + textwrap.dedent(use) + IS_LOADED) == "loaded"


def test_after_torch_the_import_loads_everything(run_python):
    assert run_python("import pickle, sys, torch, sparseloom as sl" + IS_LOADED) == "loaded"


def test_probes_and_the_store_load_nothing(run_python):
    source = """
        import inspect, sparseloom.store.client.remote_catalog, sparseloom.store.local.table
        assert sl.__version__ and inspect.unwrap(sl) is sl and sl.core.errors.SparseloomError
        print("torch" in sys.modules)
    """
    assert run_python(BARE_IMPORT + textwrap.dedent(source)) == "False"


def test_a_fork_waits_for_another_threads_first_use(run_python):
    source = """
        import os, threading
        under_way = threading.Event()
        sys.addaudithook(lambda event, args: event == "import" and args[0] == "torch.nn"
                         and under_way.set())
        threading.Thread(target=lambda: sl.Table).start()
        under_way.wait()
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(BARE_IMPORT + textwrap.dedent(source) + IS_LOADED) == "loaded"


def test_a_thread_that_outlives_the_main_one_may_be_first(run_python):
    source = """
        import threading
        def late():
            threading.main_thread().join()
            print(sl.hash_ids(["a"]).shape)
        threading.Thread(target=late).start()
    """
    assert run_python(BARE_IMPORT + textwrap.dedent(source)) == "torch.Size([1])"


def test_a_broken_installation_fails_its_own_names_and_not_torch(run_python):
    source = """
        import warnings
        sys.modules["numba"] = None
        with warnings.catch_warnings(record=True) as caught:
            import torch
        assert any("numba" in str(each.message) for each in caught)
        try:
            sl.Table
        except ImportError as error:
            print(error.name.partition(".")[0], torch.ones(1).item())
    """
    assert run_python(BARE_IMPORT + textwrap.dedent(source)) == "numba 1.0"


def test_a_step_in_an_exit_handler_from_before_the_first_use_is_settled(three_servers):
    source = """
        import atexit
        @atexit.register
        def step():
            model(torch.arange(100_000)).sum().backward()  # too large for pyzmq to copy
            optimizer.step()
            print(len(model.table))
            (model(torch.arange(3)) * torch.nan).sum().backward()
            optimizer.step()
        import torch
        store = sl.connect(sys.argv[1], transport="tcp")
        model = sl.Embedding(1, table=store.create_table("t", 1))
        optimizer = sl.SparseSGD(model)
    """
    program = BARE_IMPORT + textwrap.dedent(source)
    done = subprocess.run(
        [sys.executable, "-c", program, three_servers[0].address],
        env=environment(SPARSELOOM_TOKEN=TOKEN),
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert (done.returncode, done.stdout) == (1, "100000\n") and "NaN or infinite" in done.stderr


def test_help_serve_and_status_do_without_torch(tmp_path):
    # Python then lists each import on standard error.
    command = [sys.executable, "-X", "importtime", "-m", "sparseloom"]
    options = {"env": environment(SPARSELOOM_TOKEN=TOKEN), "text": True, "stdout": subprocess.PIPE}
    with (tmp_path / "imports").open("a") as log:
        serve = [*command, "serve", "--data-dir", tmp_path / "data"]
        with subprocess.Popen(serve, stderr=log, **options) as server:
            try:
                server.address = server.stdout.readline().split()[-1]
                with connect([server], "tcp") as store:
                    store.create_table("users", 1).update([7], [[1.0]])
                for line, shown in [(["--help"], "serve"), (["status", server.address], "users")]:
                    done = subprocess.run([*command, *line], stderr=log, timeout=100, **options)
                    assert done.returncode == 0 and shown in done.stdout
            finally:
                server.terminate()
    imported = (tmp_path / "imports").read_text().split()
    assert server.returncode == 0 and imported.count("typer") == 3 and "torch" not in imported
    assert "prometheus_client" not in imported


def test_ctrl_c_while_the_library_loads_leaves_torch_imported(run_python):
    printed = run_python("""
        import sys, time, sparseloom as sl

        def interrupt_once(event, arguments, left=["sparseloom.graph.graph"]):
            if event == "import" and [arguments[0]] == left:
                left.clear()
                raise KeyboardInterrupt

        sys.addaudithook(interrupt_once)
        try:
            import torch
            for _ in range(6000):
                time.sleep(0.01)
        except KeyboardInterrupt:
            import torch
            print(sl.Embedding(2)(torch.tensor([1])).shape)
    """)
    assert printed == "torch.Size([1, 2])"
