"""Kills ranks, servers, launchers and hosts at seeded moments, and compares the models to the bit.

Each run takes many kills in a row. It must recover by itself, unless the victim was a command's own
process or its whole host: then that command is repeated, on one host with --resume for the trainer.
The run that it is compared with is not interrupted, saves no checkpoints and has its tables in
memory. Linux only, and several hosts need root.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from chaos_faults import (
    GROUP_SERVER,
    HOST,
    LAUNCHER,
    PLAN_FILE,
    REFIT,
    TABLE_SERVER,
    Fault,
    Plan,
    Strike,
    fired,
    is_running,
    starts_in,
)
from chaos_hosts import Host, hosts_for, power_on

HERE = Path(__file__).absolute().parent
ROWS, BATCH_SIZE, EPOCHS, CHECKPOINT_EVERY = 1000, 16, 6, 10
STEPS = EPOCHS * (ROWS * 4 // 5) // BATCH_SIZE
# Two ranks' files, the rows, the manifest, the draft, the folder, and a removed version.
SYNCS_IN_A_SAVE, FEWEST_SYNCS_IN_A_SAVE = 7, 6
# The last checkpoint, the export, the model's other files and the run's record.
SYNCS_AT_THE_END = 18
# Longer than the others take to miss a host.
LONG_DOWNTIME = 9
LIMIT_SECONDS = 900

ONE_PROCESS, RANKS, LAUNCHED, SCRIPT = "train", "train --ranks 2", "run train", "run script"


class Way(NamedTuple):
    command: str
    hosts: int = 1
    ranks: int = 2
    """On each host."""
    shared: bool = True
    """Whether every host sees the checkpoints, or only host 0."""
    background: bool = True
    """The trainer always saves there."""
    disk: bool = False

    def __str__(self) -> str:
        words = [self.command]
        if self.hosts > 1:
            folder = "shared folder" if self.shared else "folder on host 0"
            words += [f"{self.hosts} hosts of {self.ranks}", folder]
        return ", ".join(words + ["plain saves"] * (not self.background) + ["on disk"] * self.disk)

    def untouched(self) -> "Way":
        return Way(self.command, self.hosts, self.ranks)


WAYS = [
    Way(RANKS),
    Way(SCRIPT, 2, 1),
    Way(LAUNCHED, 2, 1),
    Way(SCRIPT, 2, 1, shared=False),
    Way(SCRIPT, background=False),
    Way(LAUNCHED, 2, 1, shared=False),
    Way(SCRIPT, 3, 1),
    Way(ONE_PROCESS, 1, 1),
    Way(SCRIPT, 2, 2, background=False),
    Way(LAUNCHED),
]


class Outcome(NamedTuple):
    model: dict[str, Any]
    strikes: list[Strike]


def write_data(path: Path) -> Path:
    """So noisy that an early epoch is the best, and has to come back from its checkpoint."""
    rng = random.Random(0)
    pairs = [(rng.randrange(60), rng.randrange(200)) for _ in range(ROWS)]
    lines = [f"u{a},i{b},{int(rng.random() < 0.35 + 0.3 * (a % 2))}\n" for a, b in pairs]
    path.write_text("user,item,y\n" + "".join(lines))
    return path


def command_for(way: Way, plan: Plan, host: int, data: Path, out: Path) -> list[Any]:
    every = [f"--checkpoint-every={CHECKPOINT_EVERY}"] if plan.faults else []
    train = ["-m", "sparseloom", "train", data, "--label=y", f"--out={out}", f"--epochs={EPOCHS}"]
    train += [f"--batch-size={BATCH_SIZE}", "--shuffle-rows=300", *every]
    train += ["--table-memory=0.000005"] * way.disk  # some 20 rows of each table
    script = [HERE / "chaos_script.py", out, STEPS, *every]
    script += ["--background"] * way.background + ["--disk"] * way.disk
    run = ["-m", "sparseloom", "run", f"-n{way.ranks}", f"--max-restarts={len(plan.faults)}"]
    if plan.hosts:
        run += [f"--nnodes={way.hosts}", f"--node-rank={host}"]
        run += [f"--master-addr={plan.hosts[0].ip}"]
    return {
        ONE_PROCESS: train,
        RANKS: [*train, "--ranks=2"],
        LAUNCHED: [*run, *train],
        SCRIPT: [*run, *script],
    }[way.command]


def faults_for(way: Way, kills: int, rng: random.Random) -> list[Fault]:
    """One in each stretch of the run, and the last while the run ends."""
    stretch, faults = (STEPS - 3 * CHECKPOINT_EVERY) // max(kills - 1, 1), []
    for number in range(kills):
        is_last = number == kills - 1
        # By then the ranks and launchers of other hosts may have ended.
        host = 0 if is_last else rng.randrange(way.hosts)
        ranks = range(host * way.ranks, host * way.ranks + (1 if is_last else way.ranks))
        victims = [f"rank {rank}" for rank in ranks]
        if way.command != ONE_PROCESS:
            victims += [TABLE_SERVER, LAUNCHER, *[GROUP_SERVER] * (host == 0)]
            victims += [HOST] * (way.hosts > 1)
        step = number * stretch + rng.randint(stretch // 2, stretch)
        point = rng.choices(["step", "sync", "load"], [2, 6, 2])[0]
        if point == "load" and (number < 2 or faults[-1].point == "load"):
            point = "step"
        # Where the folder is shared, each host's first rank writes and reads one file of rows.
        trigger = way.ranks * rng.randrange(way.hosts) if way.shared else 0
        syncs = 0 if trigger else rng.randrange(SYNCS_IN_A_SAVE)
        if is_last:
            step, point, trigger = STEPS, "sync", 0
            is_script = way.command == SCRIPT
            syncs = rng.randrange(FEWEST_SYNCS_IN_A_SAVE if is_script else SYNCS_AT_THE_END)
            if not is_script:  # early in the refit, or at the end of its first epoch
                step = REFIT + (ROWS // BATCH_SIZE if syncs % 2 else 2 * syncs + 1)
        downtime = rng.choice([0, LONG_DOWNTIME]) if way.hosts > 1 else 0
        faults.append(Fault(rng.choice(victims), step, point, syncs, host, trigger, downtime))
    return faults


def survive(way: Way, faults: Sequence[Fault], data: Path, folder: Path) -> Outcome:
    """Runs to the end through all the faults."""
    out = folder / "disk" / "out"
    out.parent.mkdir(parents=True)
    with hosts_for(way.hosts) as hosts:
        plan = Plan(list(faults), hosts, None if way.shared else str(out.parent))
        (folder / PLAN_FILE).write_text(json.dumps(plan))
        try:
            supervise(way, plan, data, out, folder)
            require_no_orphans(folder, hosts)
            strikes = require_every_kill(folder, faults)
        except AssertionError as error:
            logs = (
                f"{log.name}:\n{log.read_text()[-2500:]}" for log in sorted(folder.glob("log*"))
            )
            raise AssertionError("\n".join([str(error), *logs])) from None
    return Outcome(model_in(out), strikes)


def supervise(way: Way, plan: Plan, data: Path, out: Path, folder: Path) -> None:
    """Does what a cluster's scheduler would: runs a host's command again if it was killed."""

    def start(host: int, is_repeat: bool) -> subprocess.Popen:
        command = [HERE / "chaos_faults.py", *command_for(way, plan, host, data, out)]
        command += ["--resume"] * (is_repeat and way.hosts == 1 and way.command != SCRIPT)
        variables = {"CHAOS_FOLDER": str(folder), "CHAOS_HOST": str(host), "TMPDIR": str(folder)}
        variables |= {"SPARSELOOM_TOKEN": "chaos"} if plan.hosts else {}
        with (folder / f"log-{host}").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, *map(str, command)],
                env=os.environ | variables,
                stdout=log,
                stderr=log,
            )
        started.callback(process.wait)
        started.callback(process.kill)
        return process

    def kills_the_command(fault: Fault) -> bool:
        return fault.victim in (LAUNCHER, HOST) or way.command == ONE_PROCESS

    deadline, repeats = time.monotonic() + LIMIT_SECONDS, 0
    with ExitStack() as started:
        running = {host: start(host, False) for host in range(way.hosts)}
        while running:
            assert time.monotonic() < deadline, f"no end within {LIMIT_SECONDS} s"
            time.sleep(0.05)
            for host, process in list(running.items()):
                if (status := process.poll()) == 0:
                    del running[host]
                elif status is not None:
                    due = list(filter(kills_the_command, plan.faults[: len(fired(folder))]))
                    is_due = len(due) == repeats + 1 and due[-1].host == host
                    assert is_due and status == -signal.SIGKILL, f"host {host} ended with {status}"
                    repeats += 1
                    time.sleep(due[-1].downtime)
                    if due[-1].victim == HOST:
                        require_no_orphans(None, [plan.hosts[host]])
                        power_on(plan.hosts[host])
                    elif way.hosts == 1:
                        require_no_orphans(folder, [])
                    running[host] = start(host, True)
    assert repeats == sum(map(kills_the_command, plan.faults)), "a command outlived its kill"


def require_no_orphans(folder: Path | None, hosts: Sequence[Host]) -> None:
    """Of the processes that were noted in `folder`, or are on these hosts."""
    deadline, noted = time.monotonic() + 60, starts_in(folder) if folder else []
    while left := [e for e in noted if is_running(e[2])] + [
        p for e in hosts for p in e.processes()
    ]:
        assert time.monotonic() < deadline, f"{left} have outlived their job"
        time.sleep(0.05)


def require_every_kill(folder: Path, faults: Sequence[Fault]) -> list[Strike]:
    strikes = fired(folder)
    assert len(strikes) == len(faults), f"{faults[len(strikes)]} did not fire"
    # Only the last kill can come too late to matter.
    restarts = sum(name == "rank 0" for name, _, _ in starts_in(folder)) - 1
    assert len(faults) - 1 <= restarts <= len(faults), f"{restarts} restarts"
    assert not any("frame #" in log.read_text() for log in folder.glob("log*")), "C++ stack frames"
    return strikes


def model_in(out: Path) -> dict[str, Any]:
    """The bytes of all rows and weights, and the trainer's scores in each epoch."""
    if (script_weights := out / "weights.safetensors").exists():
        return {"weights": script_weights.read_bytes()}
    (export,) = out.glob("export-*")
    assert not list(out.glob("checkpoints-*")), "a finished run has left its checkpoints"
    epochs = json.loads((out / "metrics.json").read_text())["epochs"]
    return {
        "scores": [{**epoch, "train_seconds": None} for epoch in epochs],
        **{path.name: path.read_bytes() for path in export.iterdir()},
    }


def victim_of(way: Way, fault: Fault) -> str:
    if fault.victim == HOST:
        return f"host {fault.host}"
    return fault.victim + f" of host {fault.host}" * (way.hosts > 1)


def print_counts(kills: Sequence[tuple[Way, Fault, Strike]]) -> None:
    def where(way: Way, is_first: bool) -> str:
        return "" if way.hosts == 1 else ", host 0" if is_first else ", another host"

    def folder(way: Way) -> str:
        return "one host" if way.hosts == 1 else "shared" if way.shared else "only on host 0"

    kinds = {
        "victim": [f.victim.rstrip("0123456789 ") + where(w, f.host == 0) for w, f, _ in kills],
        "moment": [s.moment + where(w, f.trigger == 0) for w, f, s in kills],
        "folder": [folder(way) for way, _, _ in kills],
        "tables": ["on disk" if way.disk else "in memory" for way, _, _ in kills],
    }
    for title, names in kinds.items():
        print(f"\nby {title}")
        for name, count in sorted(Counter(names).items()):
            print(f"{count:6}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2 * len(WAYS))
    parser.add_argument("--kills", type=int, default=10, choices=range(1, 11), help="in each run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="+", metavar="RUN", help="leave out the others")
    parser.add_argument("--one-host", action="store_true", help="leave out runs that need root")
    parser.add_argument("--parallel", type=int, default=1, help="runs at a time")
    parser.add_argument("--fork", action="store_true", help="import once, and fork all processes")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    rng, began = random.Random(options.seed), time.monotonic()
    runs = {}
    for number in range(options.runs):
        turn, place = divmod(number, len(WAYS))
        way = WAYS[place]._replace(disk=(turn + place) % 2 == 1)
        faults = faults_for(way, options.kills, rng)
        if number in (options.only or [number]) and not (options.one_host and way.hosts > 1):
            runs[number] = way, faults
    if os.geteuid() and any(way.hosts > 1 for way, _ in runs.values()):
        parser.error("several hosts need root; or pass --one-host")
    if options.fork:
        import chaos_forking

        chaos_forking.preload()
        chaos_forking.fork_children()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(options.parallel) as pool:
        scratch = Path(name)
        data = write_data(scratch / "data.csv")
        references = dict.fromkeys(way.untouched() for way, _ in runs.values())
        untouched = {
            way: pool.submit(survive, way, [], data, scratch / f"untouched-{number}")
            for number, way in enumerate(references)
        }

        def check(number: int) -> list[tuple[Way, Fault, Strike]]:
            way, faults = runs[number]
            try:
                model, strikes = survive(way, faults, data, scratch / str(number))
                assert model == untouched[way.untouched()].result().model, "the model DIFFERS"
            except AssertionError as error:
                print(f"run {number}, {way}: FAILED with {faults}: {error}", flush=True)
                return []
            kills = [(way, *each) for each in zip(faults, strikes, strict=True)]
            told = (f"{victim_of(way, fault)} at {strike.place}" for _, fault, strike in kills)
            print(f"run {number}, {way}: identical after {'; '.join(told)}", flush=True)
            return kills

        # The longest first, so that none is left to run alone.
        order = sorted(runs, key=lambda number: -runs[number][0].hosts)
        passed = list(filter(None, pool.map(check, order)))
    kills = [kill for run in passed for kill in run]
    print_counts(kills)
    print(
        f"\n{len(passed)} of {len(runs)} runs ended identical, after {len(kills)} kills, in "
        f"{(time.monotonic() - began) / 60:.1f} minutes"
    )
    sys.exit(len(passed) != len(runs))


if __name__ == "__main__":
    main()
