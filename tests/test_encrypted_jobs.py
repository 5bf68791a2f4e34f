"""`SPARSELOOM_ENCRYPT=1` from outside: what a capture shows, and jobs whose hosts disagree."""

import contextlib
import subprocess
import sys
import textwrap

import pytest
import table_servers
import torch
from helpers import assert_equal
from namespaces import linked_hosts
from ranks import environment
from servers import TOKEN, Relay, eventually, members, running
from zmq.utils import z85

import sparseloom as sl
from sparseloom.comm.group.server import GroupServer
from sparseloom.comm.rpc.connection import Connection
from sparseloom.comm.rpc.encryption import derive_key
from sparseloom.core.limits import MAX_GROUP_VALUE_BYTES

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
COMMAND = [sys.executable, "-m", "sparseloom"]
both_modes = pytest.mark.parametrize("setting", ["0", "1"], ids=["clear", "encrypted"])


def as_bytes(tensor):
    return tensor.numpy().tobytes()


def visible(secrets, streams):
    """The names of the secrets that the streams show. None may ever show the token or a key."""
    keys = [derive_key(TOKEN, purpose) for purpose in (b"server", b"client")]
    for never in (TOKEN.encode(), *keys, *map(z85.encode, keys)):
        assert not any(never in stream for stream in streams)
    return {name for name, data in secrets.items() if any(data in stream for stream in streams)}


@both_modes
def test_a_capture_of_table_traffic(setting, monkeypatch):
    monkeypatch.setenv("SPARSELOOM_ENCRYPT", setting)
    # Enough to go in pieces.
    ids, rows, gradients = torch.randint(2**62, (5_000,)), *torch.randn(2, 5_000, 16)
    with (
        table_servers.started(1) as (server,),
        contextlib.closing(Relay(server.address, records=True)) as relay,
        sl.connect(relay.address, token=TOKEN, transport="tcp") as store,
    ):
        table = store.create_table("patients_by_diagnosis", 16, optimizer="sgd", lr=1.0)
        table.put(ids, rows)
        table.update(ids, gradients)
        assert_equal(table.lookup(ids), rows - gradients)
    secrets = {
        "name": b"patients_by_diagnosis",
        "id": as_bytes(ids[7]),
        "row sent": as_bytes(rows[7]),
        "gradient": as_bytes(gradients[7]),
        "row received": as_bytes(rows[7] - gradients[7]),
        "kind of request": b"lookup",
    }
    streams = list(relay.capture.values())
    assert sum(map(len, streams)) > 3 * rows.nbytes
    assert visible(secrets, streams) == (set() if setting == "1" else set(secrets))


@both_modes
def test_a_capture_of_group_traffic(setting, monkeypatch):
    monkeypatch.setenv("SPARSELOOM_ENCRYPT", setting)
    with (
        running(GroupServer(token=TOKEN).service) as service,
        contextlib.closing(Relay(service.address, records=True)) as relay,
        members(relay.address, 2, key="unreleased-model") as (first, second),
    ):
        first.set_values(["a private key"], [b"a private value"])
        assert second.get_values(["a private key"]) == [b"a private value"]
        first.leave("a revealing error")
    secrets = [b"unreleased-model", b"a private key", b"a private value", b"a revealing error"]
    found = visible({each: each for each in secrets}, list(relay.capture.values()))
    assert found == (set() if setting == "1" else set(secrets))


@both_modes
def test_a_capture_of_one_shard_telling_another_to_abort(setting, monkeypatch):
    monkeypatch.setenv("SPARSELOOM_ENCRYPT", setting)
    session = {"session": "a private session", "step": 0}
    with (
        table_servers.started(2) as servers,
        contextlib.closing(Relay(servers[0].address, records=True)) as relay,
        Connection(servers[0].address, TOKEN, "table") as first,
        Connection(servers[1].address, TOKEN, "table") as second,
    ):
        rank = {"step": -1, "rank": 0, "world": 2, "coordinator": relay.address}
        second.request("leave", session | rank)
        with pytest.raises(sl.CommitError, match="rank 0 has left the session"):
            eventually(lambda: not first.request("progress", session))
    found = visible({"session": b"a private session"}, list(relay.capture.values()))
    assert found == (set() if setting == "1" else {"session"})


def test_serve_and_status():
    def status(**settings):
        variables = environment(**{"SPARSELOOM_TOKEN": TOKEN} | settings)
        return subprocess.run([*COMMAND, "status", address], env=variables, timeout=100, **PIPES)

    variables = environment(SPARSELOOM_ENCRYPT="1")
    tokenless = subprocess.run([*COMMAND, "serve"], env=variables, timeout=100, **PIPES)
    assert tokenless.returncode and "needs a token" in tokenless.stderr
    variables["SPARSELOOM_TOKEN"] = TOKEN
    with subprocess.Popen([*COMMAND, "serve"], env=variables, **PIPES) as server:
        try:
            address = server.stdout.readline().split()[-1]
            assert "No tables" in status(SPARSELOOM_ENCRYPT="1").stdout
            assert "set SPARSELOOM_ENCRYPT=1 here too" in status(SPARSELOOM_ENCRYPT="0").stderr
            other = status(SPARSELOOM_ENCRYPT="1", SPARSELOOM_TOKEN=TOKEN.upper())
            assert other.returncode and "it has another token" in other.stderr
        finally:
            server.kill()


def test_a_job_on_one_host_makes_up_its_token_and_encrypts_both_servers(tmp_path):
    script = """
        import os
        from helpers import assert_close
        from recipe import Net, batches, combined, loss_of, plain_training, weights
        import pytest
        import sparseloom as sl
        from sparseloom.comm.rpc.connection import Connection

        sl.init()
        net = Net()
        optimizer = combined(net)
        for ids in batches(sl.get_rank(), 2):
            optimizer.zero_grad()
            loss_of(net, ids).backward()
            sl.average_gradients(net)
            optimizer.step()
        assert_close(weights(net), plain_training())
        sl.group_barrier()

        os.environ["SPARSELOOM_ENCRYPT"] = "0"
        (shard,) = sl.current_store()._catalog.cluster.shards
        for address, kind in ((os.environ["SPARSELOOM_GROUP"], "group"), (shard.address, "table")):
            with pytest.raises(sl.AuthenticationError, match="encrypts its traffic"):
                Connection(address, None, kind)
        os.environ["SPARSELOOM_ENCRYPT"] = "1"
        print("checked")
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    variables = environment(SPARSELOOM_ENCRYPT="1")
    command = [*COMMAND, "run", "-n", "2", "job.py"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, timeout=200, **PIPES)
    assert (done.returncode, done.stdout.count("checked")) == (0, 2), done.stderr


# Each rank's ids and gradient are drawn from its number, so that the test knows them.
def load_a_long_extra(folder):
    model, extra = torch.nn.Linear(1, 1), "0123456789" * (MAX_GROUP_VALUE_BYTES // 9)
    sl.save_checkpoint(folder, model, extra=extra)
    return sl.load_checkpoint(folder, model) == extra


def test_ranks_agree_on_more_than_fits_into_one_message(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSELOOM_ENCRYPT", "1")
    assert sl.launch(load_a_long_extra, 2, (tmp_path,)) == [True, True]


JOB = """
import torch
import sparseloom as sl

sl.init(timeout=200)
module = sl.Embedding(8, init="zeros")
optimizer = sl.SparseSGD(torch.nn.ModuleDict({"patients_by_diagnosis": module}), 2.0)
torch.manual_seed(sl.get_rank())
ids, gradient = torch.randint(2**62, (50,)), torch.randn(50, 8)
module(ids).backward(gradient)
optimizer.step()
assert torch.equal(module(ids), -gradient)
sl.all_reduce_sum(torch.full((16,), 1234.5))
"""

# Writes every packet on this host's cable to a file, until its input ends.
SNIFFER = """
import select, socket, sys
cable = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
cable.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**24)
cable.bind(("wire", 0))
print("listening", flush=True)
with open(sys.argv[1], "wb") as file:
    while cable in select.select([cable, sys.stdin], [], [])[0]:
        file.write(cable.recv(2**17))
"""


@pytest.fixture
def hosts():
    with linked_hosts() as hosts:
        yield hosts


def run_job(hosts, folder, settings, launcher="sparseloom run"):
    """Each host's exit status and error output."""
    (folder / "job.py").write_text(JOB)
    with contextlib.ExitStack() as stack:
        launchers = []
        for number, (host, setting) in enumerate(zip(hosts, settings, strict=True)):
            flags = f"--nnodes 2 --master-addr {hosts[0].ip} --node-rank {number} job.py"
            variables = environment(SPARSELOOM_TOKEN=TOKEN, SPARSELOOM_ENCRYPT=setting)
            command = [*host.prefix, sys.executable, "-m", *launcher.split(), *flags.split()]
            launchers.append(subprocess.Popen(command, cwd=folder, env=variables, **PIPES))
            stack.enter_context(launchers[-1])
            stack.callback(launchers[-1].kill)
        errors = [each.communicate(timeout=120)[1] for each in launchers]
    return [each.returncode for each in launchers], errors


@both_modes
def test_a_capture_of_the_cable_between_two_hosts(hosts, tmp_path, setting):
    command = [*hosts[0].prefix, sys.executable, "-c", SNIFFER, tmp_path / "capture"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, **PIPES) as sniffer:
        if not sniffer.stdout.readline():
            pytest.skip(f"cannot capture packets: {sniffer.stderr.read()}")
        codes, errors = run_job(hosts, tmp_path, [setting] * 2)
    assert codes == [0, 0], errors
    secrets = {"dense values": as_bytes(torch.full((4,), 1234.5)), "name": b"patients_by_diagnosis"}
    for rank in range(2):
        torch.manual_seed(rank)
        ids, gradient = torch.randint(2**62, (50,)), torch.randn(50, 8)
        for kind, values in (("id", ids), ("gradient", gradient), ("row", -gradient)):
            secrets |= {f"{kind} {rank} {n}": as_bytes(each) for n, each in enumerate(values)}
    found = visible(secrets, [(tmp_path / "capture").read_bytes()])
    kinds = {name.split()[0] for name in found}
    # gloo carries the dense values, and is not covered.
    assert kinds == ({"dense"} if setting == "1" else {"dense", "name", "id", "gradient", "row"})


@pytest.mark.parametrize(
    ("settings", "launcher"), [("10", "sparseloom run"), ("01", "torch.distributed.run")]
)
def test_every_host_says_that_only_some_encrypt(hosts, tmp_path, settings, launcher):
    codes, errors = run_job(hosts, tmp_path, settings, launcher)
    assert codes == [1, 1]
    for each in errors:
        assert "SPARSELOOM_ENCRYPT=1" in each and "on every host of a job" in each, each
