"""Opens a checkpoint, and reads its files against their checksums."""

import bisect
import os
import zlib
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np

from ...core.errors import CheckpointError, InvalidArgumentError
from ...core.memory.headroom import require_memory
from ..options import OptimizerSettings, TableOptions, options_from
from ..protocol import safetensors_codec as tensor_bytes
from ..protocol.safetensors_codec import Tensors
from ..transfer.pieces import check_piece
from .history import Version, chain_to, versions_to_read
from .manifest import MANIFEST_FILE, ROWS_FILE_PREFIX, damaged, unreadable


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.chain = chain_to(path)
        self.newest = self.chain[-1]
        self.path, self.manifest = path, self.newest.manifest
        for version in self.chain:
            for name in version.manifest.files:
                version.check_size(name)

    def read(self, name: str) -> Tensors:
        """A file of the newest version."""
        if name not in self.manifest.files:
            raise damaged(self.path / MANIFEST_FILE, f"it does not list {name}")
        return _read(self.newest, name)

    def options_of(self, key: str) -> tuple[TableOptions, OptimizerSettings]:
        try:
            return options_from(self.manifest.tables[key].facts.options)
        except InvalidArgumentError as error:
            raise damaged(self.path / MANIFEST_FILE, error) from error

    def paths(self) -> dict[str, list[str]]:
        """For each table's key, all paths that it had in the model."""
        noted = self.manifest.notes.get("other_paths", {})
        try:
            others = msgspec.convert(noted, dict[str, list[str]])
        except msgspec.ValidationError as error:
            raise damaged(self.path / MANIFEST_FILE, error) from error
        return {key: [key, *others.get(key, [])] for key in self.manifest.tables}

    def pieces(
        self, keys: Collection[str], verify_all: bool = True
    ) -> Iterator[tuple[str, Tensors]]:
        """These tables' checked pieces, in the order in which they apply.

        With `verify_all` it also reads the files that hold none of them.
        """
        files, wanted = [], {}
        for key in keys:
            for version in self._versions_of(key):
                pieces = version.manifest.tables[key].pieces
                wanted.update({(version.checksum, number): key for number in pieces})
        for version in self.chain:
            numbers = [number for checksum, number in wanted if checksum == version.checksum]
            names = version.row_files if verify_all else _files_with(version, numbers)
            files += [(version, name) for name in names]
        for (version, name), tensors in zip(files, _read_ahead(files), strict=True):
            try:
                pieces_in_file = [
                    self._checked(wanted.pop((version.checksum, number)), piece)
                    for number, piece in tensor_bytes.unnest(tensors).items()
                    if (version.checksum, number) in wanted
                ]
            except InvalidArgumentError as error:
                raise damaged(version.path / name, error) from error
            yield from pieces_in_file
        if wanted:
            raise damaged(self.path / MANIFEST_FILE, "it lists pieces that no file holds")

    def verify_superseded(self) -> None:
        """Read the bases' files that hold no rows. No load uses them, but damage must show."""
        for version in self.chain[:-1]:
            for name in version.manifest.files.keys() - version.row_files:
                _read(version, name)

    def verify(self) -> None:
        """Read all that a load would."""
        self.verify_superseded()
        for name in self.manifest.files.keys() - self.newest.row_files:
            self.read(name)
        for _ in self.pieces(self.manifest.tables):
            pass

    def _versions_of(self, key: str) -> Iterator[Version]:
        for version in reversed(self.chain):
            if key not in version.manifest.tables:
                break
            yield version
            if version.manifest.tables[key].is_full:
                return
        raise damaged(self.path / MANIFEST_FILE, f"its chain has no full copy of table {key!r}")

    def _checked(self, key: str, piece: Tensors) -> tuple[str, Tensors]:
        options, optimizer = self.options_of(key)
        width = optimizer.state_width(options.dim)
        check_piece(piece, options, width)
        return key, piece


@contextmanager
def opened(path: Path) -> Iterator[Checkpoint | None]:
    """One version, or a folder's newest. None if nothing has been saved there yet."""
    with versions_to_read(path) as found:
        yield Checkpoint(found[-1]) if found and os.path.lexists(path) else None


def no_checkpoint(path: Path) -> CheckpointError:
    inside = next(path.glob(f"[!.]*/checkpoint-*/{MANIFEST_FILE}"), None)
    hint = f", such as {inside.parent.parent}" if inside else ""
    return CheckpointError(
        f"there is no checkpoint at {path}; name a folder that one was saved to{hint}"
    )


def _files_with(version: Version, pieces: list[int]) -> list[str]:
    """A file is named after its first piece."""
    names = version.row_files
    firsts = [int(Path(name).stem.removeprefix(ROWS_FILE_PREFIX)) for name in names]
    needed = {bisect.bisect(firsts, number) - 1 for number in pieces}
    return [name for place, name in enumerate(names) if place in needed]


def _read_ahead(files: list[tuple[Version, str]]) -> Iterator[Tensors]:
    with ThreadPoolExecutor(1, "sparseloom-checkpoint") as pool:
        reads = (pool.submit(_read, *file) for file in files)
        current = next(reads, None)
        while current is not None:
            tensors, current = current.result(), next(reads, None)
            yield tensors


def _read(version: Version, name: str) -> Tensors:
    path, summary = version.path / name, version.manifest.files[name]
    require_memory(summary.bytes, f"reading {path}")
    try:
        data = np.fromfile(path, np.uint8, summary.bytes).data
        if len(data) != summary.bytes or zlib.crc32(data) != summary.crc32:
            raise damaged(path, "it does not match its checksum")
        return tensor_bytes.decode([data])
    except OSError as error:
        raise unreadable(path, error) from error
    except InvalidArgumentError as error:
        raise damaged(path, error) from error
