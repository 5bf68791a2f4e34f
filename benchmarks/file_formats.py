"""The time and memory of `train` and `predict` in each text format, at two sizes.

The ids are few and the windows small, so that only the reading could grow.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from large_files import measured
from timing import print_head, print_row

SIZES, COLUMNS, IDS, ROWS_AT_ONCE = (200_000, 2_000_000), 20, 1_000, 10_000
QUICK = "--model=fm --epochs=1 --no-blend --no-refit --shuffle-rows=50000"


def _joined(separator: str, value: Callable[[int], str], start: str = "%d", end: str = "") -> str:
    return separator.join([start, *map(value, range(COLUMNS))]) + end + "\n"


# Each is a row's template, and the flags that it needs.
FORMATS = {
    "CSV": (_joined(",", lambda _: "c%d"), ["--label=column1"]),
    "`::`": (_joined("::", lambda _: "c%d"), ["--label=column1"]),
    "JSON Lines": (_joined(", ", lambda n: f'"c{n}": "c%d"', '{"y": %d', "}"), ["--label=y"]),
    "libsvm": (_joined(" ", lambda n: f"{n + 1}%03d:1"), []),
    "libffm": (_joined(" ", lambda n: f"{n}:%d:1"), []),
}


def write(path: Path, template: str, rows: int) -> None:
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(rows // ROWS_AT_ONCE):
            ids = rng.integers(IDS, size=(ROWS_AT_ONCE, COLUMNS))
            labels = np.sin(ids[:, :3]).sum(axis=1) + rng.logistic(size=len(ids)) > 0
            file.write(template * len(ids) % tuple(np.column_stack([labels, ids]).ravel().tolist()))


def main() -> None:
    measures = [f"{command}, {unit}" for command in ("train", "predict") for unit in ("s", "MB")]
    print_head("Format", "Rows", "File, MB", *measures)
    with tempfile.TemporaryDirectory() as scratch:
        data, model = Path(scratch, "data"), Path(scratch, "model")
        for name, (template, flags) in FORMATS.items():
            for rows in SIZES:
                write(data, template, rows)
                common = *QUICK.split(), "--overwrite", "--out", model
                found = measured("train", data, *flags, *common), measured("predict", model, data)
                cells = [
                    f"{each:,.0f}" for seconds, peak in found for each in (seconds, peak / 1e6)
                ]
                print_row(name, f"{rows:,}", f"{data.stat().st_size / 1e6:,.0f}", *cells)
