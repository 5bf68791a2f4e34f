"""`sparseloom status`: what a table server holds and does."""

import json
from collections.abc import Sequence
from datetime import timedelta

from rich.filesize import decimal
from rich.table import Table

from ...comm.rpc.connection import Connection
from ...comm.rpc.wire import Fields
from ...core.text import printable
from ..terminal import new_console, new_table

_CONNECT_SECONDS = 4.0
# The answer waits for each table's lock, which a large update holds for a while.
_ANSWER_SECONDS = 60.0


def show_status(address: str, as_json: bool) -> None:
    with Connection(address, None, "table", _CONNECT_SECONDS) as server:
        status, _ = server.request("status", timeout=_ANSWER_SECONDS)
    if as_json:
        print(json.dumps(status, indent=2))
        return
    console = new_console()
    console.print(_summary(status), soft_wrap=True)
    console.print(_tables(status["tables"]) if status["tables"] else "No tables.")
    if on_disk := [table for table in status["tables"] if "disk" in table]:
        console.print(_tiers(on_disk))
    console.print(_sessions(status["sessions"]) if status["sessions"] else "No commit sessions.")
    console.print(_requests(status["requests"]) if status["requests"] else "No requests yet.")


def _summary(status: Fields) -> str:
    facts = {
        "Table server": status["address"],
        "Shard": status["shard"],
        "Up for": timedelta(seconds=round(status["uptime_seconds"])),
        "Memory": status["memory_bytes"] and f"{decimal(status['memory_bytes'])} resident",
        "Clients": f"{status['clients']:,} (shared-memory slots in use: {status['slots']:,})",
    }
    if snapshots := status["snapshots"]:
        unsaved = snapshots["unsaved_seconds"]
        state = "up to date" if unsaved is None else f"changes of the last {unsaved:,.0f} s unsaved"
        facts["Snapshots"] = f"every {snapshots['every_seconds']:g} s in {snapshots['folder']}"
        facts["Newest"] = f"{snapshots['newest']} ({state})"
        facts["Failing"] = snapshots["error"]
    return "\n".join(f"{name:<14}{fact}" for name, fact in facts.items() if fact is not None)


def _tables(tables: Sequence[Fields]) -> Table:
    shown = new_table(["table", "optimizer"], right_aligned=["dim", "steps", "rows", "memory"])
    for table in sorted(tables, key=lambda table: table["name"]):
        counts = (f"{table[key]:,}" for key in ("dim", "steps", "rows"))
        shown.add_row(table["name"], table["optimizer"], *counts, decimal(table["bytes"]))
    shown.add_section()
    rows, size = (sum(table[key] for table in tables) for key in ("rows", "bytes"))
    shown.add_row("all", "", "", "", f"{rows:,}", decimal(size))
    return shown


def _tiers(tables: Sequence[Fields]) -> Table:
    shown = new_table(["table"], ["rows in memory", "rows on disk", "hit rate", "disk"])
    for table in sorted(tables, key=lambda table: table["name"]):
        disk = table["disk"]
        counts = (f"{disk[key]:,}" for key in ("rows_in_memory", "rows_on_disk"))
        shown.add_row(table["name"], *counts, f"{disk['hit_rate']:.1%}", decimal(disk["bytes"]))
    return shown


def _sessions(sessions: Sequence[Fields]) -> Table:
    shown = new_table(["session"], ["ranks", "committed", "open step", "waits for ranks"])
    for session in sessions:
        shown.add_row(
            printable(session["session"]),
            f"{session['world']:,}",
            f"{session['committed']:,}",
            "-" if session["open_step"] is None else f"{session['open_step']:,}",
            ", ".join(map(str, session["waiting_for"])) or "-",
        )
    return shown


def _requests(requests: Fields) -> Table:
    shown = new_table(["request"], ["count", "per second", "median ms", "p99 ms"])
    shown.caption = "Rates: last 10 s. Handling times: last 1,024 of each."
    for name, op in requests.items():
        times = (f"{op[key]:,.3f}" for key in ("median_ms", "p99_ms"))
        shown.add_row(name, f"{op['count']:,}", f"{op['per_second']:,.1f}", *times)
    return shown
