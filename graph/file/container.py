"""The bytes of a graph file. docs/formats.md describes them.

    0   17  "sparseloom graph", as a msgpack string
    17  34  0xc4 0x20, and the SHA-256 of everything from byte 51 on
    51   3  0xcd, and the version, big-endian. Every version keeps the bytes up to here.
    54   9  0xcf, and the length of the description, big-endian
    63      the description, a msgpack map; then the raw bytes of each storage

A file is written under another name, synced, and renamed; then its folder is synced.
"""

import hashlib
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias, TypeVar

import msgspec

from ...core.checks import check_local
from ...core.errors import GraphFileError, InvalidArgumentError
from ...core.files import replacing
from ...core.limits import MAX_GRAPH_DESCRIPTION_BYTES
from ...core.memory.headroom import require_memory
from ...core.text import printable

PathLike: TypeAlias = str | os.PathLike[str]
T = TypeVar("T")

VERSION = 1
_MAGIC = b"\xb0sparseloom graph"
_DIGEST_MARK = b"\xc4\x20"
_CHECKED_FROM = 51
_SIZES = struct.Struct(">BHBQ")
_HEADER_BYTES = _CHECKED_FROM + _SIZES.size


def damaged(path: PathLike, cause: str) -> GraphFileError:
    return GraphFileError(f"the graph file {path} is damaged: {cause}; copy or save it again")


def write_container(path: PathLike, description: object, storages: Sequence[memoryview]) -> None:
    try:
        packed = msgspec.msgpack.encode(description)
        msgspec.msgpack.decode(packed, type=type(description))  # refuse what could not be loaded
    except (msgspec.DecodeError, OverflowError, ValueError, TypeError) as error:
        raise GraphFileError(f"the graph cannot be saved: {error}") from error
    _check_description_size(len(packed))
    parts: list[bytes | memoryview] = [
        _SIZES.pack(0xCD, VERSION, 0xCF, len(packed)),
        packed,
        *storages,
    ]
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    try:
        with replacing(_checked(path)) as file:
            file.writelines([_MAGIC, _DIGEST_MARK, digest.digest(), *parts])
    except OSError as error:
        raise GraphFileError(f"cannot write {path}: {error.strerror}") from error


def read_container(
    path: PathLike, schema: type[T], content: memoryview | None = None
) -> tuple[T, memoryview]:
    """The description, decoded as `schema`, and the bytes after it. `content` saves reading."""
    try:
        content = memoryview(_read(_checked(path))) if content is None else content
    except OSError as error:
        raise GraphFileError(f"cannot read {path}: {error.strerror}") from error
    if len(content) < _HEADER_BYTES:
        raise damaged(path, f"it ends after {len(content)} bytes")
    digest = hashlib.sha256(content[_CHECKED_FROM:]).digest()
    if content[len(_MAGIC) : _CHECKED_FROM] != _DIGEST_MARK + digest:
        raise damaged(path, "its checksum is wrong, so it was cut short or altered")
    version_mark, version, length_mark, length = _SIZES.unpack_from(content, _CHECKED_FROM)
    if version_mark == 0xCD and version > VERSION:
        raise GraphFileError(
            f"the graph file {path} has version {version}, newer than the version {VERSION} "
            "that this Sparseloom reads; upgrade Sparseloom"
        )
    end = _HEADER_BYTES + length
    if (version_mark, version, length_mark) != (0xCD, VERSION, 0xCF) or end > len(content):
        raise damaged(path, "its header is invalid")
    _check_description_size(length)
    packed = content[_HEADER_BYTES:end]
    try:
        # Decoding as `Raw` allocates nothing, and shows that each list has the items it claims.
        msgspec.msgpack.decode(packed, type=msgspec.Raw)
        return msgspec.msgpack.decode(packed, type=schema), content[end:]
    except msgspec.ValidationError as error:
        raise damaged(
            path, f"its description is malformed ({printable(str(error)[:300])})"
        ) from error
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise damaged(path, f"its description is not msgpack ({error!r:.100})") from error


def _check_description_size(size: int) -> None:
    if size > MAX_GRAPH_DESCRIPTION_BYTES:
        raise GraphFileError(
            f"a graph's nodes take at most {MAX_GRAPH_DESCRIPTION_BYTES:,} bytes in a file, "
            f"got {size:,}; save a smaller part"
        )


def _checked(path: PathLike) -> Path:
    if not isinstance(path, (str, os.PathLike)) or "\0" in str(path):
        raise InvalidArgumentError(f"{path!r:.100} is not a path; pass a str or a Path")
    if os.path.exists(path) and not os.path.isfile(path):
        raise GraphFileError(f"{path} is not a regular file; name the graph file itself")
    return check_local("a graph file", path)


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(len(_MAGIC))
        if not start or not _MAGIC.startswith(start):
            raise GraphFileError(f"{path} is not a graph file; name one that Graph.save() wrote")
        # Once as read, and once more as tensors.
        require_memory(2 * os.fstat(file.fileno()).st_size, f"loading {path}")
        file.seek(0)
        return file.read()
