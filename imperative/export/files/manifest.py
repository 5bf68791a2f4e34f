"""`manifest.json`: an export's newest version, and the size and checksums of each of its files.

`checksum` is the SHA-256 of the object without that key, written with sorted keys, no spaces and
ASCII escapes.
"""

import hashlib
import json
import re
import secrets
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ....core.errors import CheckpointError
from ....core.files import names_in
from ....core.urls import Url
from ....store.protocol.safetensors_codec import header_end

MANIFEST_FILE, GRAPH_FILE = "manifest.json", "graph.msgpack"
FORMAT_NAME = "sparseloom-export"
# Only a folder that gets deltas, or one in a bucket, has the second.
WHOLE_FORMAT, CHAIN_FORMAT = 1, 2

# Names from a file must not lead out of its folder.
FileName = Annotated[str, msgspec.Meta(pattern=r"\A[a-z][a-z0-9._-]*\Z")]
_CHAIN_FILE = re.compile(
    r"(graph|index|delta|model|table-[0-9]+)-([0-9]{6,})-[0-9a-f]{8}"
    r"\.(msgpack|safetensors|onnx|onnx\.data)"
)
_LAST_BYTES = 4096
NO_EXPORT_REMEDY = "name a folder that sparseloom.export wrote"
STORE_REMEDY = "check the URL, the endpoint and the keys, and try again"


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
    def is_onnx(self) -> bool:
        return self.graph.endswith(".onnx")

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


def ends_of(content: memoryview) -> tuple[slice, slice]:
    """A safetensors file's header, which has a sum of its data, and its last bytes."""
    return slice(min(header_end(content), 64 << 20)), slice(-_LAST_BYTES, None)


def checksum_of_ends(content: memoryview) -> str:
    digest = hashlib.sha256()
    for part in ends_of(content):
        digest.update(content[part])
    return digest.hexdigest()


def encode_manifest(manifest: Manifest, version: int) -> bytes:
    content = {"format": FORMAT_NAME, "version": version, **msgspec.to_builtins(manifest)}
    if version == WHOLE_FORMAT:  # the first release takes a file with a third key for damaged
        files = content.get("files", {})
        content["ends"] = {name: each.pop("ends") for name, each in files.items() if "ends" in each}
    text = json.dumps({**content, "checksum": _checksum(content)})
    return msgspec.json.format(text.encode(), indent=2) + b"\n"


def read_manifest_bytes(folder: Path | Url) -> bytes:
    try:
        return (folder / MANIFEST_FILE).read_bytes()
    except OSError as error:
        remedy = NO_EXPORT_REMEDY
        if isinstance(folder, Path) and (inside := next(folder.glob("[!.]*/graph*.msgpack"), None)):
            remedy += f", such as {inside.parent}"
        raise unreadable(folder / MANIFEST_FILE, error, remedy) from error


def is_export(folder: Path | Url) -> bool:
    """Also one whose manifest is missing or damaged. A store that fails is an error."""
    try:
        names = names_in(folder)
        if any(name == GRAPH_FILE or number_in(name) for name in names):
            return True
        return MANIFEST_FILE in names and bool(
            parse_manifest(folder, (folder / MANIFEST_FILE).read_bytes())
        )
    except CheckpointError:
        return False
    except OSError as error:
        if is_store_failure(folder, error):
            raise unreadable(folder, error, STORE_REMEDY) from error
        return False


def is_store_failure(path: Path | Url, error: OSError) -> bool:
    """Such an error says nothing about what the bucket holds."""
    return isinstance(path, Url) and not isinstance(error, FileNotFoundError)


def unreadable(path: Path | Url, error: OSError, remedy: str) -> CheckpointError:
    remedy = STORE_REMEDY if is_store_failure(path, error) else remedy
    return CheckpointError(f"cannot read {path}: {error.strerror}; {remedy}")


def parse_manifest(folder: Path | Url, data: bytes) -> dict[str, Any]:
    """Unchecked."""
    path = folder / MANIFEST_FILE
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from error
    if not isinstance(content, dict) or content.get("format") != FORMAT_NAME:
        raise CheckpointError(f"{path} was not written by sparseloom.export; name another folder")
    return content


def decode_manifest(folder: Path | Url, data: bytes) -> Manifest:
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


def damaged(path: Path | Url, cause: object) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {cause}; restore it, or export the model again")


def _checksum(content: dict[str, Any]) -> str:
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
