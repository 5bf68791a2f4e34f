"""Writes an export's next version: a base with all rows, or a delta with those that changed."""

import tempfile
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import msgspec

from ....core.urls import Url
from ....graph.graph import Graph
from ....store.backend import TableBackend
from ....store.mapped.layer import build_index
from ....store.transfer.copier import KnownMarks, Marks, copy_out
from ....store.transfer.sorted_rows import ChangesUnknownError, SortedRows
from .folder import Export, sizes_and_times
from .manifest import Manifest, chain_suffix
from .publishing import adding_files, exporting_to, replacing_folder
from .tables import write_arrays, write_table
from .uploading import uploading

Tables = Mapping[str, TableBackend]  # by their keys in the graph

_MOST_DELTAS = 128
_exported_marks = KnownMarks()


def write_version(
    folder: Path | Url,
    manifest: Manifest,
    graph: Graph,
    tables: Tables,
    dtype: str | None,
    incremental: bool,
) -> None:
    """`manifest` has the layouts and the tables' names."""
    with exporting_to(folder, incremental) as export:
        earlier = export.manifest if export else None
        known, marks = earlier and _identity(folder, earlier, dtype), None
        if incremental and earlier and _can_extend(earlier, manifest):
            since = _exported_marks.of(tables, known)
            with suppress(ChangesUnknownError):
                if since and len(since) == len(tables):
                    manifest, marks = _add_delta(
                        folder, earlier, manifest, graph, tables, since, dtype
                    )
        if marks is None:
            with new_base(folder, export, manifest, incremental) as (target, suffix):
                manifest.graph = f"graph{suffix}.msgpack"
                graph.save(target / manifest.graph)
                marks = _write_base(target, manifest, suffix, tables, dtype)
        _exported_marks.forget(known)
        if identity := _identity(folder, manifest, dtype):
            for key, table in tables.items():
                _exported_marks.remember(table, key, identity, marks[key])


@contextmanager
def new_base(
    folder: Path | Url, earlier: Export | None, manifest: Manifest, incremental: bool
) -> Iterator[tuple[Path, str]]:
    """Yield where to write its files, and their names' suffix. Then publish them."""
    manifest.number = earlier.manifest.number + 1 if earlier else 1
    if isinstance(folder, Path) and not incremental:
        with replacing_folder(folder, manifest) as draft:
            yield draft, ""
        return
    manifest.retired = list(earlier.manifest.files) if earlier else []
    suffix = chain_suffix(manifest.number)
    with _adding(folder, manifest, suffix) as target:
        yield target, suffix


def _adding(folder: Path | Url, manifest: Manifest, suffix: str) -> AbstractContextManager[Path]:
    if isinstance(folder, Url):
        return uploading(folder, manifest)
    return adding_files(folder, manifest, suffix)


def _identity(folder: Path | Url, manifest: Manifest, dtype: str | None) -> Hashable:
    """It changes if a file is lost or touched, so that a damaged chain ends with a new base."""
    try:
        found = sizes_and_times(folder, manifest.files)
    except OSError:
        return None
    return dtype, tuple(manifest.files.values()), tuple(found.values())


def _can_extend(earlier: Manifest, manifest: Manifest) -> bool:
    def size(names: list[str]) -> int:
        return sum(earlier.files[name].bytes for name in names if name in earlier.files)

    return (
        [msgspec.structs.replace(each, file="") for each in earlier.tables] == manifest.tables
        and len(earlier.deltas) < _MOST_DELTAS
        and 2 * size(earlier.deltas) < size(earlier.base_files)
    )


@contextmanager
def copied_rows(
    tables: Tables, folder: Path, since: Mapping[str, Marks] | None = None
) -> Iterator[tuple[SortedRows, dict[str, Marks]]]:
    """The rows of one step, whoever trains the tables meanwhile. They wait in `folder`."""
    with tempfile.TemporaryFile(dir=folder) as scratch:
        rows = SortedRows(
            scratch,
            [key for key, e in tables.items() if e.is_tiered],
            only_changes=since is not None,
        )
        copies = copy_out(tables, rows, since, weights_only=True)
        yield rows, {key: each.marks for key, each in copies.items()}


def _write_base(
    folder: Path, manifest: Manifest, suffix: str, tables: Tables, dtype: str | None
) -> dict[str, Marks]:
    indexes = {}
    with copied_rows(tables, folder) as (rows, marks):
        for number, entry in enumerate(manifest.tables):
            entry.file, options = f"table-{number}{suffix}.safetensors", rows.options[entry.key]
            stream = rows.stream(entry.key)
            write_table(folder / entry.file, options, stream, dtype)
            indexes[str(number)] = build_index(stream.ids)
            del stream
    manifest.index = f"index{suffix}.safetensors"
    write_arrays(folder / manifest.index, indexes, {})
    return marks


def _add_delta(
    folder: Path | Url,
    earlier: Manifest,
    wanted: Manifest,
    graph: Graph,
    tables: Tables,
    since: Mapping[str, Marks],
    dtype: str | None,
) -> tuple[Manifest, dict[str, Marks]]:
    suffix = chain_suffix(earlier.number + 1)
    manifest = msgspec.structs.replace(
        wanted,
        number=earlier.number + 1,
        tables=earlier.tables,
        files={name: each for name, each in earlier.files.items() if name != earlier.graph},
        graph=f"graph{suffix}.msgpack",
        index=earlier.index,
        deltas=[*earlier.deltas, f"delta{suffix}.safetensors"],
        retired=[*(e for e in earlier.retired if not e.startswith("graph")), earlier.graph],
    )
    with _adding(folder, manifest, suffix) as target:
        graph.save(target / manifest.graph)
        with copied_rows(tables, target, since) as (rows, marks):
            streams = {f"{n}/": rows.stream(each.key) for n, each in enumerate(manifest.tables)}
            changed = {name: e for name, e in streams.items() if len(e.ids) or len(e.erased)}
            write_arrays(target / manifest.deltas[-1], {}, changed, dtype)
    return manifest, marks
