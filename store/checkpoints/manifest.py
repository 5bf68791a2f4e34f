"""`manifest.json`: what one version of a checkpoint holds. docs/formats.md has every field."""

import hashlib
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ...core.errors import CheckpointError
from ...core.urls import Url
from ..transfer.pieces import TableFacts

MANIFEST_FILE, ROWS_FILE_PREFIX = "manifest.json", "rows-"
FORMAT_NAME, FORMAT_VERSION = "sparseloom-checkpoint", 1
VERSION_PATTERN = r"checkpoint-[0-9]{6,18}"

# Names from a file must not lead out of its folder.
FileName = Annotated[str, msgspec.Meta(pattern=r"\A[a-z]+-[0-9]+\.safetensors\Z")]
VersionName = Annotated[str, msgspec.Meta(pattern=rf"\A{VERSION_PATTERN}\Z")]


class FileSummary(msgspec.Struct, omit_defaults=True):
    bytes: int
    crc32: int
    # For rows from one of several shards: its place, and their number.
    shard: tuple[int, int] | None = None


class Base(msgspec.Struct):
    name: VersionName
    sha256: str


class SavedTable(msgspec.Struct):
    facts: TableFacts
    is_full: bool
    pieces: list[int]


class Manifest(msgspec.Struct, kw_only=True):
    name: VersionName
    created: str
    base: Base | None
    files: dict[FileName, FileSummary]
    tables: dict[str, SavedTable]
    # What the writer adds: a model's or a server's own description.
    notes: dict[str, Any]


class _Envelope(msgspec.Struct):
    """The same in every version, so that damage and a newer version can be told apart."""

    format: str
    version: int
    sha256: str
    content: msgspec.Raw


def damaged(path: Path | Url, cause: object) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged: {cause}; restore it, or name an earlier checkpoint-NUMBER folder"
    )


def unreadable(path: Path | Url, error: OSError) -> CheckpointError:
    return CheckpointError(
        f"cannot read {path}: {error.strerror}; restore it, or name an earlier "
        "checkpoint-NUMBER folder"
    )


def seal(content: bytes, version: int = FORMAT_VERSION) -> tuple[bytes, str]:
    """The file's bytes, and its checksum."""
    checksum = hashlib.sha256(b"%d\n%s" % (version, content)).hexdigest()
    envelope = _Envelope(FORMAT_NAME, version, checksum, msgspec.Raw(content))
    return msgspec.json.encode(envelope) + b"\n", checksum


def encode_manifest(manifest: Manifest) -> tuple[bytes, str]:
    return seal(msgspec.json.format(msgspec.json.encode(manifest), indent=1))


def read_manifest(folder: Path | Url) -> tuple[Manifest, str]:
    path = folder / MANIFEST_FILE
    try:
        data = path.read_bytes()
        if b'"sparseloom-export"' in data[:64]:
            raise CheckpointError(f"{path} belongs to an export; open that with load_model")
        envelope = msgspec.json.decode(data, type=_Envelope)
        if seal(bytes(envelope.content), envelope.version)[0] != data:
            raise damaged(path, "it does not match its checksum")
        if envelope.version != FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {envelope.version}, but this release reads version "
                f"{FORMAT_VERSION}; upgrade sparseloom"
            )
        return msgspec.json.decode(envelope.content, type=Manifest), envelope.sha256
    except OSError as error:
        raise unreadable(path, error) from error
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise damaged(path, error) from error
