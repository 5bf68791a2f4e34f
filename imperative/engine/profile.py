"""`profile()`: where the time of Sparseloom's ops goes."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...core import profiling
from ...core.checks import check_local
from ...core.errors import InvalidArgumentError
from ...core.profiling import Recording
from ..tracing.context import refuse_in_trace

_OUTSIDE = "(outside ops)"


class Profile:
    """What `profile()` has recorded. GPU times are there once its block has ended."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def rows(self) -> list[dict[str, Any]]:
        """Return the totals, the slowest op first, each op followed by its phases.

        Returns:
            Dicts of `op`, `phase` (empty for the whole op), `calls`, `cpu_ms` and `gpu_ms`.
        """
        rows: dict[tuple[str, str], dict[str, Any]] = {}
        for span in list(self._recording.spans):
            op = span.op or _OUTSIDE
            for phase in ("", span.phase):
                empty = {"op": op, "phase": phase, "calls": 0, "cpu_ms": 0.0, "gpu_ms": 0.0}
                row = rows.setdefault((op, phase), empty)
            row["gpu_ms" if span.on_gpu else "cpu_ms"] += 1000 * span.seconds
            # An op on a GPU has two spans, and a copy has one.
            row["calls"] += not span.on_gpu or bool(span.phase)

        def order(row: dict[str, Any]) -> tuple[Any, ...]:
            return -rows[row["op"], ""]["cpu_ms"], row["op"], bool(row["phase"]), -row["cpu_ms"]

        return sorted(rows.values(), key=order)

    def table(self) -> str:
        """Return `rows()` as aligned text. `str(profile)` gives the same."""
        lines = [("Op and phase", "Calls", "CPU ms", "GPU ms")]
        for row in self.rows():
            name = f"  {row['phase']}" if row["phase"] else row["op"]
            times = [f"{row[key]:.3f}" if row[key] else "" for key in ("cpu_ms", "gpu_ms")]
            lines.append((name, str(row["calls"] or ""), times[0], times[1]))
        width = max(len(line[0]) for line in lines)
        return "\n".join(f"{a:<{width}}{b:>8}{c:>12}{d:>12}".rstrip() for a, b, c, d in lines)

    __str__ = table

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a file for ui.perfetto.dev or chrome://tracing, with a track for each thread.

        Args:
            path: The JSON file to write.

        Raises:
            InvalidArgumentError: It cannot be written.
        """
        spans, process = list(self._recording.spans), os.getpid()
        tracks = {name: n for n, name in enumerate(dict.fromkeys(span.track for span in spans))}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": process, "tid": n, "args": {"name": name}}
            for name, n in tracks.items()
        ]
        for span in spans:
            times = {"ts": 1e6 * (span.start - self._recording.started), "dur": 1e6 * span.seconds}
            names = {"name": span.phase or span.op, "cat": "phase" if span.phase else "op"}
            events.append({"ph": "X", "pid": process, "tid": tracks[span.track], **names, **times})
        try:
            check_local("a trace's path", path).write_text(json.dumps({"traceEvents": events}))
        except (OSError, TypeError) as error:
            raise InvalidArgumentError(f"cannot write the trace to {path!r}: {error}") from error


@contextmanager
def profile() -> Iterator[Profile]:
    """Time every op that this process runs in the block, in any thread, and its phases.

    Yields:
        The `Profile`.

    Raises:
        InvalidArgumentError: A profile is running already.
        TraceError: It is called in a traced function.

    Example:
        >>> embedding = sl.Embedding(4)
        >>> with sl.profile() as profile:
        ...     rows = embedding(torch.tensor([7]))
        >>> profile.rows()[0]["op"]
        'PooledLookup'
    """
    refuse_in_trace("profiling")
    if profiling.recording is not None:
        raise InvalidArgumentError("a profile is running already; end it before the next")
    recording = profiling.recording = Recording()
    try:
        yield Profile(recording)
    finally:
        profiling.recording = None
        recording.finish()
