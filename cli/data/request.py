"""What `train` was asked to read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...core.errors import InvalidArgumentError
from ..columns.labels import LabelRule
from ..columns.roles import RoleOverrides
from ..reading.options import ReadOptions
from .schema import Schema
from .spellings import IsKnown


class NoLabelError(InvalidArgumentError):
    """No label was named, and the files' format has none of its own."""


@dataclass(frozen=True)
class Request:
    paths: Sequence[Path]
    label: LabelRule
    """Its column is empty if none was named."""
    valid_paths: Sequence[Path] = ()
    overrides: RoleOverrides = field(default_factory=RoleOverrides)
    options: ReadOptions = field(default_factory=ReadOptions)
    skip_bad_rows: bool = False
    seed: int = 0
    histories: Sequence[tuple[str, str]] = ()
    """Columns of lists, each with the column whose items it holds."""
    split_by: str | None = None
    split_at: str | None = None
    group: str | None = None
    earlier: Schema | None = None
    """That of the model to start from."""
    earlier_knows: IsKnown | None = None
    resumes_version_1: bool = False
    """Such a run must find the roles that it began with, so nothing newer is inferred."""
