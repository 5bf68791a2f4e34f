"""The flags of `demo`, `train` and `predict`."""

import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from ...core.checks import check_local
from ...core.errors import InvalidArgumentError
from ...core.limits import MAX_WORLD_SIZE
from ..choices import DEFAULT_MAX_EPOCHS, DEFAULT_MODEL, DeviceName, FileFormat, ModelName
from ..files import scratch_folder
from ..reading.options import ReadOptions, parse_decimal, parse_encoding, parse_separator

_DASH = Path("-")
_DEMO_FOLDER = Path("runs/demo")


def _file_option(*names: str, parse: Callable[[str], str] | None = None, **settings: Any) -> Any:
    def check(text: str | None) -> str | None:
        try:
            return text if text is None or parse is None else parse(text)
        except InvalidArgumentError as error:
            raise typer.BadParameter(str(error)) from error

    panel = "How the files are written (detected unless given)"
    return typer.Option(*names, callback=check, rich_help_panel=panel, **settings)


def _columns_option(text: str) -> Any:
    return typer.Option(metavar="A,B", help=text)


Data = Annotated[
    list[Path],
    typer.Argument(
        metavar="DATA", help="CSV, TSV or Parquet files, folders of them, or - for a pipe."
    ),
]
Separator = Annotated[
    str | None, _file_option(metavar="CHAR", parse=parse_separator, help="Or tab, or space.")
]
Encoding = Annotated[
    str | None, _file_option(metavar="NAME", parse=parse_encoding, help="Such as shift_jis.")
]
Decimal = Annotated[
    str | None, _file_option(metavar="MARK", parse=parse_decimal, help="point or comma.")
]
Header = Annotated[
    bool | None, _file_option("--header/--no-header", help="Whether the first row holds names.")
]
Quotes = Annotated[
    bool | None, _file_option("--quotes/--no-quotes", help='Whether " encloses values.')
]
SkipLines = Annotated[
    int | None, _file_option(metavar="N", min=0, max=10**9, help="Lines above the table.")
]
Names = list[str] | None
Resume = Annotated[bool, typer.Option("--resume", help="Go on with the stopped run in --out.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier run in --out.")]


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The model's folder.")] = _DEMO_FOLDER,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train on real flight data, with nothing to prepare."""
    from ..trainer.run_folder import EarlierRun
    from .demo import run_demo

    run_demo(check_local("--out", out), EarlierRun.from_flags(resume, overwrite))


def train(
    data: Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the model and metrics.")],
    label: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The column to predict. Needed except for criteo."),
    ] = None,
    positive: Annotated[
        str | None, typer.Option(metavar="VALUE", help="The label's value in positive rows.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="X", help="A row is positive if its label is >= X.")
    ] = None,
    drop: Annotated[Names, _columns_option("Columns to leave out.")] = None,
    categorical: Annotated[Names, _columns_option("Columns to treat as categories.")] = None,
    numeric: Annotated[Names, _columns_option("Columns to treat as numbers.")] = None,
    lists: Annotated[Names, _columns_option("Columns to treat as lists: a|b|c.")] = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Count bad rows and go on without them.")
    ] = False,
    file_format: Annotated[
        FileFormat, typer.Option("--format", help="criteo: a label, 13 integers, 26 categories.")
    ] = FileFormat.AUTO,
    valid: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Held-out rows; repeat the flag for each file or folder. Default: a seeded fifth "
            "of DATA.",
        ),
    ] = None,
    model: Annotated[ModelName, typer.Option(help="The kind of model.")] = DEFAULT_MODEL,
    epochs: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most epochs; training may stop earlier.")
    ] = DEFAULT_MAX_EPOCHS,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Rows per step, over all ranks. Default: by the number of rows.",
        ),
    ] = None,
    seed: Annotated[
        int,
        typer.Option(min=0, max=2**32 - 1, metavar="N", help="Fixes the split and the training."),
    ] = 0,
    ranks: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_WORLD_SIZE,
            metavar="N",
            help="Processes that train together. Default: 1, or those of the launcher.",
        ),
    ] = None,
    device: Annotated[
        DeviceName, typer.Option(help="Where the dense layers run; cuda takes a GPU for each rank.")
    ] = DeviceName.CPU,
    eager: Annotated[
        bool, typer.Option("--eager", help="Run each step as Python code, not as a traced graph.")
    ] = False,
    shuffle_rows: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Rows shuffled together. Default: about 100 MB."),
    ] = None,
    checkpoint_every: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="STEPS", help="Save this often. With --ranks, also restart lost ranks."
        ),
    ] = None,
    table_memory: Annotated[
        float | None,
        typer.Option(
            min=1e-6,
            max=1e6,
            metavar="GB",
            help="Memory for the ids' vectors; the rest go to disk, in --out. Default: no limit.",
        ),
    ] = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    separator: Separator = None,
    encoding: Encoding = None,
    header: Header = None,
    skip_lines: SkipLines = None,
    quotes: Quotes = None,
    decimal: Decimal = None,
) -> None:
    """Train a model that predicts a yes-or-no column from the other columns."""
    if label is None and file_format is not FileFormat.CRITEO:
        raise typer.BadParameter("name the column to predict", param_hint="--label")
    if positive is not None and threshold is not None:
        raise typer.BadParameter("give only one of them", param_hint="--positive and --threshold")
    if threshold is not None and not math.isfinite(threshold):
        raise typer.BadParameter(f"{threshold} is not a finite number", param_hint="--threshold")
    if table_memory is not None and math.isnan(table_memory):
        raise typer.BadParameter("nan is not a size", param_hint="--table-memory")

    from ...comm.group.discovery import world_size_in_environment

    launched = world_size_in_environment()
    if "WORLD_SIZE" in os.environ and ranks not in (None, launched):
        raise typer.BadParameter(
            f"{ranks} contradicts WORLD_SIZE={launched}; under a launcher, leave it out",
            param_hint="--ranks",
        )

    from ..columns.labels import LabelRule
    from ..columns.roles import RoleOverrides
    from ..data.prepare import Request
    from ..reading.column_names import CRITEO_LABEL
    from ..trainer.devices import require_devices
    from ..trainer.loop import Settings
    from ..trainer.run_folder import EarlierRun
    from ..trainer.task import Task, prepare_task, train_and_save

    request = Request(
        _with_standard_input(data),
        LabelRule(CRITEO_LABEL if label is None else label, positive, threshold),
        _with_standard_input(valid or []),
        RoleOverrides(drop or (), categorical or (), numeric or (), lists or ()),
        ReadOptions(file_format, separator, encoding, header, skip_lines, quotes, decimal),
        skip_bad_rows,
        seed,
    )
    budget = None if table_memory is None else round(table_memory * 1e9)
    settings = Settings(
        model, epochs, batch_size, seed, eager, shuffle_rows, checkpoint_every, device, budget
    )
    earlier, out = EarlierRun.from_flags(resume, overwrite), check_local("--out", out)
    with scratch_folder(in_job=launched > 1) as scratch, ExitStack() as held:

        def make_task() -> Task:
            require_devices(device, None if launched > 1 else ranks)
            return prepare_task(request, settings, out, earlier, scratch, held)

        if launched > 1:
            from ..trainer.ranks import train_in_job

            train_in_job(make_task)
        elif ranks is not None and ranks > 1:
            from ..trainer.local_ranks import train_on_local_ranks

            train_on_local_ranks(make_task, ranks)
        else:
            train_and_save(make_task())


def predict(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder from train or demo.")],
    data: Data,
    output: Annotated[
        Path | None, typer.Option("-o", metavar="FILE", help="Default: standard output.")
    ] = None,
    keep: Annotated[Names, _columns_option("Columns to copy to the output.")] = None,
    separator: Separator = None,
    encoding: Encoding = None,
    header: Header = None,
    skip_lines: SkipLines = None,
    quotes: Quotes = None,
    decimal: Decimal = None,
) -> None:
    """Write a CSV with one probability for each row of DATA, in order."""
    from .predict import predict_files

    options = ReadOptions(FileFormat.AUTO, separator, encoding, header, skip_lines, quotes, decimal)
    output = None if output is None or output == _DASH else check_local("-o", output)
    folder = check_local("DIR", folder)
    predict_files(folder, _with_standard_input(data), output, keep or (), options)


def _with_standard_input(paths: list[Path]) -> list[Path]:
    return [Path("/dev/stdin") if path == _DASH else check_local("DATA", path) for path in paths]
