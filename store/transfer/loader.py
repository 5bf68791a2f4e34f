"""Fills tables from pieces. Building them beside the old ones may fail, and swapping cannot."""

import contextlib
import secrets
from collections.abc import Mapping

import msgspec
import numpy as np

from ...core.errors import SparseloomError
from ..backend import TableBackend
from ..local.journal import Mark
from ..protocol import safetensors_codec as tensor_bytes
from ..protocol.exchange import Exchange, Message, Shard, ask_all
from ..protocol.safetensors_codec import Tensors
from .copier import SMALLEST_PIECE_BYTES, Marks, by_shards, copy_out
from .pieces import TableFacts, split_piece


class Loader:
    """A `Sink`. After the last piece `finish` each table and `install`, and in any case `close`."""

    piece_bytes = SMALLEST_PIECE_BYTES

    def __init__(self, tables: Mapping[str, TableBackend], name: str | None = None) -> None:
        """With the `name` of another process's loader, it may only `add` to that one's tables."""
        for table in tables.values():
            table.require_writable()
        self._tables, self._groups = tables, by_shards(tables)
        self.name = name or secrets.token_hex(16)

    def begin(self, key: str, facts: TableFacts, is_full: bool = True) -> None:
        fields = {"facts": msgspec.to_builtins(facts)}
        ask_all(self._tables[key].shards, "restore", {**self._about(key), **fields})

    def add(self, key: str, piece: Tensors) -> None:
        shards = self._tables[key].shards
        messages: list[tuple[Shard, Message]] = [
            (shard, ("restore_piece", self._about(key), tensor_bytes.encode(part)))
            for shard, part in zip(shards, split_piece(piece, len(shards)), strict=True)
            if any(map(len, part.values()))
        ]
        Exchange(messages).replies()

    def finish(self, key: str) -> tuple[int, Marks]:
        """Returns the number of rows and the marks, both from before any eviction."""
        replies = ask_all(self._tables[key].shards, "restored", self._about(key))
        return sum(each["rows"] for each in replies), [Mark(*each["mark"]) for each in replies]

    def install(self) -> None:
        for shards, uids in self._groups.items():
            ask_all(shards, "install", {"load": self.name, "uids": list(uids.values())})
        for table in self._tables.values():
            table.accept_load()

    def close(self) -> None:
        while self._groups:
            with contextlib.suppress(SparseloomError):
                ask_all(self._groups.popitem()[0], "forget", {"load": self.name})

    def _about(self, key: str) -> dict[str, str]:
        return {"load": self.name, "uid": self._tables[key].uid}


class _NewTableLoader(Loader):
    """Like a pickle, leaves out the admission counts and starts counting steps from 0."""

    def begin(self, key: str, facts: TableFacts, is_full: bool = True) -> None:
        self._first_step = facts.steps
        super().begin(key, msgspec.structs.replace(facts, steps=0))

    def add(self, key: str, piece: Tensors) -> None:
        piece = {name: piece[name] for name in piece.keys() - {"sighted", "sightings"}}
        if "last_steps" in piece:
            piece["last_steps"] = piece["last_steps"] - np.uint32(self._first_step & 0xFFFFFFFF)
        super().add(key, piece)


def copy_table(source: TableBackend, target: TableBackend, *, as_new: bool = False) -> None:
    """Replace the target's contents with the source's at one step, piece by piece."""
    loader = (_NewTableLoader if as_new else Loader)({"": target})
    with contextlib.closing(loader):
        copy_out({"": source}, loader)
        loader.finish("")
        loader.install()
