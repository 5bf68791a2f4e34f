"""Writes the files of a version that is not published yet."""

import itertools
import zlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec

from ...core.files import write_synced
from ...core.urls import Url
from ..protocol import safetensors_codec as tensor_bytes
from ..protocol.safetensors_codec import Tensors
from ..transfer.copier import SMALLEST_PIECE_BYTES, Part
from .background import pools_take_work
from .manifest import ROWS_FILE_PREFIX, FileSummary

# One file waits for the disk while the next is written and a third is gathered.
_WRITERS = 2
_FILES_PER_PART, _LARGEST_FILE_BYTES = 64, 32 << 20
_NUMBERS_PER_PART = 10**9


class Files:
    """Without threads, each file is written by the caller, who then takes one core at most."""

    def __init__(self, folder: Path | Url, with_threads: bool) -> None:
        self._folder = folder
        self._written: dict[str, FileSummary] = {}
        self._writing: deque[tuple[str, Future[FileSummary]]] = deque()
        self._pool = ThreadPoolExecutor(_WRITERS, "sparseloom-checkpoint") if with_threads else None

    def add(self, name: str, tensors: Tensors) -> None:
        """The arrays must not change until `finish` has returned."""
        if self._pool is None or not pools_take_work():
            self._wait_until(0)
            self._written[name] = _write_file(self._folder / name, tensors)
            return
        self._wait_until(_WRITERS - 1)
        self._writing.append((name, self._pool.submit(_write_file, self._folder / name, tensors)))

    def finish(self) -> dict[str, FileSummary]:
        self._wait_until(0)
        return self._written

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)

    def _wait_until(self, unwritten: int) -> None:
        while len(self._writing) > unwritten:
            name, future = self._writing.popleft()
            self._written[name] = future.result()


class WrittenPart(msgspec.Struct):
    files: dict[str, FileSummary]
    pieces: dict[str, list[int]]  # each table's, by number


class RowFiles:
    """The pieces of a copy's part of this `number`. They share files, since each sync is slow."""

    def __init__(self, files: Files, part: Part, number: int) -> None:
        self._files, self._part = files, part
        wanted = min(part.table_bytes // _FILES_PER_PART, _LARGEST_FILE_BYTES)
        self._file_bytes = max(wanted - part.piece_bytes, SMALLEST_PIECE_BYTES // 2)
        self._pieces: dict[str, list[int]] = {}
        self._unwritten: dict[int, Tensors] = {}
        self._unwritten_bytes = 0
        self._numbers = itertools.count(number * _NUMBERS_PER_PART)

    def add(self, key: str, piece: Tensors) -> None:
        self._pieces.setdefault(key, []).append(number := next(self._numbers))
        self._unwritten[number] = piece
        self._unwritten_bytes += tensor_bytes.size_of(piece)
        if self._unwritten_bytes > self._file_bytes:
            self._flush()

    def finish(self) -> WrittenPart:
        self._flush()
        files = self._files.finish()
        for summary in files.values():
            summary.shard = (self._part.shard, self._part.shards) if self._part.shards > 1 else None
        return WrittenPart(files, self._pieces)

    def _flush(self) -> None:
        if self._unwritten:
            name = f"{ROWS_FILE_PREFIX}{min(self._unwritten):06}.safetensors"
            self._files.add(name, tensor_bytes.nest(self._unwritten))
            self._unwritten, self._unwritten_bytes = {}, 0


def _write_file(path: Path | Url, tensors: Tensors) -> FileSummary:
    parts, crc = tensor_bytes.encode(tensors), 0
    for part in parts:
        crc = zlib.crc32(part, crc)
    if isinstance(path, Url):
        path.write(parts)
    else:
        write_synced(path, parts)
    return FileSummary(sum(map(len, parts)), crc)
