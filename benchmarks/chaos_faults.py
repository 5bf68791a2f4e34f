"""Runs a command of the chaos benchmark, with the plan's next fault armed in one of its ranks.

Usage: `python chaos_faults.py (-m MODULE | SCRIPT) [ARGS]`, with the plan's folder in CHAOS_FOLDER
and the host's number in CHAOS_HOST. A fault that fires leaves a file there, so the restarted ranks
arm the one after it.
"""

import json
import os
import runpy
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import chaos_hosts

PLAN_FILE, STARTS_FILE = "plan.json", "starts"
TABLE_SERVER, GROUP_SERVER, LAUNCHER, HOST = "table server", "group server", "launcher", "host"
# The steps of the trainer's refit are numbered from here on.
REFIT = 10_000


class Fault(NamedTuple):
    victim: str
    """A rank, such as "rank 1", or one of the four names above."""
    step: int
    point: str
    """At the `step` itself, at a `sync` to disk after it, or in the next `load`."""
    syncs: int = 0
    """How many syncs pass first."""
    host: int = 0
    """The victim's."""
    trigger: int = 0
    """The rank whose steps, syncs and loads count."""
    downtime: float = 0
    """The seconds until a launcher or host comes back."""


class Plan(NamedTuple):
    faults: list[Fault]
    hosts: list[chaos_hosts.Host]
    hidden: str | None
    """A folder that only host 0 sees."""

    @classmethod
    def read(cls, folder: Path) -> "Plan":
        faults, hosts, hidden = json.loads((folder / PLAN_FILE).read_text())
        return cls([Fault(*e) for e in faults], [chaos_hosts.Host(*e) for e in hosts], hidden)


class Strike(NamedTuple):
    """Where a fault fired."""

    moment: str
    place: str


def fired(folder: Path) -> list[Strike]:
    return [Strike(*json.loads(path.read_text())) for path in sorted(folder.glob("fired-*"))]


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def note_start(folder: Path, name: str, host: int, pid: int) -> None:
    with (folder / STARTS_FILE).open("a") as file:
        file.write(json.dumps([name, host, pid]) + "\n")


def starts_in(folder: Path) -> list[tuple[str, int, int]]:
    """The name, host and id of each process so far."""
    return [tuple(json.loads(line)) for line in (folder / STARTS_FILE).read_text().splitlines()]


class Trap:
    def __init__(self, folder: Path, plan: Plan, number: int) -> None:
        self._folder, self._plan, self._fault = folder, plan, plan.faults[number]
        self._mark, self._is_last = folder / f"fired-{number:04}", number == len(plan.faults) - 1
        self._step, self._syncs = -1, 0
        self._lock = threading.Lock()  # a save writes on several threads

    def on_step(self, step: int) -> None:
        self._step = step
        if self._fault.point == "step" and step >= self._fault.step:
            self._fire("step", f"step {step}")

    def on_sync(self, descriptor: int) -> None:
        with self._lock:
            if self._fault.point == "sync" and self._step >= self._fault.step:
                self._syncs += 1
                if self._syncs > self._fault.syncs:
                    path = os.readlink(f"/proc/self/fd/{descriptor}")
                    self._fire(_kind_of_sync(path), f"sync of {Path(path).name}")

    def on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        is_wanted = self._fault.point == "load" and event == "open"
        if is_wanted and "/rows-" in str(arguments[0]) and "r" in str(arguments[1]):
            self._fire("load", "load")

    def _fire(self, moment: str, place: str) -> None:
        if self._mark.exists():
            return
        fault = self._fault
        latest = {name: pid for name, host, pid in starts_in(self._folder) if host == fault.host}
        victim = latest[LAUNCHER if fault.victim == HOST else fault.victim]
        assert is_running(victim), f"{fault} has no victim"
        draft = self._folder / "firing"
        draft.write_text(json.dumps(Strike(moment, place)))
        draft.replace(self._mark)
        if fault.victim == HOST:
            chaos_hosts.power_off(self._plan.hosts[fault.host])
        else:
            os.kill(victim, signal.SIGKILL)
        ranks = [pid for name, pid in latest.items() if name.startswith("rank")]
        while is_running(victim) or (not self._is_last and self._is_unnoticed(ranks)):
            time.sleep(0.01)

    def _is_unnoticed(self, ranks: list[int]) -> bool:
        """Steps need neither of these, so a short run could end before the plan's other faults."""
        from sparseloom.comm.job import joined_job

        if self._fault.victim == GROUP_SERVER:
            return (job := joined_job()) is not None and not job.member.client.failure
        return self._fault.victim == LAUNCHER and any(map(is_running, ranks))


def _kind_of_sync(path: str) -> str:
    if threading.current_thread().name == "sparseloom-save":
        return "background save"
    return "save" if "/checkpoints" in path else "writing of the results"


def arm(trap: Trap, is_trainer: bool) -> None:
    fsync = os.fsync

    def watched_fsync(descriptor: int) -> None:
        trap.on_sync(descriptor)
        fsync(descriptor)

    os.fsync = watched_fsync
    sys.addaudithook(trap.on_audit)
    if is_trainer:
        from sparseloom.cli.data.batches import BatchReader
        from sparseloom.cli.data.dataset import TRAIN

        rest_of_epoch = BatchReader.rest_of_epoch

        def watched_epoch(reader: BatchReader) -> Any:
            for batch in rest_of_epoch(reader):
                step = (reader.position.epoch - 1) * reader.steps + reader.position.step
                trap.on_step(step if reader._part == TRAIN else REFIT + step)
                yield batch

        BatchReader.rest_of_epoch = watched_epoch


def note_servers(folder: Path, host: int) -> None:
    from sparseloom.comm.group import discovery
    from sparseloom.comm.rpc.server_process import start_server
    from sparseloom.imperative.distributed import job_store

    def start_and_note(module: str, **options: Any) -> Any:
        server = start_server(module, **options)
        note_start(folder, GROUP_SERVER if "group" in module else TABLE_SERVER, host, server.pid)
        return server

    discovery.start_server = job_store.start_server = start_and_note


def arm_the_ranks() -> None:
    """`train --ranks` chooses its ranks' program itself."""
    from sparseloom.comm.launch import launcher

    run_ranks = launcher.run_ranks
    launcher.run_ranks = lambda program, *rest, **options: run_ranks(
        [__file__, *program], *rest, **options
    )


def main(program: list[str]) -> None:
    folder, host = Path(os.environ["CHAOS_FOLDER"]), int(os.environ["CHAOS_HOST"])
    plan, number, is_module = Plan.read(folder), len(fired(folder)), program[0] == "-m"
    is_launcher = "RANK" not in os.environ and ("run" in program or "--ranks=2" in program)
    rank, on_step = int(os.environ.get("RANK", 0)), None
    if is_launcher and plan.hosts:
        chaos_hosts.enter(plan.hosts[host], Path(plan.hidden) if host and plan.hidden else None)
    if forking := sys.modules.get("chaos_forking"):  # this process is a fork itself
        forking.fork_children()
    note_start(folder, LAUNCHER if is_launcher else f"rank {rank}", host, os.getpid())
    note_servers(folder, host)
    if is_launcher:
        arm_the_ranks()
    elif number < len(plan.faults) and rank == plan.faults[number].trigger:
        trap = Trap(folder, plan, number)
        arm(trap, is_trainer=is_module)
        on_step = trap.on_step
    sys.argv = program[is_module:]
    if is_module:
        sys.modules.pop(program[1], None)  # a forked rank has imported it
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program[0], {"on_step": on_step}, run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
