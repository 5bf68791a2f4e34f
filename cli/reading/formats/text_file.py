"""Text files of any format: their encoding, and how they are read in blocks of whole rows."""

import math
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from charset_normalizer import from_bytes
from charset_normalizer.utils import identify_sig_or_bom

from ....core.errors import InvalidArgumentError
from ....core.limits import MAX_LINE_BYTES
from ....core.native.arrays import Words
from ..file import BlockReader, File
from ..options import ReadOptions
from ..streams import open_bytes, reading
from ..text_table import BadRow, OnBadRow, Span, TextTable, ignore
from .unread import require_text

BLOCK_BYTES = 1 << 21
_SIGNED_BYTES = 2_048
UNDECODABLE = "it is not in the encoding of the lines before it (see --encoding)"
# charset-normalizer also knows the marks of UTF-7 and GB 18030, for which we need --encoding.
_MARKED = ("utf-8", "utf-16le", "utf-16be", "utf-32le", "utf-32be")
_ENCODING_OF_MARK = {"\ufeff".encode(name): name for name in _MARKED}
# These share ASCII's separators and line ends, so a file can be cut up before it is decoded.
_UNMARKED = ["utf_8", "cp1252"]
_LINE = rb"[^\r\n]*+(?:\r\n|\r|\n|\Z)"


class Head(NamedTuple):
    """Whole lines from the start of a file: a block's worth, and at least a few."""

    data: bytes
    start: int
    """Where the text begins: after a byte-order mark, and the lines that are skipped."""
    skipped_lines: int
    recode_from: str | None
    encoding: str | None

    def text(self) -> str:
        return self.data[self.start :].decode(self.encoding or "ascii", "replace")

    def below(self, lines: int) -> "Head":
        start = self.start + after_lines(self.data[self.start :], lines)
        return self._replace(start=start, skipped_lines=self.skipped_lines + lines)

    def place(self) -> dict[str, Any]:
        """The fields of a `TextFile` whose rows begin here."""
        return {
            "start": self.start,
            "first_line": self.skipped_lines + 1,
            "recode_from": self.recode_from,
            "encoding": self.encoding,
        }

    def checksum_of_skipped(self) -> int:
        return zlib.crc32(self.data[: self.start])


class TextFile(File):
    start: int
    """The offset of the first row in the bytes that `_open_text` gives."""
    first_line: int
    recode_from: str | None
    encoding: str | None
    """The encoding of those bytes. None until the first line that is not ASCII."""

    def parse(
        self, text: bytes, is_all: bool, line: int, wanted: Collection[str], on_bad_row: OnBadRow
    ) -> tuple[TextTable, int, int]:
        """The whole rows of `text`, and how many bytes and lines they take."""
        raise NotImplementedError

    def _scan(
        self, wanted: Collection[str], on_bad_row: OnBadRow
    ) -> Iterator[tuple[Span, TextTable]]:
        start, line, text = self.start, self.first_line, b""
        with reading(self.name), _open_text(self.path, self.recode_from) as (stream, can_seek):
            stream.read(start)
            while (more := stream.read(BLOCK_BYTES)) or text:
                text += more
                table, size, lines = self.parse(text, not more, line, wanted, on_bad_row)
                if not size and len(text) > MAX_LINE_BYTES + BLOCK_BYTES:
                    check_first_line(text, self.name, line)
                    # A quote that is still open after so much text spoils only its own line.
                    first = text[: after_lines(text, 1)]
                    table, size, lines = self.parse(first, True, line, wanted, on_bad_row)
                if size:
                    checksum = zlib.crc32(memoryview(text)[:size])
                    yield Span(start if can_seek else 0, start, size, line, checksum), table
                start, line, text = start + size, line + lines, text[size:]

    @contextmanager
    def _reader(self) -> Iterator[BlockReader]:
        with ExitStack() as stack:
            stream: IO[bytes] | None = None
            position, can_seek = 0, False

            def read(span: Span, wanted: Collection[str]) -> TextTable:
                nonlocal stream, position, can_seek
                with reading(self.name):
                    if stream is None or (span.start < position and not can_seek):
                        stack.close()
                        opened = _open_text(self.path, self.recode_from)
                        (stream, can_seek), position = stack.enter_context(opened), 0
                    if can_seek:
                        position = stream.seek(span.start)
                    for place in range(position, span.start, BLOCK_BYTES):
                        stream.read(min(BLOCK_BYTES, span.start - place))
                    text, position = stream.read(span.size), span.start + span.size
                    if zlib.crc32(text) != span.checksum:
                        raise self.changed()
                    return self.parse(text, True, span.line, wanted, ignore)[0]

            yield read

    @property
    def origin(self) -> str:
        return f"{self.name}, line"

    def signature(self) -> int:
        with reading(self.name), _open_text(self.path, self.recode_from) as (stream, _):
            return zlib.crc32(stream.read(self.start + _SIGNED_BYTES)[self.start :])

    def bad_row(self, line: int, cause: str, text: str) -> BadRow:
        return BadRow(f"{self.origin} {line}", f"{cause}: {text[:100]!r}")


class LineFile(TextFile):
    """A format in which each line that is not blank is a row, and names its own columns."""

    def rows_of(
        self, lines: list[str], numbers: Words, wanted: Collection[str], on_bad_row: OnBadRow
    ) -> TextTable:
        raise NotImplementedError

    def parse(
        self, text: bytes, is_all: bool, line: int, wanted: Collection[str], on_bad_row: OnBadRow
    ) -> tuple[TextTable, int, int]:
        # A CR at the very end may be the first half of a line's end.
        size = len(text) if is_all else max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
        raw_lines, lines, numbers = text[:size].splitlines(), [], []
        if self.encoding is None and not text[:size].isascii():
            self.encoding = encoding_of(text[:size])
        for number, raw in enumerate(raw_lines, line):
            if len(raw) > MAX_LINE_BYTES:
                check_first_line(raw, self.name, number)
            try:
                # Files that were joined with `cat` have byte-order marks inside.
                row = raw.decode(self.encoding or "ascii").lstrip("\ufeff").strip()
            except UnicodeDecodeError:
                on_bad_row(self.bad_row(number, UNDECODABLE, raw.decode(errors="replace")))
                continue
            if row:
                lines.append(row)
                numbers.append(number)
        table = self.rows_of(lines, np.array(numbers, np.int64), wanted, on_bad_row)
        return table, size, len(raw_lines)


def read_head(name: str, path: Path, options: ReadOptions) -> Head:
    with open_bytes(path) as (stream, _):
        marked = _ENCODING_OF_MARK.get(identify_sig_or_bom(stream.read(4))[1])
    given = options.encoding or marked or _remembered_encoding(path, options.habits.encoding)
    recode_from = None if given in (None, "utf-8") else given
    data = _first_lines(name, path, recode_from)
    encoding = "utf-8" if given else None if data.isascii() else encoding_of(data)
    start = 3 * data.startswith("\ufeff".encode())
    return Head(data, start, 0, recode_from, encoding).below(options.skip_lines or 0)


def _remembered_encoding(path: Path, encoding: str | None) -> str | None:
    """That of the training files, unless this file shows that it is UTF-8."""
    if encoding is None:
        return None
    with open_bytes(path) as (stream, _):
        text = stream.read(BLOCK_BYTES)
        if b"\0" in "\n".encode(encoding):
            return encoding if b"\0" in text else None
        while text and text.isascii():
            text = stream.read(BLOCK_BYTES)
        text += stream.read(BLOCK_BYTES)
    # Not one line alone: a few bytes of another encoding can be valid UTF-8 by chance.
    decoded = text.decode(errors="replace")
    others = len(decoded) - len(decoded.encode("ascii", "ignore"))
    return None if text and 10 * decoded.count("\ufffd") <= others else encoding


@contextmanager
def _open_text(path: Path, recode_from: str | None) -> Iterator[tuple[IO[bytes], bool]]:
    with open_bytes(path) as (stream, can_seek):
        if recode_from is None:
            yield stream, can_seek
        else:
            yield pa.transcoding_input_stream(pa.input_stream(stream), recode_from, "utf-8"), False


def _first_lines(name: str, path: Path, recode_from: str | None) -> bytes:
    with _open_text(path, recode_from) as (stream, _):
        head = stream.read(BLOCK_BYTES)
        require_text(head[:1024])
        while after_lines(head, 3) == len(head) <= 3 * MAX_LINE_BYTES:
            if not (more := stream.read(BLOCK_BYTES)):
                break
            head += more
        for line in range(3):
            check_first_line(head[after_lines(head, line) :], name, line + 1)
        return head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1] if stream.read(1) else head


def encoding_of(text: bytes) -> str:
    """Judges by the first line that is not ASCII, so that a later damaged one is only a bad row."""
    line = next(line for line in text.splitlines() if not line.isascii())
    # Those that can decode it, and not the likeliest, by which a lone £ in UTF-8 would be Â£.
    found = from_bytes(line, threshold=math.inf, cp_isolation=_UNMARKED, preemptive_behaviour=False)
    return "windows-1252" if [each.encoding for each in found] == ["cp1252"] else "utf-8"


def after_lines(text: bytes, lines: int) -> int:
    found = re.match(rb"(?:%s){0,%d}" % (_LINE, min(lines, len(text))), text)
    return found.end() if found else 0


def check_first_line(text: bytes, name: str, line: int) -> None:
    if after_lines(text, 1) > MAX_LINE_BYTES:
        raise InvalidArgumentError(
            f"{name}, line {line} is longer than the limit of {MAX_LINE_BYTES >> 20} MiB"
        )
