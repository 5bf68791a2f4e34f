"""Opens a checkpoint, and reads its files against their checksums."""

import bisect
import zlib
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np

from ...core.errors import CheckpointError, InvalidArgumentError
from ...core.memory.headroom import require_memory
from ...core.urls import Url
from ..options import OptimizerSettings, TableOptions, options_from
from ..protocol import safetensors_codec as tensor_bytes
from ..protocol.safetensors_codec import Tensors
from ..transfer.pieces import check_piece
from .background import pools_take_work
from .history import Version, chain_to, is_there, versions_to_read
from .manifest import MANIFEST_FILE, ROWS_FILE_PREFIX, damaged, unreadable


class Checkpoint:
    def __init__(self, path: Path | Url) -> None:
        self.chain = chain_to(path)
        self.newest = self.chain[-1]
        self.path, self.manifest = path, self.newest.manifest
        self._options: dict[str, tuple[TableOptions, OptimizerSettings]] = {}
        for version in self.chain:
            version.check_sizes()

    def read(self, name: str) -> Tensors:
        """A file of the newest version."""
        if name not in self.manifest.files:
            raise damaged(self.path / MANIFEST_FILE, f"it does not list {name}")
        return _read(self.newest, name)

    def options_of(self, key: str) -> tuple[TableOptions, OptimizerSettings]:
        try:
            if key not in self._options:  # each piece is checked against them
                self._options[key] = options_from(self.manifest.tables[key].facts.options)
            return self._options[key]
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

    def pieces_of(self, keys: Collection[str]) -> list[dict[int, str]]:
        """For each version of the chain, the numbers of these tables' pieces with their keys."""
        wanted: dict[str, dict[int, str]] = {version.checksum: {} for version in self.chain}
        for key in keys:
            for version in self._versions_of(key):
                wanted[version.checksum] |= dict.fromkeys(version.manifest.tables[key].pieces, key)
        return list(wanted.values())

    def read_pieces(
        self, version: Version, names: list[str], wanted: Mapping[int, str]
    ) -> Iterator[list[tuple[str, Tensors]]]:
        """For each of these files, the `wanted` pieces in it, checked and with their keys."""
        for name, tensors in zip(names, _read_ahead(version, names), strict=True):
            try:
                pieces = [
                    self._checked(wanted[number], piece)
                    for number, piece in tensor_bytes.unnest(tensors).items()
                    if number in wanted
                ]
            except InvalidArgumentError as error:
                raise damaged(version.path / name, error) from error
            yield pieces

    def require_all_pieces(self, found: int, wanted: Mapping[int, str]) -> None:
        if found != len(wanted):
            cause = "it lists pieces that no file holds, or that several do"
            raise damaged(self.path / MANIFEST_FILE, cause)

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
        for version, wanted in zip(self.chain, self.pieces_of(self.manifest.tables), strict=True):
            found = sum(map(len, self.read_pieces(version, version.row_files, wanted)))
            self.require_all_pieces(found, wanted)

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
def opened(path: Path | Url) -> Iterator[Checkpoint | None]:
    """One version, or a folder's newest. None if nothing has been saved there yet."""
    with versions_to_read(path) as found:
        yield Checkpoint(found[-1]) if found and is_there(found[-1]) else None


def no_checkpoint(path: Path | Url) -> CheckpointError:
    pattern = f"[!.]*/checkpoint-*/{MANIFEST_FILE}"
    inside = next(path.glob(pattern), None) if isinstance(path, Path) else None
    hint = f", such as {inside.parent.parent}" if inside else ""
    return CheckpointError(
        f"there is no checkpoint at {path}; name a folder that one was saved to{hint}"
    )


def files_with(version: Version, pieces: Collection[int]) -> list[str]:
    """A file is named after its first piece."""
    names = version.row_files
    firsts = [int(Path(name).stem.removeprefix(ROWS_FILE_PREFIX)) for name in names]
    needed = {bisect.bisect(firsts, number) - 1 for number in pieces}
    return [name for place, name in enumerate(names) if place in needed]


def _read_ahead(version: Version, names: list[str]) -> Iterator[Tensors]:
    if not pools_take_work():
        yield from (_read(version, name) for name in names)
        return
    with ThreadPoolExecutor(1, "sparseloom-checkpoint") as pool:
        reads = (pool.submit(_read, version, name) for name in names)
        current = next(reads, None)
        while current is not None:
            tensors, current = current.result(), next(reads, None)
            yield tensors


def _read(version: Version, name: str) -> Tensors:
    path, summary = version.path / name, version.manifest.files[name]
    require_memory(summary.bytes, f"reading {path}")
    try:
        data = np.empty(summary.bytes, np.uint8).data
        with path.open("rb") as file:
            size = file.readinto(data)
        if size != summary.bytes or zlib.crc32(data) != summary.crc32:
            raise damaged(path, "it does not match its checksum")
        return tensor_bytes.decode([data])
    except OSError as error:
        raise unreadable(path, error) from error
    except InvalidArgumentError as error:
        raise damaged(path, error) from error
