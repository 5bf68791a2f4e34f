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
from ..choices import (
    DEFAULT_MAX_EPOCHS,
    DEFAULT_MODEL,
    DateOrder,
    DeviceName,
    FileFormat,
    ModelName,
)
from ..files import scratch_folder
from ..reading.options import (
    ReadOptions,
    parse_decimal,
    parse_encoding,
    parse_names,
    parse_separator,
)

_DASH = Path("-")
_DEMO_FOLDER = Path("runs/demo")
_FILES_PANEL = "How the files are written (detected unless given)"


def _file_option(*names: str, parse: Callable[[str], str] | None = None, **settings: Any) -> Any:
    def check(text: str | None) -> str | None:
        try:
            return text if text is None or parse is None else parse(text)
        except InvalidArgumentError as error:
            raise typer.BadParameter(str(error)) from error

    return typer.Option(*names, callback=check, rich_help_panel=_FILES_PANEL, **settings)


def _columns_option(text: str) -> Any:
    return typer.Option(metavar="A,B", help=text)


Data = Annotated[
    list[Path],
    typer.Argument(
        metavar="DATA",
        help="CSV, TSV, Parquet, JSON Lines or libsvm files, folders of them, or - for a pipe.",
    ),
]
Separator = Annotated[
    str | None, _file_option(metavar="TEXT", parse=parse_separator, help="Or tab, or space.")
]
ListSeparator = Annotated[
    str | None, _file_option(metavar="TEXT", parse=parse_separator, help="Between a list's items.")
]
ColumnNames = Annotated[
    str | None, _file_option(metavar="A,B", help="The columns' names, if there is no header.")
]
Format = Annotated[
    FileFormat,
    typer.Option(
        "--format",
        rich_help_panel=_FILES_PANEL,
        help="csv is any delimited text. criteo is a label, 13 integers and 26 categories.",
    ),
]
Dates = Annotated[
    DateOrder | None, typer.Option(rich_help_panel=_FILES_PANEL, help="What 01/02/24 means.")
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
        typer.Option(metavar="COLUMN", help="The column to predict, unless the format has one."),
    ] = None,
    positive: Annotated[
        str | None, typer.Option(metavar="VALUE", help="The label's value in positive rows.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="X", help="A row is positive if its label is >= X.")
    ] = None,
    regression: Annotated[
        bool, typer.Option("--regression", help="Predict the label's number itself.")
    ] = False,
    drop: Annotated[Names, _columns_option("Columns to leave out.")] = None,
    categorical: Annotated[Names, _columns_option("Columns to treat as categories.")] = None,
    numeric: Annotated[Names, _columns_option("Columns to treat as numbers.")] = None,
    lists: Annotated[Names, _columns_option("Columns to treat as lists, such as a|b|c.")] = None,
    times: Annotated[Names, _columns_option("Columns to treat as dates or times.")] = None,
    history: Annotated[
        Names,
        typer.Option(metavar="LIST=ITEM", help="A column of lists that shares ITEM's vectors."),
    ] = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Count bad rows and go on without them.")
    ] = False,
    file_format: Format = FileFormat.AUTO,
    valid: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Held-out rows; repeat the flag for each file or folder. Default: a seeded fifth "
            "of DATA.",
        ),
    ] = None,
    split_by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Hold out the latest fifth by this time.")
    ] = None,
    split_at: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="With --split-by: hold out from this time on."),
    ] = None,
    refit: Annotated[
        bool | None,
        typer.Option(help="In the end, train on the held-out rows too. Default: unless --valid."),
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Also report the AUC within groups, such as users."),
    ] = None,
    start_from: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Go on from this earlier model.")
    ] = None,
    model: Annotated[
        ModelName | None, typer.Option(help="The kind of model.", show_default=DEFAULT_MODEL.value)
    ] = None,
    blend: Annotated[
        bool, typer.Option(help="Blend the network with a regression on the ids, as a rule better.")
    ] = True,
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
    names: ColumnNames = None,
    list_separator: ListSeparator = None,
    date_order: Dates = None,
) -> None:
    """Train a model that predicts a yes-or-no or numeric column from the other columns."""
    _refuse_together(positive=positive, threshold=threshold, regression=regression or None)
    _refuse_together(group=group, regression=regression or None)
    _refuse_together(valid=valid or None, split_by=split_by)
    if split_at is not None and split_by is None:
        raise typer.BadParameter("name its column with --split-by", param_hint="--split-at")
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
    from ..data.request import NoLabelError, Request
    from ..trainer.devices import require_devices
    from ..trainer.loop import Settings
    from ..trainer.run_folder import EarlierRun
    from ..trainer.task import Task, prepare_task, starting_from, train_and_save

    written = file_format, separator, encoding, header, skip_lines, quotes, decimal
    request = Request(
        _with_standard_input(data),
        LabelRule(label or "", positive, threshold, regression),
        _with_standard_input(valid or []),
        RoleOverrides(drop or (), categorical or (), numeric or (), lists or (), times or ()),
        ReadOptions(
            *written, None if names is None else parse_names(names), list_separator, date_order
        ),
        skip_bad_rows,
        seed,
        [_history(each) for value in history or () for each in value.split(",")],
        split_by,
        split_at,
        group,
    )
    budget = None if table_memory is None else round(table_memory * 1e9)
    settings = Settings(
        model or DEFAULT_MODEL,
        epochs,
        batch_size,
        seed,
        eager,
        shuffle_rows,
        checkpoint_every,
        device,
        budget,
        refit=not valid if refit is None else refit,
        blend=blend,
    )
    earlier, out = EarlierRun.from_flags(resume, overwrite), check_local("--out", out)
    with scratch_folder(in_job=launched > 1) as scratch, ExitStack() as held:

        def make_task() -> Task:
            require_devices(device, None if launched > 1 else ranks)
            asked = request, settings
            if start_from is not None:
                asked = starting_from(check_local("--start-from", start_from), *asked, model)
            try:
                return prepare_task(*asked, out, earlier, scratch, held)
            except NoLabelError as error:
                if launched > 1:
                    raise
                raise typer.BadParameter(str(error), param_hint="--label") from error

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
        Path | None,
        typer.Option(
            "-o", metavar="FILE", help="CSV, or Parquet by its name. Default: standard output."
        ),
    ] = None,
    keep: Annotated[Names, _columns_option("Columns to copy to the output.")] = None,
    separator: Separator = None,
    encoding: Encoding = None,
    header: Header = None,
    skip_lines: SkipLines = None,
    quotes: Quotes = None,
    decimal: Decimal = None,
    file_format: Format = FileFormat.AUTO,
    names: ColumnNames = None,
    list_separator: ListSeparator = None,
    date_order: Dates = None,
) -> None:
    """Write one probability, or a regression's prediction, for each row of DATA, in order."""
    from .predict import predict_files

    written = file_format, separator, encoding, header, skip_lines, quotes, decimal
    given_names = None if names is None else parse_names(names)
    options = ReadOptions(*written, given_names, list_separator, date_order)
    output = None if output is None or output == _DASH else check_local("-o", output)
    folder = check_local("DIR", folder)
    predict_files(folder, _with_standard_input(data), output, keep or (), options)


def _refuse_together(**values: object) -> None:
    given = [f"--{name.replace('_', '-')}" for name, value in values.items() if value is not None]
    if len(given) > 1:
        raise typer.BadParameter("give only one of them", param_hint=" and ".join(given))


def _history(text: str) -> tuple[str, str]:
    own, _, item = map(str.strip, text.partition("="))
    if not own or not item:
        message = f"give two columns, as in seen_items=item_id; not {text!r}"
        raise typer.BadParameter(message, param_hint="--history")
    return own, item


def _with_standard_input(paths: list[Path]) -> list[Path]:
    return [Path("/dev/stdin") if path == _DASH else check_local("DATA", path) for path in paths]
