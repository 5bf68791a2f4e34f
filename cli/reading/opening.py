"""Opens the files that a command names, whatever their kind."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ...core.errors import InvalidArgumentError
from ..choices import FileFormat
from .column_names import CRITEO_CATEGORICAL, CRITEO_NUMERIC, LABEL, find, is_positional
from .file import EmptyFileError
from .formats.delimited import DelimitedFile, open_delimited
from .formats.json_lines import JsonLinesFile, is_json_lines, open_json_lines
from .formats.parquet import SIGNATURE, ParquetFile, open_parquet
from .formats.sparse_rows import ANY_INDEX, SparseFile, open_sparse, sparse_format
from .formats.text_file import Head, read_head
from .formats.unread import refuse_lookalike
from .options import ReadOptions
from .streams import files_in, open_bytes, partition_of, reading, spool

AnyFile = DelimitedFile | ParquetFile | JsonLinesFile | SparseFile


def open_files(
    paths: Sequence[Path], expected: Collection[str], options: ReadOptions, scratch: Path
) -> list[AnyFile]:
    """`expected` names help to tell a header from data. Pipes are copied into `scratch`.

    Exports in many parts often have empty ones, which are passed over.
    """
    if options.file_format is FileFormat.CRITEO:
        expected = [LABEL, *CRITEO_NUMERIC, *CRITEO_CATEGORICAL]
    files: list[AnyFile] = []
    empty = InvalidArgumentError(f"{paths[0]} holds no files")
    for path in files_in(paths):
        try:
            with reading(str(path)):
                file = _open(path, expected, options, scratch)
        except EmptyFileError as error:
            empty = error
            continue
        partition = partition_of(path)
        file.constants = {k: v for k, v in partition.items() if find(k, file.columns) is None}
        files.append(file)
    if not files:
        raise empty
    if options.names and not any(isinstance(file, DelimitedFile) for file in files):
        raise InvalidArgumentError(
            f"--names is for delimited text, and {files[0].name} has names of its own"
        )
    return files


def align_columns(files: Sequence[AnyFile], others: Sequence[AnyFile] = ()) -> None:
    """Gives all files the same columns: by name in any order, or without a header by position.

    A partition or a key that any of `files` has is a column, and is empty where it is absent.
    """
    first = files[0]
    for file in files[1:]:
        if optional := file.optional_columns():
            first.fit_to([*first.names, *optional])
        first.constants |= {key: "" for key in file.constants if find(key, first.names) is None}
    for file in (*files[1:], *others):
        if file.has_header:
            file.fit_to(first.names)
        elif len(file.columns) == len(first.columns):
            file.columns = first.columns
            file.constants = {k: v for k, v in file.constants.items() if not find(k, file.columns)}
        file.constants |= {key: "" for key in first.constants if find(key, file.names) is None}
        own = [name for name in file.columns if find(name, list(first.constants)) is None]
        wanted = [name for name in first.columns if find(name, list(file.constants)) is None]
        if len(own) != len(wanted) and not (file in others and file.optional_columns()):
            raise InvalidArgumentError(
                f"{file.name} has {len(file.columns)} columns but {first.name} has "
                f"{len(first.columns)}; files that are read together need the same columns"
            )
        file.adopt_names(first.names)


def _open(path: Path, expected: Collection[str], options: ReadOptions, scratch: Path) -> AnyFile:
    name = str(path).encode(errors="backslashreplace").decode()
    # Resolved, because a name like /dev/stdin means another file in each rank.
    if (resolved := path.resolve()).is_file():
        path = resolved
    else:
        with path.open("rb") as pipe:
            path = spool(pipe, scratch)
    with open_bytes(path) as (stream, is_plain):
        is_parquet = stream.read(len(SIGNATURE) + 1) in (SIGNATURE + b"\x15", SIGNATURE + b"\x19")
    if is_parquet:
        if not is_plain:
            with open_bytes(path) as (stream, _):
                path = spool(stream, scratch)
        return open_parquet(name, path)
    head = read_head(name, path, options)
    kind = _format_of(head, expected, options)
    if kind is FileFormat.JSONL:
        return open_json_lines(name, path, head)
    if kind.is_sparse:
        return open_sparse(name, path, head, kind is FileFormat.LIBFFM)
    return open_delimited(name, path, head, expected, options)


def _format_of(head: Head, expected: Collection[str], options: ReadOptions) -> FileFormat:
    if options.file_format not in (FileFormat.AUTO, FileFormat.CRITEO):
        return options.file_format
    # Whoever gives a separator, or names columns by position, means delimited text.
    is_by_position = bool(expected) and all(map(is_positional, expected))
    text = head.text()
    if options.separator is None and is_json_lines(text):
        return FileFormat.JSONL
    is_criteo = options.file_format is FileFormat.CRITEO
    if options.separator or options.names or is_by_position or is_criteo:
        return FileFormat.CSV
    habits = options.habits
    if habits.file_format.is_sparse:
        return sparse_format(text) or habits.file_format
    if habits.separator is not None or not options.is_for_training:
        return FileFormat.CSV
    refuse_lookalike(text)
    # With no label named, nothing else could be meant, so indices may also be words.
    return (sparse_format(text) if expected else sparse_format(text, ANY_INDEX)) or FileFormat.CSV
