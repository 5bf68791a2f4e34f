"""`sparseloom inspect` for checkpoints and servers' snapshots: verify them, then describe them."""

import json
from pathlib import Path
from typing import Any

import msgspec
from rich.filesize import decimal
from rich.table import Table

from ...core.errors import CheckpointError, InvalidArgumentError
from ...core.text import printable
from ...core.urls import Url
from ...store.checkpoints.history import is_version, versions_in, versions_to_read
from ...store.checkpoints.manifest import MANIFEST_FILE, damaged
from ...store.checkpoints.reading import Checkpoint
from ...store.server.snapshot_notes import notes_of
from ..terminal import new_console, new_table

_LONGEST_EXTRA = 500

Facts = dict[str, Any]


class _ModelNotes(msgspec.Struct):
    ranks: int
    optimizers: list[str]
    extra: str


def find_checkpoints(folder: Path | Url) -> Path | Url | None:
    """The folder itself if it is a version or holds some, or else its one subfolder that does."""
    if is_version(folder) or versions_in(folder):
        return folder
    if isinstance(folder, Url):
        return None
    inside = sorted(
        {path.parent for path in folder.glob("[!.]*/checkpoint-*/") if is_version(path)}
    )
    if len(inside) > 1:
        raise InvalidArgumentError(
            f"{len(inside)} folders in {folder} hold checkpoints; name one, such as {inside[0]}"
        )
    return inside[0] if inside else None


def inspect_checkpoints(path: Path | Url, as_json: bool) -> None:
    """Damage is raised after the description, which tells what is still intact."""
    with versions_to_read(path) as versions:
        facts = {"path": str(path), **_verify_all(versions)}
    if as_json:
        print(json.dumps(facts, indent=2, allow_nan=False))
    else:
        _show(facts)
    if errors := [each["error"] for each in facts["versions"] if each["error"]]:
        raise CheckpointError(errors[-1])


def _verify_all(paths: list[Path | Url]) -> Facts:
    versions: list[Facts] = []
    newest_intact: Facts = {}
    verified_rows: set[str] = set()
    for path in reversed(paths):
        version = {"name": path.name, **dict.fromkeys(("created", "base", "bytes", "error"))}
        versions.insert(0, version)
        try:
            checkpoint = Checkpoint(path)
            manifest = checkpoint.manifest
            version.update(
                name=manifest.name,
                created=manifest.created,
                base=manifest.base and manifest.base.name,
                bytes=sum(file.bytes for file in manifest.files.values()),
            )
            if checkpoint.newest.checksum in verified_rows:
                for name in manifest.files.keys() - checkpoint.newest.row_files:
                    checkpoint.read(name)
            else:
                checkpoint.verify()
                verified_rows.update(each.checksum for each in checkpoint.chain)
            described = _describe(checkpoint)
            newest_intact = newest_intact or described
        except CheckpointError as error:
            version["error"] = str(error)
    return {**newest_intact, "versions": versions}


def _describe(checkpoint: Checkpoint) -> Facts:
    manifest = checkpoint.manifest
    is_server = manifest.notes.get("kind") == "server"
    return {
        "name": manifest.name,
        "chain": [version.manifest.name for version in checkpoint.chain],
        **(_server_facts(checkpoint) if is_server else _model_facts(checkpoint)),
        "tables": {key: msgspec.to_builtins(each.facts) for key, each in manifest.tables.items()},
    }


def _server_facts(checkpoint: Checkpoint) -> Facts:
    notes = notes_of(checkpoint)
    places = (each.placement.partition(" in ")[0] for each in notes.tables.values())
    return {"kind": "server", "identity": notes.identity, "shard": next(places, None)}


def _model_facts(checkpoint: Checkpoint) -> Facts:
    try:
        notes = msgspec.convert(checkpoint.manifest.notes, _ModelNotes)
        # JSON has no NaN or infinity, so they become strings.
        extra = json.loads(notes.extra, parse_constant=lambda word: repr(float(word)))
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise damaged(checkpoint.path / MANIFEST_FILE, f"its notes are wrong ({error})") from error
    return {"kind": "model", "ranks": notes.ranks, "optimizers": notes.optimizers, "extra": extra}


def _show(facts: Facts) -> None:
    console = new_console()
    if "name" in facts:
        for name, fact in _summary(facts).items():
            if fact is not None:
                console.print(f"{name:<12}{printable(str(fact))}", soft_wrap=True)
        console.print(_tables(facts["tables"]) if facts["tables"] else "No tables.")
    console.print(_versions(facts["versions"]))


def _summary(facts: Facts) -> Facts:
    summary = {
        "Snapshot" if facts["kind"] == "server" else "Checkpoint": facts["name"],
        "Path": facts["path"],
        "Chain": " + ".join(facts["chain"]),
    }
    if facts["kind"] == "server":
        return {**summary, "Server": facts["identity"], "Shard": facts["shard"]}
    extra = json.dumps(facts["extra"], ensure_ascii=False)
    if len(extra) > _LONGEST_EXTRA:
        extra = f"{extra[:_LONGEST_EXTRA]}... (--json has all of it)"
    optimizers = ", ".join(facts["optimizers"]) or "none"
    return {**summary, "Ranks": facts["ranks"], "Optimizers": optimizers, "Extra": extra}


def _tables(tables: dict[str, Facts]) -> Table:
    shown = new_table(["table", "optimizer", "dtype"], ["dim", "steps", "rows"])
    for key, table in tables.items():
        options = (str(table["options"].get(name)) for name in ("optimizer", "dtype", "dim"))
        shown.add_row(*map(printable, (key, *options)), f"{table['steps']:,}", f"{table['rows']:,}")
    return shown


def _versions(versions: list[Facts]) -> Table:
    shown = new_table(["version", "saved (UTC)", "holds", "state"], ["size"])
    for each in versions:
        is_read = each["created"] is not None
        shown.add_row(
            printable(each["name"]),
            printable(each["created"][:19].replace("T", " ")) if is_read else "-",
            ("changes" if each["base"] else "all rows") if is_read else "-",
            "unusable" if each["error"] else "verified",
            decimal(each["bytes"]) if is_read else "-",
        )
    return shown
