"""`manifest.json`: an export's newest version, and the size and checksums of each of its files.

`checksum` is the SHA-256 of the object without that key, written with sorted keys, no spaces and
ASCII escapes.
"""

import hashlib
import json
import os
import re
import secrets
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ....core.errors import CheckpointError
from ....store.protocol.safetensors_codec import header_end

MANIFEST_FILE, GRAPH_FILE, ONNX_FILE = "manifest.json", "graph.msgpack", "model.onnx"
FORMAT_NAME = "sparseloom-export"
# Only a folder that gets deltas has the second.
WHOLE_FORMAT, CHAIN_FORMAT = 1, 2

# Names from a file must not lead out of its folder.
FileName = Annotated[str, msgspec.Meta(pattern=r"\A[a-z][a-z0-9._-]*\Z")]
_CHAIN_FILE = re.compile(
    r"(graph|index|delta|table-[0-9]+)-([0-9]{6,})-[0-9a-f]{8}\.(msgpack|safetensors)"
)
_LAST_BYTES = 4096


class TableEntry(msgspec.Struct):
    name: str  # in `ExportedModel.tables`
    key: str  # in the graph file
    table: str  # the table's own name
    file: FileName = ""


class FileSummary(msgspec.Struct, omit_defaults=True, frozen=True):
    bytes: int
    sha256: str
    ends: str | None = None  # see `checksum_of_ends`


class Manifest(msgspec.Struct, omit_defaults=True):
    arguments: Any  # these two are layouts, as `nesting.py` describes
    result: Any
    tables: list[TableEntry]
    files: dict[FileName, FileSummary] = {}
    number: Annotated[int, msgspec.Meta(ge=1)] = 1
    graph: FileName = GRAPH_FILE
    index: FileName | None = None
    deltas: list[FileName] = []
    # Files of earlier versions, which stay for a while since a follower may be reading them.
    retired: list[FileName] = []

    @property
    def base_files(self) -> list[str]:
        return [entry.file for entry in self.tables] + ([self.index] if self.index else [])


def chain_suffix(number: int) -> str:
    """For the names of one version's files, none of which is ever used twice."""
    return f"-{number:06}-{secrets.token_hex(4)}"


def number_in(name: str) -> int | None:
    """The version that a name with a `chain_suffix` belongs to."""
    found = _CHAIN_FILE.fullmatch(name)
    return int(found[2]) if found else None


def checksum_of_ends(content: memoryview) -> str:
    """Of a safetensors file's header, which has a sum of its data, and of its last bytes."""
    digest = hashlib.sha256(content[: min(header_end(content), 64 << 20)])
    digest.update(content[-_LAST_BYTES:])
    return digest.hexdigest()


def encode_manifest(manifest: Manifest, version: int) -> bytes:
    content = {"format": FORMAT_NAME, "version": version, **msgspec.to_builtins(manifest)}
    if version == WHOLE_FORMAT:  # the first release takes a file with a third key for damaged
        files = content.get("files", {})
        content["ends"] = {name: each.pop("ends") for name, each in files.items() if "ends" in each}
    text = json.dumps({**content, "checksum": _checksum(content)})
    return msgspec.json.format(text.encode(), indent=2) + b"\n"


def read_manifest_bytes(folder: Path) -> bytes:
    try:
        return (folder / MANIFEST_FILE).read_bytes()
    except OSError as error:
        inside = next(folder.glob("[!.]*/graph*.msgpack"), None)
        raise CheckpointError(
            f"cannot read {folder / MANIFEST_FILE}: {error.strerror}; name a folder that "
            "sparseloom.export wrote" + (f", such as {inside.parent}" if inside else "")
        ) from error


def is_export(folder: Path) -> bool:
    """Also one whose manifest is missing or damaged."""
    try:
        return any(name == GRAPH_FILE or number_in(name) for name in os.listdir(folder)) or bool(
            parse_manifest(folder, read_manifest_bytes(folder))
        )
    except (OSError, CheckpointError):
        return False


def parse_manifest(folder: Path, data: bytes) -> dict[str, Any]:
    """Unchecked."""
    path = folder / MANIFEST_FILE
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from error
    if not isinstance(content, dict) or content.get("format") != FORMAT_NAME:
        raise CheckpointError(f"{path} was not written by sparseloom.export; name another folder")
    return content


def decode_manifest(folder: Path, data: bytes) -> Manifest:
    path, content = folder / MANIFEST_FILE, parse_manifest(folder, data)
    if content.get("version") not in (WHOLE_FORMAT, CHAIN_FORMAT):
        raise CheckpointError(
            f"{path} has format version {content.get('version')!r}, but this release reads "
            f"versions up to {CHAIN_FORMAT}; upgrade sparseloom, or export the model again"
        )
    if content.pop("checksum", None) != _checksum(content):
        raise damaged(path, "it does not match its checksum")
    try:
        manifest = msgspec.convert(content, Manifest)
        ends = msgspec.convert(content.get("ends", {}), dict[str, str])
    except msgspec.ValidationError as error:
        raise damaged(path, error) from error
    for name in ends.keys() & manifest.files.keys():
        manifest.files[name] = msgspec.structs.replace(manifest.files[name], ends=ends[name])
    return manifest


def damaged(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {cause}; restore it, or export the model again")


def _checksum(content: dict[str, Any]) -> str:
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
