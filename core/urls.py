"""`Url`: an object or a prefix in a bucket, reached through pyarrow's file systems.

Where a method means the same as one of `pathlib.Path`, it has the same name. Every failure is an
`OSError` with a `strerror`. Only a missing object in a bucket that exists is `FileNotFoundError`.
"""

import ctypes
import errno
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, unquote

from .buckets import SCHEMES, check_options, file_system
from .errors import InvalidArgumentError

# pyarrow uploads parts of 10 MiB in parallel, and would queue any number of them in memory.
_BYTES_AT_ONCE = 40 << 20
_READ_ATTEMPTS = 20
_FORM = re.compile(r"(\w+)://(?:([^/?@]*)@)?([\w.-]+)(/[^?\0]*)?(?:\?(.*))?", re.ASCII)
_add_reference, _drop_reference = (
    ctypes.PYFUNCTYPE(None, ctypes.py_object)((name, ctypes.pythonapi))
    for name in ("Py_IncRef", "Py_DecRef")
)


class ObjectFacts(NamedTuple):
    st_size: int
    st_mtime: float


@dataclass(frozen=True, repr=False)
class Url:
    """`str()` leaves out the keys and the options, so it is for messages. `text` has them."""

    scheme: str
    bucket: str
    parts: tuple[str, ...] = ()
    login: str = ""
    query: str = ""

    @classmethod
    def parse(cls, text: str, name: str = "the URL") -> "Url":
        """Contacts nobody. Its errors do not repeat `text`, which may hold a key."""
        scheme = text.partition(":")[0].lower()
        if scheme not in SCHEMES:
            raise InvalidArgumentError(
                f"{name} starts with {scheme:.20}://, which is not supported; use s3://, gs:// or "
                "a folder on a mounted file system"
            )
        found = _FORM.fullmatch(text)
        parts = tuple(filter(None, unquote(found[4] or "").split("/"))) if found else ()
        if not found or {".", ".."} & {*parts}:
            raise InvalidArgumentError(
                f"{name} must have the form {scheme}://bucket/prefix?option=value, without . or .. "
                "in its prefix; percent-encode other characters in keys"
            )
        check_options(name, scheme, found[5] or "")
        return cls(scheme, found[3], parts, found[2] or "", found[5] or "")

    def __str__(self) -> str:
        return f"{self.scheme}://{self._path}"

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __truediv__(self, name: str) -> "Url":
        return replace(self, parts=(*self.parts, *filter(None, name.split("/"))))

    @property
    def text(self) -> str:
        """The full form, which opens the same place again."""
        login, query = self.login and f"{self.login}@", self.query and f"?{self.query}"
        return f"{self.scheme}://{login}{quote(self._path, safe='/=')}{query}"

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else ""

    @property
    def parent(self) -> "Url":
        return replace(self, parts=self.parts[:-1])

    def absolute(self) -> "Url":
        return self

    def exists(self) -> bool:
        """As an object, or as the prefix of one."""
        with suppress(FileNotFoundError):
            return self._info() is not None
        return False

    def is_dir(self) -> bool:
        with suppress(FileNotFoundError):
            return not self._info().is_file
        return False

    def stat(self) -> ObjectFacts:
        return _facts(self._info())

    def names(self) -> list[str]:
        """Of the objects and prefixes directly below, sorted."""
        return sorted({each.base_name for each in self._listing()})

    def stats(self) -> dict[str, ObjectFacts]:
        """Of the objects directly below, by name."""
        return {each.base_name: _facts(each) for each in self._listing() if each.is_file}

    def sizes(self) -> dict[str, int]:
        return {name: each.st_size for name, each in self.stats().items()}

    def open(self, mode: Literal["rb"]) -> "ObjectReader":
        """Each read is a request, so read in large pieces."""
        with self._calling() as system:
            return ObjectReader(self, system.open_input_file(self._path))

    def read_bytes(self) -> bytes:
        """The whole of one version, even if the object is replaced meanwhile."""
        file = self.open("rb")
        for _ in range(_READ_ATTEMPTS):
            # The size and the bytes come from separate requests.
            stamp, content, file = file.stamp, file.read(), self.open("rb")
            if file.stamp == stamp:
                return content
        raise OSError(errno.EAGAIN, "it was replaced during each attempt to read it", str(self))

    def write(self, parts: Iterable[bytes | memoryview]) -> None:
        """Create or replace the object, all at once. A failure leaves what was there.

        Only if the store's last answer is lost may the whole new object be there after an error.
        """
        with self._calling() as system:
            # pyarrow cannot abort an upload: both `close` and the destructor publish what has
            # been written so far. So the stream gets a reference that only success gives up.
            # Chained in C, since Python could raise KeyboardInterrupt between two statements.
            streams, same = itertools.tee(map(system.open_output_stream, [self._path], [None]))
            _, stream = next(zip(map(_add_reference, streams), same, strict=True))
        for block, is_last in _in_blocks(parts):
            with self._calling():
                stream.write(block)
                if is_last:
                    stream.close()
                else:
                    stream.flush()
        _drop_reference(stream)

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(*[FileNotFoundError] * missing_ok), self._calling() as system:
            system.delete_file(self._path)

    def remove_tree(self) -> None:
        """Delete whatever is below, in no particular order."""
        with suppress(FileNotFoundError), self._calling() as system:
            (system.delete_dir if self.parts else system.delete_dir_contents)(self._path)

    @property
    def _path(self) -> str:
        return "/".join((self.bucket, *self.parts))

    def _info(self) -> Any:
        with self._calling() as system:
            if (found := system.get_file_info(self._path)).type.name == "NotFound":
                raise FileNotFoundError
        return found

    def _listing(self) -> list[Any]:
        with suppress(FileNotFoundError), self._calling() as system:
            from pyarrow.fs import FileSelector

            return list(system.get_file_info(FileSelector(self._path)))
        return []

    @contextmanager
    def _calling(self) -> Iterator[Any]:
        with (
            _as_os_error(self),
            file_system(self.scheme, self.login, self.bucket, self.query) as system,
        ):
            try:
                yield system
            except FileNotFoundError:
                # A key that is limited to a prefix may not ask about its bucket, which then exists.
                with suppress(PermissionError), _as_os_error(self):
                    if system.get_file_info(self.bucket).type.name == "NotFound":
                        raise OSError(errno.ENXIO, f"there is no bucket {self.bucket!r}") from None
                raise


class ObjectReader(io.RawIOBase):
    """`stamp` differs between two versions of an object."""

    def __init__(self, url: Url, file: Any) -> None:
        self._url, self._file, self._process = url, file, os.getpid()
        self.size: int = file.size()
        self.stamp = tuple(sorted(file.metadata().items()))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readall(self) -> bytes:
        content = bytearray(self.size - self.tell())
        return bytes(memoryview(content)[: self.readinto(content)])

    def readinto(self, buffer: Any) -> int:
        """Fills `buffer`, unless the object ends first."""
        if os.getpid() != self._process:  # its connections are the parent's
            raise OSError(errno.EBADF, "it was opened before a fork", str(self._url))
        view, filled = _bytes_of(buffer), 0
        while filled < len(view):
            with self._url._calling():
                count = self._file.readinto(view[filled:][:_BYTES_AT_ONCE])
            if not count:
                break
            filled += count
        return filled


def _facts(found: Any) -> ObjectFacts:
    return ObjectFacts(found.size or 0, (found.mtime_ns or 0) / 1e9)


def _bytes_of(buffer: Any) -> memoryview:
    view = memoryview(buffer)
    return view.cast("B") if view.nbytes else memoryview(b"")


def _in_blocks(parts: Iterable[bytes | memoryview]) -> Iterator[tuple[bytearray, bool]]:
    """Each block, and whether it is the last. An abandoned upload then holds on to no bytes."""
    block = bytearray()
    for view in map(_bytes_of, parts):
        while len(view) > (room := _BYTES_AT_ONCE - len(block)):
            block += view[:room]
            yield block, False
            block, view = bytearray(), view[room:]
        block += view
    yield block, True


@contextmanager
def _as_os_error(url: Url) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No such object", str(url)) from None
    except (OSError, ValueError, NotImplementedError) as error:
        number = getattr(error, "errno", None)
        cause = getattr(error, "strerror", None) or str(error)
        if url.login:
            cause = cause.replace(url.login, "...")
        if re.search("ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES|PERMISSION_DENIED", cause):
            number = errno.EACCES
        raise OSError(number or errno.EIO, cause, str(url)) from None
