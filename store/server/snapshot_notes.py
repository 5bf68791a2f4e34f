"""What a server adds to a checkpoint's manifest. docs/formats.md has every field."""

from typing import Annotated, Literal

import msgspec

from ...core.limits import MAX_SHARDS
from ..checkpoints.manifest import MANIFEST_FILE, damaged
from ..checkpoints.reading import Checkpoint


class TableNotes(msgspec.Struct, omit_defaults=True):
    uid: str
    placement: str
    shard: Annotated[int, msgspec.Meta(ge=0, lt=MAX_SHARDS)]
    edits: Annotated[int, msgspec.Meta(ge=0)]
    memory_rows: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] | None = None


class SnapshotNotes(msgspec.Struct):
    kind: Literal["server"]
    identity: str
    tables: dict[str, TableNotes]


def notes_of(checkpoint: Checkpoint) -> SnapshotNotes:
    path, saved = checkpoint.path / MANIFEST_FILE, checkpoint.manifest.tables
    try:
        notes = msgspec.convert(checkpoint.manifest.notes, SnapshotNotes)
    except msgspec.ValidationError as error:
        raise damaged(path, f"its notes are wrong ({error})") from error
    if notes.tables.keys() != saved.keys() or any(
        not own.shard < saved[name].facts.shards <= MAX_SHARDS for name, own in notes.tables.items()
    ):
        raise damaged(path, "its notes do not fit its tables")
    return notes
