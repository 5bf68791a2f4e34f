"""Notes on what looks wrong in the training data, though it can be read."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np

from ..columns.categories import SCIENTIFIC
from ..columns.features import CategoricalFeature, Feature, ListFeature
from ..columns.lists import list_ids
from ..columns.roles import UNIQUE, ColumnRole
from ..columns.sample import RowSample
from ..reading.opening import AnyFile
from ..reading.text_table import listing, matches, select
from .dataset import TRAIN, Block, Dataset

# A window that should hold 40 rows of a class holds under 10 by chance once in 200 million times.
_LEAST_EXPECTED_ROWS = 40
_SHORTFALL = 4

Notify = Callable[[str], None]


def note_repeated_files(
    files: Sequence[AnyFile], valid_files: Sequence[AnyFile], notify: Notify
) -> None:
    trained_on = Counter(file.path for file in files)
    if valid_files:
        leaking = [file for file in valid_files if file.path in trained_on]
    else:
        leaking = [file for file in files if trained_on[file.path] > 1]
    if leaking:
        notify(
            f"{leaking[0].name} is named twice, so its rows are both trained on and held out, and "
            "the scores will be too good"
        )


def note_learnt_files(
    files: Sequence[AnyFile], signatures: Collection[int], notify: Notify
) -> None:
    if known := next((file for file in files if file.signature() in signatures), None):
        notify(
            f"{known.name} begins like a file that the earlier model has learnt from. If held-out "
            "rows were among those, the scores will be too good; give new rows with --valid or "
            "--split-at"
        )


def note_table_formats(paths: Sequence[Path], notify: Notify) -> None:
    for path in paths:
        if (path / "_delta_log").is_dir():
            notify(
                f"{path} is a Delta Lake table, whose log is not read: rows that were changed or "
                "deleted count too, unless it has been vacuumed"
            )


def note_absent_columns(
    valid_files: Sequence[AnyFile], features: Sequence[Feature], notify: Notify
) -> None:
    used = dict.fromkeys(feature.column for feature in features)
    for file in valid_files:
        if absent := [name for name in used if file.constants.get(name) == ""]:
            notify(f"no row of {file.name} has {listing(absent)}; read as missing")
            return


def note_doubtful_columns(roles: Sequence[ColumnRole], sample: RowSample, notify: Notify) -> None:
    for role in roles:
        name, feature = role.column, next(iter(role.features), None)
        if role.reason == UNIQUE:
            notify(f"{name} is {UNIQUE}, so it is left out; --categorical {name} would keep it")
        elif isinstance(feature, ListFeature):
            text = sample.text(name)
            sizes = list_ids(text, separator=feature.separator).value_lengths().to_numpy()
            if sizes.max() == 1:
                notify(
                    f"{name} is read as lists, but no value splits into items, as "
                    f"{text[int(sizes.argmax())].as_py()[:60]!r} does not; if it should, pass "
                    "--list-separator"
                )
        elif isinstance(feature, CategoricalFeature):
            text = sample.text(name).unique()
            rounded = select(text, matches(text, SCIENTIFIC) & matches(text, r"\.\d+[eE]\+[1-9]\d"))
            if len(rounded):
                notify(
                    f"{name} holds ids such as {rounded[0].as_py()}, which have probably lost "
                    "digits in a spreadsheet or a float"
                )


def sorted_input_note(dataset: Dataset, window_rows: int) -> str | None:
    for run in [] if dataset.label.is_numeric else dataset.runs():
        if _lacks_a_class_somewhere(run, window_rows, dataset.positive_share):
            return (
                f"{dataset.files[run[0].file].name} looks sorted by {dataset.label.column}, and "
                f"it can only be read in order, {window_rows:,} rows at a time, so the model may "
                "learn badly. Shuffle its rows, save it as plain UTF-8 text, or raise "
                "--shuffle-rows"
            )
    return None


def _lacks_a_class_somewhere(run: Sequence[Block], window_rows: int, share: float) -> bool:
    sizes = np.array([block.rows[TRAIN] for block in run])
    if len(run) == 1 or sizes.sum() <= window_rows:
        return False
    windows = (sizes.cumsum() - sizes) // window_rows
    rows = np.bincount(windows, sizes)
    positives = np.bincount(windows, [block.positives for block in run])
    found, expected = np.array([positives, rows - positives]), np.outer([share, 1 - share], rows)
    return bool(((expected >= _LEAST_EXPECTED_ROWS) & (_SHORTFALL * found < expected)).any())
