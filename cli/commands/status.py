"""`sparseloom status`: what a table server holds and does, or several shards together."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from ...comm.hosts import parse_address
from ...comm.rpc.connection import Connection
from ...comm.rpc.wire import Fields
from ...core.errors import InvalidArgumentError, SparseloomError
from ...core.text import printable
from ..terminal import new_console, new_table, note

_CONNECT_SECONDS = 4.0
# The answer waits for each table's lock, which a large update holds for a while.
_ANSWER_SECONDS = 60.0
_ASKED_AT_ONCE = 64
_SUMMED = ("rows", "bytes", "absent_ids", "admissions", "evictions")


def show_status(addresses: Sequence[str], as_json: bool) -> None:
    """Of several shards it shows those that answer, and then raises for the others."""
    if len(addresses) == 1:
        _, status = _ask(addresses[0])
        if as_json:
            print(json.dumps(status, indent=2))
        else:
            _show_server(new_console(), status)
        return
    shards = _ask_all(addresses)
    totals = _totals([shard for shard in shards if "error" not in shard])
    if as_json:
        print(json.dumps({"totals": totals, "shards": shards}, indent=2))
    else:
        _show_shards(new_console(), shards, totals)
    wanted = max(int((shard.get("shard") or "0").split()[-1]) for shard in shards)
    if wanted > len(shards):
        note(f"the tables have {wanted} shards, and the totals cover only those that you listed")
    if errors := [f"{shard['address']}: {shard['error']}" for shard in shards if "error" in shard]:
        heading = f"the totals lack {len(errors)} of {len(shards)} servers"
        raise SparseloomError("\n  ".join([heading, *errors]))


def _ask(address: str) -> tuple[bytes, Fields]:
    """The server's instance, and its status."""
    with Connection(address, None, "table", _CONNECT_SECONDS) as server:
        return server.instance, server.request("status", timeout=_ANSWER_SECONDS)[0]


def _ask_all(addresses: Sequence[str]) -> list[Fields]:
    for address in addresses:
        parse_address(address)
    with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
        answers = [pool.submit(_ask, address) for address in addresses]
    shards: list[Fields] = []
    seen: dict[bytes, str] = {}
    for address, answer in zip(addresses, answers, strict=True):
        try:
            instance, status = answer.result()
        except SparseloomError as error:
            shards.append({"address": address, "error": str(error)})
            continue
        if instance in seen:
            raise InvalidArgumentError(
                f"{seen[instance]} and {address} are the same server, whose rows would count "
                "twice; list each shard once"
            )
        seen[instance] = address
        shards.append(status)
    return shards


def _totals(shards: Sequence[Fields]) -> Fields:
    parts: dict[str, list[Fields]] = {}
    for shard in shards:
        for table in shard["tables"]:
            parts.setdefault(table["uid"], []).append(table)  # modules' tables may share a name
    return {
        "servers": len(shards),
        "memory_bytes": sum(shard["memory_bytes"] or 0 for shard in shards),
        "tables": [_whole_table(each) for each in parts.values()],
    }


def _whole_table(parts: Sequence[Fields]) -> Fields:
    sums = {key: sum(part[key] for part in parts) for key in _SUMMED}
    whole = {**parts[0], **sums, "steps": min(part["steps"] for part in parts)}
    if "disk" in whole:
        disk = {key: sum(part["disk"][key] for part in parts) for key in whole["disk"]}
        disk["hit_rate"] = 1 - disk["misses"] / max(disk["hits"] + disk["misses"], 1)
        whole["disk"] = disk
    return whole


def _show_server(console: Console, status: Fields) -> None:
    console.print(_summary(status), soft_wrap=True)
    _show_tables(console, status["tables"])
    console.print(_sessions(status["sessions"]) if status["sessions"] else "No commit sessions.")
    console.print(_requests(status["requests"]) if status["requests"] else "No requests yet.")


def _show_shards(console: Console, shards: Sequence[Fields], totals: Fields) -> None:
    """The totals come last, where a terminal leaves them in view."""
    for shard in shards:
        if "error" not in shard:
            _show_server(console, shard)
            console.print()
    console.print(f"Totals of {totals['servers']} of {len(shards)} servers")
    console.print(_servers(shards))
    if totals["servers"]:
        _show_tables(console, totals["tables"])


def _show_tables(console: Console, tables: Sequence[Fields]) -> None:
    console.print(_tables(tables) if tables else "No tables.")
    if on_disk := [table for table in tables if "disk" in table]:
        console.print(_tiers(on_disk))


def _servers(shards: Sequence[Fields]) -> Table:
    shown = new_table(["server", "shard"], ["clients", "open steps", "rows", "resident"])
    for shard in shards:
        if "error" in shard:
            shown.add_row(shard["address"], "no answer")
            continue
        open_steps = sum(session["open_step"] is not None for session in shard["sessions"])
        counts = shard["clients"], open_steps, sum(table["rows"] for table in shard["tables"])
        memory = decimal(shard["memory_bytes"]) if shard["memory_bytes"] else "-"
        shown.add_row(shard["address"], shard["shard"] or "-", *(f"{n:,}" for n in counts), memory)
    return shown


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
