"""`sparseloom inspect` for an export: its base, and the deltas that lead to its version."""

import datetime
from typing import Any

from rich.filesize import decimal

from ...core.text import printable
from ...imperative.export.files.folder import Export, sizes_and_times
from ...imperative.export.files.manifest import unreadable
from ...imperative.export.files.tables import count_changes, describe_table
from ..terminal import new_console, new_table

Facts = dict[str, Any]


def describe_export(export: Export, verify: bool) -> Facts:
    """It checks what a mapped load would, or with `verify` every byte."""
    manifest = export.manifest
    for name in sorted(manifest.files, key=lambda name: name != manifest.graph):
        if verify:
            export.map(name, verify=True)
        else:
            export.outline(name)
    tables = {entry.name: describe_table(export, entry.file) for entry in manifest.tables}
    base = manifest.base_files or list(manifest.files)
    rows = sum(each["rows"] for each in tables.values())
    chain: list[Facts] = [{"rows": rows, "erased": 0, "files": base}]
    chain += [{**count_changes(export, name), "files": [name]} for name in manifest.deltas]
    try:
        stats = sizes_and_times(export.folder, [name for link in chain for name in link["files"]])
    except OSError as error:
        raise unreadable(export.folder, error, "try again") from error
    for number, link in enumerate(chain, manifest.number - len(manifest.deltas)):
        written = max(stats[name][1] for name in link["files"])
        link.update(
            version=number,
            written=datetime.datetime.fromtimestamp(written, datetime.UTC).isoformat(
                "T", "seconds"
            ),
            bytes=sum(manifest.files[name].bytes for name in link["files"]),
        )
    return {"version": manifest.number, "verified": verify, "tables": tables, "chain": chain}


def show_export(facts: Facts) -> None:
    console = new_console()
    checked = "every byte" if facts["verified"] else "sizes and headers; --verify reads every byte"
    console.print(f"\n{'Export':<11}version {facts['version']}\n{'Checked':<11}{checked}")
    tables = new_table(["table", "stored as"], ["dim", "rows in the base"])
    for name, table in facts["tables"].items():
        tables.add_row(printable(name), table["dtype"], str(table["dim"]), f"{table['rows']:,}")
    chain = new_table(["version", "written (UTC)", "holds"], ["rows", "erased", "size"])
    for place, link in enumerate(facts["chain"]):
        chain.add_row(
            str(link["version"]),
            link["written"][:19].replace("T", " "),
            "changes" if place else "all rows",
            f"{link['rows']:,}",
            f"{link['erased']:,}",
            decimal(link["bytes"]),
        )
    console.print(*([tables] if facts["tables"] else []), chain)
