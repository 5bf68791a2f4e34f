"""The statistics of a shard's tables, as metrics."""

from collections.abc import Iterable, Iterator

from ...comm.metrics import Metric, counter, gauge
from .directory import Entry

# By their keys in `stats()`.
_OF_EVERY_TABLE = {
    "rows": (gauge, "Rows on this shard."),
    "bytes": (gauge, "Memory of rows, optimizer state and index."),
    "steps": (gauge, "Steps taken. A load sets it to the checkpoint's."),
    "absent_ids": (counter, "Distinct ids that steps found without a row."),
    "admissions": (counter, "Rows that steps have made."),
    "evictions": (counter, "Rows that max_rows has pushed out."),
}
_OF_THE_DISK_TIER = {
    "rows_in_memory": (gauge, "Rows of a table on disk that are in memory."),
    "rows_on_disk": (gauge, "Rows that are only on disk."),
    "bytes": (gauge, "Size of the table's files."),
    "hits": (counter, "Rows that were in memory when they were needed."),
    "misses": (counter, "Rows that a call had to read from disk."),
    "prefetched": (counter, "Rows that were read ahead of their use."),
}


def table_metrics(entries: Iterable[Entry]) -> Iterator[Metric]:
    tables = {(entry.table.name, str(entry.number)): entry.table.stats() for entry in entries}
    tiers = {labels: stats["disk"] for labels, stats in tables.items() if "disk" in stats}
    for prefix, metrics, parts in (
        ("table", _OF_EVERY_TABLE, tables),
        ("disk", _OF_THE_DISK_TIER, tiers),
    ):
        for key, (make, meaning) in metrics.items():
            values = {labels: stats[key] for labels, stats in parts.items()}
            yield make(f"{prefix}_{key}", meaning, values, "table", "number")
