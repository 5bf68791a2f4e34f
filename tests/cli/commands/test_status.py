import json
import socket
import subprocess
import sys

import pytest
import table_servers
import torch
from ranks import TOKEN, environment
from servers import eventually, running

import sparseloom as sl
from sparseloom.comm.group.server import GroupServer


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("SPARSELOOM_TOKEN", TOKEN)


@pytest.fixture(scope="module")
def address():
    """Of `sparseloom serve`, which must end cleanly when it is told to."""
    command = [sys.executable, "-m", "sparseloom", "serve"]
    variables = environment(SPARSELOOM_TOKEN=TOKEN)
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            greeting, _, address = server.stdout.readline().strip().rpartition(" ")
            assert greeting == "Serving tables at"
            yield address
        finally:
            server.terminate()
    assert server.returncode == 0


def test_status_follows_a_served_table(run, address, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")

    def status():
        return json.loads(run("status", address, "--json").out)

    def lines():
        outcome = run("status", address)
        assert (outcome.code, outcome.err) == (0, "")
        return [" ".join(line.split()) for line in outcome.out.splitlines()]

    assert {f"Table server {address}", "No tables.", "No commit sessions."} <= set(lines())
    with sl.connect(address) as store:
        table = store.create_table("users", 4, init="zeros", lr=1.0)
        table.update(torch.arange(1500), torch.ones(1500, 4))
        assert table.lookup([7]).tolist() == [[-1.0] * 4]

        def contribute(rank):
            step = [table, [7], torch.ones(1, 4), "nightly", 0, rank, 3, 1.0, 1.0]
            return sl.sparse_gradient_commit_async(*step)

        handles = [contribute(1)]
        eventually(lambda: [each["waiting_for"] for each in status()["sessions"]] == [[0, 2]])
        seen, shown = status(), lines()
        for handle in [*handles, contribute(0), contribute(2)]:
            sl.sparse_gradient_commit_wait(handle)
        (committed,) = status()["sessions"]

    assert [(each["name"], each["rows"]) for each in seen["tables"]] == [("users", 1500)]
    assert seen["clients"] == 1
    assert seen["requests"]["create"]["count"] == 1
    assert 0 < seen["requests"]["create"]["median_ms"] <= seen["requests"]["create"]["p99_ms"]
    assert f"{committed['session']} 3 0 0 0, 2" in shown
    assert (committed["committed"], committed["open_step"]) == (1, None)
    for start in ("users sgd 4 1 1,500 ", "Clients 1 ", "create 1 "):
        assert sum(line.startswith(start) for line in shown) == 1, shown


@pytest.fixture
def shards(three_servers, monkeypatch):
    """Their addresses. One table has 300 rows, and another has 30 and has evicted 270."""
    monkeypatch.setenv("COLUMNS", "120")
    with table_servers.connect(three_servers, "shards") as store:
        for name, options in [("users", {}), ("bounded", {"max_rows": 30})]:
            store.create_table(name, 2, **options).update(torch.arange(300), torch.ones(300, 2))
        yield store.addresses


def test_several_shards_are_summed_however_they_are_given(run, shards, monkeypatch):
    monkeypatch.setenv("SPARSELOOM_STORE", ", ".join(shards))
    for given in (shards, [",".join(shards)], [shards[0], ",".join(shards[1:])], []):
        outcome = run("status", *given, "--json")
        assert (outcome.code, outcome.err) == (0, "")
        seen = json.loads(outcome.out)
        assert [each["address"] for each in seen["shards"]] == shards
        tables = [
            (t["name"], t["rows"], t["steps"], t["evictions"]) for t in seen["totals"]["tables"]
        ]
        assert tables == [("users", 300, 1, 0), ("bounded", 30, 1, 270)]
    shown = " ".join(run("status").out.split())
    each_shard, _, totals = shown.partition("Totals of 3 of 3 servers")
    assert all(f"Table server {address}" in each_shard for address in shards)
    assert f"{shards[2]} 2 of 3 1 0 " in totals and "users sgd 2 1 300 " in totals


def test_a_silent_shard_is_named_and_the_others_are_shown(run, shards):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        silent = f"127.0.0.1:{reserved.getsockname()[1]}"
        outcome = run("status", shards[0], silent, shards[2])
    shown = " ".join(outcome.out.split())
    assert outcome.code == 1 and f"{silent} does not answer" in outcome.err
    assert f"{silent} no answer" in shown and "Totals of 2 of 3 servers" in shown
    assert "bounded sgd 2 1 20 " in shown


def test_a_list_that_would_give_wrong_totals_says_so(run, shards, monkeypatch):
    assert "the tables have 3 shards" in run("status", *shards[:2]).err
    assert "the same server" in refusal(run("status", *shards, shards[0]))
    assert "'localhost'" in refusal(run("status", shards[0], "localhost"))
    with running(GroupServer("127.0.0.1", 0).service) as service:
        outcome = run("status", *shards, service.address, "--json")
    seen = json.loads(outcome.out)
    assert outcome.code == 1 and seen["totals"]["servers"] == 3
    assert "is a group server" in seen["shards"][3]["error"]
    monkeypatch.delenv("SPARSELOOM_STORE", raising=False)
    assert run("status").code == 2


def refusal(outcome):
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (1, "", 1)
    return outcome.err


def test_a_wrong_token(run, address, monkeypatch):
    monkeypatch.setenv("SPARSELOOM_TOKEN", "another token")
    assert "set SPARSELOOM_TOKEN to the token" in refusal(run("status", address))


def test_a_group_server(run):
    with running(GroupServer("127.0.0.1", 0).service) as service:
        assert "is a group server" in refusal(run("status", service.address))


def test_no_server(run):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert f"{address} does not answer" in refusal(run("status", address))


def test_an_address_without_a_port(run):
    assert "'localhost'" in refusal(run("status", "localhost"))
