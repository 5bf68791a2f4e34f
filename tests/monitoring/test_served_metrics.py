"""The metrics and the log of `sparseloom serve`."""

import contextlib
import fcntl
import re
import shutil
import socket
import struct
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch
from scrapes import serving
from servers import TOKEN, eventually, members, python_process

import sparseloom as sl
from sparseloom.comm import metrics
from sparseloom.comm.rpc.connection import Connection
from sparseloom.imperative.distributed.shared_tables import copy_to

PAGE = Path(__file__).parents[2] / "docs" / "monitoring.md"
STAMP = r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[+-]\d{4} "


def has_logged(server, level, message):
    return re.search(rf"{STAMP}{level} sparseloom[\w.]+\[\d+\]: {message}", server.log(), re.M)


@pytest.fixture
def server(tmp_path):
    with serving("--disk-dir", tmp_path) as server:
        yield server


@pytest.fixture
def store(server):
    with sl.connect(server.address, token=TOKEN) as store:
        yield store


def contribute(table, session, rank, world=2, gradient=1.0):
    return sl.sparse_gradient_commit_async(table, [7], [[gradient]], session, 0, rank, world, 1, 1)


def test_tables_requests_clients_and_memory(server, store):
    name = 'a "quoted" \\ näme'
    bounded = store.create_table(name, 1, admit_after=2, max_rows=10)
    on_disk = store.create_table("on disk", 1, disk=True, memory_rows=10)
    for table in (bounded, bounded, on_disk):
        table.update(torch.arange(5000), torch.ones(5000, 1))
    on_disk.put([-1], [[1.0]])  # which sends the rows of that step to disk
    on_disk.lookup(torch.arange(5000))
    with pytest.raises(sl.InvalidArgumentError):
        store.create_table(name, 1)
    seen, disk = server.scrape(), on_disk.stats()["disk"]
    keys = "rows", "steps", "absent_ids_total", "admissions_total", "evictions_total"
    assert [seen[f"table_{key}"][name, "0"] for key in keys] == [10, 2, 10_000, 5000, 4990]
    assert seen["table_bytes"][name, "0"] == bounded.stats()["bytes"]
    assert seen["disk_rows_on_disk"] == {("on disk", "0"): disk["rows_on_disk"]}
    assert seen["disk_misses_total"]["on disk", "0"] == disk["misses"] > 0
    assert (
        seen["request_seconds_count"]["update"]
        == 3
        == seen["request_seconds_bucket"]["update", "+Inf"]
    )
    assert seen["request_seconds_sum"]["update"] > 0
    assert (seen["request_errors_total"]["create"], seen["request_errors_total"]["update"]) == (
        1,
        0,
    )
    assert (seen["clients"], seen["client_connections_total"]) == (1, 1)
    assert seen["process_resident_memory_bytes"] > 1 << 20
    store.close()
    eventually(lambda: has_logged(server, "INFO", r"client \w+ has disconnected"))
    assert server.scrape()["clients"] == 0


def test_series_do_not_pile_up_as_tables_and_sessions_come_and_go(server, store):
    def held(rows):
        table = sl.Embedding(1).table
        table.put(torch.arange(rows), torch.ones(rows, 1))
        return copy_to(store._catalog, "twin", table)

    def come_and_go(number):
        table = store.create_table(f"day {number}", 1)
        for handle in [contribute(table, f"run {number}", rank) for rank in range(2)]:
            sl.sparse_gradient_commit_wait(handle)
        store.drop_table(table.name)
        return len(server.scrape().samples)

    first, second = held(1), held(2)
    assert server.scrape()["table_rows"] == {("twin", "0"): 1, ("twin", "1"): 2}
    del first
    third = held(3)
    assert server.scrape()["table_rows"] == {("twin", "0"): 3, ("twin", "1"): 2}
    del second, third
    sizes = [come_and_go(number) for number in range(5)]
    seen = server.scrape()
    assert (seen["table_rows"], seen["rank_steps_total"]) == ({}, {"0": 5, "1": 5})
    # A wait of a quarter of a second brings one more kind of request.
    assert sizes[-1] - sizes[0] in (0, 15)


def test_an_open_step_names_who_is_missing_and_a_discarded_one_is_logged(server, store):
    table = store.create_table("table", 1)
    handles = [contribute(table, "nightly", 1, world=3)]
    eventually(lambda: server.scrape()["open_steps"] == 1)
    seen = server.scrape()
    assert seen["sessions"] == 1 and seen["open_step_seconds"] > 0
    assert seen["rank_awaited_seconds"] == dict.fromkeys("02", seen["open_step_seconds"])
    handles += [contribute(table, "nightly", rank, 3, torch.nan) for rank in (0, 2)]
    for handle in handles:
        with pytest.raises(sl.CommitError):
            sl.sparse_gradient_commit_wait(handle)
    seen = server.scrape()
    assert [seen[key] for key in ("steps_applied_total", "steps_discarded_total")] == [0, 1]
    assert (seen["open_steps"], seen["rank_awaited_seconds"]) == (0, {})
    discarded = "step 0 of session 'nightly .* was discarded: .*NaN"
    eventually(lambda: has_logged(server, "WARNING", discarded))


def test_snapshots_that_are_written_and_that_fail(tmp_path):
    folder = tmp_path / "data"
    with (
        serving("--data-dir", folder, "--snapshot-seconds=0.1") as server,
        sl.connect(server.address, token=TOKEN) as store,
    ):
        table = store.create_table("table", 1)
        eventually(lambda: server.scrape()["snapshot_unsaved_seconds"] == 0)
        seen = server.scrape()
        assert (seen["snapshots_total"], seen["snapshot_failures_total"]) == (2, 0)
        assert seen["snapshot_seconds"] > 0
        shutil.move(folder, tmp_path / "elsewhere")
        folder.write_text("in the way")
        table.put([7], [[1.0]])
        eventually(lambda: has_logged(server, "ERROR", "a snapshot failed"))
        seen = server.scrape()
        assert seen["snapshot_failures_total"] > 0 and seen["snapshot_unsaved_seconds"] > 0
        assert has_logged(server, "INFO", f"wrote the snapshot {folder}/checkpoint-")


def test_a_group_server_counts_and_logs_a_lost_rank():
    source = f"""
        from sparseloom.comm.group.client import GroupClient
        client = GroupClient(sys.argv[1], {TOKEN!r})
        client.register("doomed", 1)
        print(flush=True)
        sys.stdin.read()
    """
    with serving("--group") as server, members(server.address, 2) as (first, _):
        with python_process(source, server.address) as doomed:
            doomed.stdout.readline()
            assert [server.scrape()[key] for key in ("groups", "ranks")] == [2, 3]
        first.leave("out of luck")
        eventually(lambda: has_logged(server, "WARNING", "rank 0 of group 'doomed' died"))
        keys = "groups", "groups_formed_total", "ranks", "ranks_lost_total", "ranks_failed_total"
        assert [server.scrape()[key] for key in keys] == [1, 2, 1, 1, 1]
        eventually(lambda: has_logged(server, "INFO", "rank 0 of group 'job' failed: out of luck"))


@pytest.mark.parametrize(
    ("flags", "variable", "levels"),
    [
        ([], "", {"INFO"}),
        ([], "WARNING", set()),
        (["--log-level=debug"], "error", {"INFO", "DEBUG"}),
    ],
)
def test_the_flag_chooses_the_level_and_else_the_variable(flags, variable, levels):
    with serving(*flags, SPARSELOOM_LOG_LEVEL=variable) as server:
        with sl.connect(server.address, token=TOKEN) as store:
            store.create_table("table", 1)
        server.process.terminate()
        assert server.process.communicate(timeout=60)[0] == ""
        assert {line.split()[1] for line in server.log().splitlines()} == levels
        for event in ("has started at", "at .* has stopped"):
            assert bool(has_logged(server, "INFO", f"the table server {event}")) == bool(levels)


@pytest.mark.parametrize(("setting", "words"), [("0", "in clear"), ("1", "encrypted")])
def test_the_log_says_whether_a_server_encrypts(setting, words):
    with serving("--group", SPARSELOOM_ENCRYPT=setting) as server:
        eventually(lambda: has_logged(server, "INFO", rf".* has started at \S+, {words},"))


def test_a_server_answers_and_stops_although_nobody_reads_its_log():
    source = "from sparseloom.cli.main import main; main(['serve'])"
    with python_process(source) as server:
        address = server.stdout.readline().split()[-1]
        fcntl.fcntl(server.stderr, fcntl.F_SETPIPE_SZ, 4096)
        for _ in range(100):  # each logs over 100 bytes
            with Connection(address, None, "table", 30) as client:
                client.request("join")
        server.terminate()
        assert server.wait(60) == 0


def test_a_log_that_is_read_late_has_each_line_or_counts_it():
    source = """
        import logging
        from sparseloom.core.logs import logging_to_stderr

        with logging_to_stderr("info"):
            for number in range(20_000):
                logging.getLogger("sparseloom").info("line %d", number)
            print(flush=True)
            sys.stdin.readline()
    """
    with python_process(source) as program:
        program.stdout.readline()
        lines = [program.stderr.readline() for _ in range(10_000)]
        program.stdin.close()
        log = "".join(lines) + program.stderr.read()
    kept = [int(number) for number in re.findall(r": line (\d+)$", log, re.M)]
    dropped = sum(map(int, re.findall(r"WARNING .*: (\d+) lines were dropped", log)))
    assert kept == sorted(set(kept)) and kept[:10_000] == list(range(10_000))
    assert 0 < dropped == 20_000 - len(kept)


@pytest.mark.parametrize(
    ("flags", "host", "other"),
    [
        (["--host=127.0.0.2"], "127.0.0.1", "127.0.0.2"),
        (["--metrics-host=127.0.0.2"], "127.0.0.2", "127.0.0.1"),
    ],
)
def test_only_their_own_flag_moves_the_metrics(flags, host, other):
    with serving(*flags) as server:
        assert server.host == host and server.scrape()["clients"] == 0
        socket.create_server((other, server.port)).close()


def test_clients_that_reset_or_fall_silent_leave_no_traceback_and_no_connection(
    monkeypatch, caplog, capfd
):
    monkeypatch.setattr(metrics, "_IDLE_SECONDS", 0.5)
    caplog.set_level("DEBUG", "sparseloom")
    with contextlib.closing(metrics.MetricsPort(list, "127.0.0.1", 0)) as port:
        address = "127.0.0.1", urlsplit(port.url).port
        with socket.create_connection(address) as rude:
            rude.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with socket.create_connection(address, 60) as silent:
            assert silent.recv(1) == b""
        eventually(lambda: caplog.text.count("for metrics broke") == 2)
    assert capfd.readouterr().err == ""


def test_the_manual_lists_exactly_the_metrics_that_exist(tmp_path):
    with serving("--data-dir", tmp_path) as tables, serving("--group") as groups:
        families = tables.scrape().families + groups.scrape().families
    ours = [each for each in families if each.name.startswith("sparseloom_")]
    names = {
        each.name.removeprefix("sparseloom_") + "_total" * (each.type == "counter") for each in ours
    }
    reference = PAGE.read_text().partition("## Metrics\n")[2].partition("\n## ")[0]
    first_column = " ".join(re.findall(r"^\| (`.*?) \|", reference, re.M))
    assert set(re.findall(r"`(\w+)", first_column)) == names
    queried = set(re.findall(r"\bsparseloom_(\w+?)(?:_bucket)?\b", PAGE.read_text()))
    assert queried and queried <= names


def test_the_library_logs_only_when_asked_and_no_line_twice(server, monkeypatch):
    source = f"""
        import logging, os
        from sparseloom.store.client.cluster import Cluster

        def connect(title):
            print(title, file=sys.stderr)
            Cluster([sys.argv[1]], {TOKEN!r}, "tcp", 60, False).close()

        connect("unasked")
        assert not logging.getLogger("sparseloom").handlers and not logging.root.handlers
        os.environ["SPARSELOOM_LOG_LEVEL"] = "info"
        connect("asked")
        logging.basicConfig(format="own: %(message)s")
        connect("configured")
    """
    monkeypatch.delenv("SPARSELOOM_LOG_LEVEL", raising=False)
    with python_process(source, server.address) as program:
        out, log = program.communicate(timeout=120)
    line = f"connected to the tables at {server.address}\n"
    assert out == ""
    assert re.fullmatch(f"unasked\nasked\n{STAMP}INFO .*{line}configured\nown: {line}", log, re.M)
    monkeypatch.setenv("SPARSELOOM_LOG_LEVEL", "loud")
    with pytest.raises(sl.InvalidArgumentError, match="SPARSELOOM_LOG_LEVEL must be one of"):
        sl.connect(server.address, token=TOKEN)
