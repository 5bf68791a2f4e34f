import contextlib
import copy
import socket
import subprocess
import sys

import pytest
import torch
from ranks import TOKEN, environment

import sparseloom as sl

PIPE = {"stdout": subprocess.PIPE, "text": True}


def test_the_command_saves_when_it_is_stopped(run, tmp_path):
    folder = tmp_path / "new" / "data"
    command = [sys.executable, "-m", "sparseloom", "serve", "--data-dir", folder]
    variables = environment(SPARSELOOM_TOKEN=TOKEN)
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            with sl.connect(server.stdout.readline().split()[-1], token=TOKEN) as store:
                store.create_table("users", 1).put([7], [[1.0]])
            code, out, error = run("serve", "--data-dir", folder)
            assert (code, out) == (1, "") and "another server is using" in error
        finally:
            server.terminate()
    assert server.returncode == 0
    assert "users sgd float32 1 0 1" in " ".join(run("inspect", folder).out.split())


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--snapshot-seconds=5"], 2, "needs --data-dir"),
        (["--data-dir="], 2, "is empty"),
        (["--disk-dir="], 2, "is empty"),
        (["--group", "--data-dir=data"], 2, "no tables"),
        (["--metrics-host=127.0.0.1"], 2, "needs --metrics-port"),
        (["--metrics-port=0", "--metrics-host="], 2, "is empty"),
        (["--log-level=loud"], 1, "--log-level must be one of debug, info"),
        (["--data-dir=data", "--snapshot-seconds=0"], 1, "above 0, got 0"),
        (["--data-dir=data", "--snapshot-seconds=nan"], 1, "above 0, got nan"),
    ],
)
def test_bad_flags(run, tmp_path, monkeypatch, flags, code, message):
    monkeypatch.chdir(tmp_path)
    outcome = run("serve", *flags)
    assert outcome.code == code and message in outcome.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", [[], ["--group"]])
def test_a_taken_metrics_port(run, kind):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        code, out, error = run("serve", *kind, "--metrics-port", port)
    assert (code, out, error.count("\n")) == (1, "", 1)
    assert f"cannot offer metrics at 127.0.0.1:{port}" in error and "choose a free port" in error


def test_tables_on_disk_use_only_the_server_s_folder_and_come_back_there(
    run, tmp_path, monkeypatch
):
    monkeypatch.setenv("SPARSELOOM_TOKEN", TOKEN)
    monkeypatch.setenv("COLUMNS", "120")
    ids, tier = torch.arange(5000), {"disk": True, "memory_rows": 10, "exist_ok": True}

    @contextlib.contextmanager
    def serving(*flags):
        command = [sys.executable, "-m", "sparseloom", "serve", *flags]
        with subprocess.Popen(command, env=environment(SPARSELOOM_TOKEN=TOKEN), **PIPE) as server:
            try:
                with sl.connect(address := server.stdout.readline().split()[-1]) as store:
                    yield store, address
            finally:
                server.terminate()

    flags = "--data-dir", tmp_path / "data", "--disk-dir", tmp_path / "rows"
    with serving(*flags) as (store, _):
        store.create_table("users", 1, **tier).put(ids, ids[:, None].float())
        with pytest.raises(sl.InvalidArgumentError, match="opens no folder that a client names"):
            store.create_table("other", 1, disk=tmp_path / "elsewhere", memory_rows=10)
    assert sorted(each.name for each in tmp_path.glob("*")) == ["data", "rows"]
    assert not list((tmp_path / "rows").iterdir())
    with serving(*flags) as (store, address):
        table = store.create_table("users", 1, **tier)
        assert copy.deepcopy(table).lookup(ids).flatten().tolist() == ids.tolist()
        assert "users 10 4,990 100.0%" in " ".join(run("status", address).out.split())
    refusal = " ".join(run("serve", *flags[:2]).err.split())
    assert "table 'users' of" in refusal and "start it with --disk-dir" in refusal
    with serving() as (store, _), pytest.raises(sl.InvalidArgumentError, match="with --disk-dir"):
        store.create_table("users", 1, **tier)
