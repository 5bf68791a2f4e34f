"""From a path to its bytes, whatever their compression."""

import bz2
import gzip
import lzma
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote
from zipfile import BadZipFile, ZipFile

import pyarrow as pa

from ...core.errors import InvalidArgumentError, SparseloomError

_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_WORKBOOK = "it is a workbook; save the sheet as CSV"
# zipfile raises RuntimeError for an archive with a password.
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, BadZipFile)


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns whatever a damaged or missing file raises into one message."""
    try:
        yield
    except SparseloomError:
        raise
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidArgumentError(f"cannot read {name}: {cause}") from error


def files_in(paths: Iterable[Path]) -> list[Path]:
    """A folder stands for its files, less markers such as `_SUCCESS` and `.part-0.crc`."""

    def is_data(path: Path) -> bool:
        is_partition = path.name[0] == "_" and "=" in path.name and path.is_dir()
        return is_partition or path.name[0] not in "._"

    files: list[Path] = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        with reading(str(path)):
            files += files_in(sorted(filter(is_data, path.iterdir())))
    return files


def partition_of(path: Path) -> dict[str, str]:
    """The columns in the names of a file's folders, as Hive writes them: `site=a/day=3/`."""
    pairs = (os.fsencode(part).decode(errors="replace").partition("=") for part in path.parts[:-1])
    return {
        unquote(key): "" if value == _NO_PARTITION else unquote(value).strip()
        for key, equals, value in pairs
        if key and equals
    }


def spool(stream: IO[bytes], scratch: Path) -> Path:
    """A copy that can be read more than once."""
    with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as copy:
        shutil.copyfileobj(stream, copy)
    return Path(copy.name)


def _unzip(file: IO[bytes]) -> IO[bytes]:
    archive = ZipFile(file)
    names = [name for name in archive.namelist() if not name.endswith("/")]
    names = [name for name in names if not name.startswith("__MACOSX/")]
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise ValueError(_WORKBOOK)
    if any(name.endswith((".npy", "/data.pkl")) for name in names):
        raise ValueError("it holds NumPy's or torch's arrays; save it as Parquet or CSV")
    if len(names) != 1:
        raise ValueError(f"the archive holds {len(names)} files; unpack it and name its folder")
    return archive.open(names[0])


def _refuse_workbook(file: IO[bytes]) -> IO[bytes]:
    raise ValueError(_WORKBOOK)


# Recognised by their first bytes, because pipes and downloads often have no telling name.
_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[IO[bytes]], Any]] = {
    (b"\x1f\x8b",): gzip.open,
    # bzip2: the block size, then the magic number of a block or, if empty, of the stream's end.
    tuple(b"BZh%d%s" % (n, mark) for n in range(1, 10) for mark in (b"1AY&", b"\x17rE8")): bz2.open,
    (b"\xfd7zXZ\x00",): lzma.open,
    (b"\x28\xb5\x2f\xfd",): lambda file: pa.CompressedInputStream(file, "zstd"),
    (b"\x04\x22\x4d\x18",): lambda file: pa.CompressedInputStream(file, "lz4"),
    (b"PK\x03\x04",): _unzip,
    (b"\xd0\xcf\x11\xe0",): _refuse_workbook,
}


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[IO[bytes], bool]]:
    """Yields the stream, and whether it is the file itself, in which a seek costs nothing."""
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        start = file.peek(16)
        for signatures, decompress in _DECOMPRESSORS.items():
            if start.startswith(signatures):
                yield stack.enter_context(decompress(file)), False
                return
        yield file, True
