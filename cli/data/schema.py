"""What a model remembers of its training files."""

from dataclasses import dataclass, field

from ..choices import DateOrder, FileFormat
from ..columns.features import Feature
from ..columns.labels import LabelRule, LabelScale
from ..reading.options import Habits

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Schema:
    """How the training files were read, so that new files can be read alike."""

    file_format: FileFormat
    columns: tuple[str, ...]
    label: LabelRule
    features: tuple[Feature, ...]
    decimal_marks: dict[str, str]
    """For new files in which nothing tells what 1,500 means."""
    version: int = FORMAT_VERSION
    habits: Habits = field(default_factory=Habits)
    date_orders: dict[str, DateOrder] = field(default_factory=dict)
    dropped: tuple[str, ...] = ()
    label_scale: LabelScale | None = None
    partitions: tuple[str, ...] = ()
    signatures: tuple[int, ...] = ()
    """Of the files that it has learnt from, the newest first."""

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys(feature.column for feature in self.features))

    def was_dropped(self, column: str) -> bool:
        """Version 1 does not tell a column that was dropped from one that was of no use."""
        if self.version == 1:
            return column in self.columns and column not in self.used
        return column in self.dropped
