"""A whole run of the trainer: from input files to a `Task`, and from that to a model folder."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from ... import get_world_size, load_model
from ...core.errors import InvalidArgumentError
from ..choices import ModelName
from ..data.batches import window_rows
from ..data.dataset import TRAIN, VALID, Dataset
from ..data.doubts import note_table_formats, sorted_input_note
from ..data.prepare import prepare
from ..data.request import Request
from ..data.schema import Schema
from ..files import write_atomically, write_json
from ..reading.column_names import plain
from ..reading.streams import files_in
from ..terminal import note, say
from . import report, run_folder
from .checkpoints import FINAL, ResumePoint, resume_point
from .learning_curve import learning_curve_png
from .loop import Fit, Settings, fit
from .model_folder import (
    check_output_folder,
    is_model_file,
    knowledge_of,
    read_earlier_model,
    save_model,
)
from .run_folder import EarlierRun, RunRecord, flags_of, is_run_file
from .stopping import Stopped

METRICS_FILE = "metrics.json"
CURVE_FILE = "learning_curve.png"
REPORT_FILES = (METRICS_FILE, CURVE_FILE)


@dataclass(frozen=True)
class Task:
    """All that training needs, once the input has been read and accepted."""

    dataset: Dataset
    schema: Schema
    settings: Settings
    out: Path
    skipped_rows: int
    record: RunRecord
    # Absolute, since ranks that start in different folders must name one for their rows on disk.
    checkpoints: Path


def starting_from(
    folder: Path, request: Request, settings: Settings, name: ModelName | None
) -> tuple[Request, Settings]:
    """The label and the kind of model are the earlier model's, unless flags give them."""
    model, schema = read_earlier_model(folder)
    label, before = request.label, schema.label
    if not label.column or plain(label.column) == plain(before.column):
        has_rule = label.positive is not None or label.needs_numbers
        label = replace(label if has_rule else before, column=label.column or before.column)
    if label.is_numeric != before.is_numeric or name not in (None, model.name):
        kind = "a regression" if before.is_numeric else "a yes-or-no label"
        raise InvalidArgumentError(
            f"the model in {folder} is {model.name} for {kind}, and --start-from cannot change that"
        )
    if label.is_numeric and request.group is not None:
        raise InvalidArgumentError(f"--group needs a yes-or-no label, and {folder} is a regression")
    if model.state is None:
        note(
            f"the model in {folder} is of version 1, which keeps no training state: its ids' "
            "weights and vectors are taken over, and its dense layers begin anew"
        )
    knows = knowledge_of(load_model(model.export, mmap=True), schema)
    request = replace(request, label=label, earlier=schema, earlier_knows=knows)
    return request, replace(settings, model=model.name, earlier=model)


def prepare_task(
    request: Request,
    settings: Settings,
    out: Path,
    earlier: EarlierRun,
    scratch: Path,
    held: ExitStack,
) -> Task:
    """Reads the input and locks `out`. `scratch` and `held` must last until training has ended."""
    check_output_folder(out, REPORT_FILES)
    if run_folder.resumes_version_1(out, earlier):
        request = replace(request, resumes_version_1=True)
        settings = replace(settings, refit=False, blend=False)
    flags = flags_of(request, settings)
    run_folder.run_to_resume(out, flags, earlier)  # raises before the data is read
    note_table_formats([*request.paths, *request.valid_paths], note)
    request = replace(
        request,
        paths=_without_outputs(request.paths, out),
        valid_paths=_without_outputs(request.valid_paths, out),
    )
    with report.reading_progress() as on_rows:
        prepared = prepare(request, scratch, note, on_rows)
    dataset = prepared.dataset
    record = run_folder.claim(out, flags, dataset, earlier, held)
    checkpoints = out.absolute() / record.checkpoints
    has_begun = record.finished or run_folder.has_checkpoint(checkpoints)
    if earlier is EarlierRun.RESUME and not has_begun:
        note(f"{out} holds no checkpoint to resume from; starting from the beginning")
    if warning := sorted_input_note(dataset, window_rows(dataset, settings.shuffle_rows)):
        note(warning)
    report.show_dataset(dataset, prepared.roles)
    if request.earlier is not None:
        report.show_changes(request.earlier.features, dataset.features)
    return Task(dataset, prepared.schema, settings, out, prepared.skipped_rows, record, checkpoints)


def _without_outputs(paths: Sequence[Path], out: Path) -> Sequence[Path]:
    """The input files, less what an earlier run wrote: `out` may lie in a folder of data."""
    reports = {(out / name).resolve() for name in REPORT_FILES}

    def is_output(file: Path) -> bool:
        return file.resolve() in reports or is_model_file(out, file) or is_run_file(out, file)

    return [file for file in files_in(paths) if not is_output(file)] or paths


def train_and_save(task: Task) -> None:
    """What rank 0 does, alone or in a job."""
    if task.record.finished:
        say(f"The run in {task.out} has finished already; its model is left as it is.")
        return
    result, out = _fit_with_progress(task), task.out
    save_model(out, result, task.schema, task.checkpoints / FINAL)
    write_json(out / METRICS_FILE, _metrics(task, result))
    title = f"{task.settings.model}, {task.schema.label}: held-out {report.headline(result.best)}"
    write_atomically(out / CURVE_FILE, learning_curve_png(result.epochs, result.best, title))
    run_folder.finish(out, task.record)
    report.show_fit(result, task.dataset, task.settings.refit)
    say(f"Saved the model, {METRICS_FILE} and {CURVE_FILE} in {out}")


def note_how_to_resume(task: Task) -> None:
    if point := resume_point(task.checkpoints):
        note(
            f"the run is saved in {task.out} as of {_describe(point)}; to go on, repeat the "
            "command with --resume"
        )


def _fit_with_progress(task: Task) -> Fit:
    if point := resume_point(task.checkpoints):
        note(f"resuming from {_describe(point)}")
        if len(point.losses) != get_world_size():
            note(
                f"the number of ranks was {len(point.losses)} and is now {get_world_size()}, so "
                "the model will match an uninterrupted run's only within rounding"
            )
    try:
        with report.training_progress() as bar:
            return fit(task.dataset, task.settings, task.checkpoints, bar)
    except Stopped:
        note_how_to_resume(task)
        raise


def _describe(point: ResumePoint) -> str:
    epoch, step = point.position.epoch, point.position.step
    place = f"step {step:,} of epoch {epoch}" if step else f"the end of epoch {epoch - 1}"
    return f"{place} of the refit" if point.is_refitting else place


def _metrics(task: Task, result: Fit) -> dict[str, Any]:
    names = ("rmse", "mae") if task.dataset.label.is_numeric else ("auc", "log_loss")
    scores = {name: getattr(result.best, name) for name in names}
    if result.groups is not None:
        scores |= dict(zip(("group_auc", "groups", "group_rows"), result.groups, strict=True))
    if (split := task.dataset.time_split) is not None:
        scores["held_out_from"] = split.shown
    return {
        **scores,
        "train_rows": task.dataset.rows(TRAIN),
        "valid_rows": task.dataset.rows(VALID),
        "skipped_rows": task.skipped_rows,
        "samples_per_second": result.samples_per_second,
        "model": task.settings.model,
        "seed": task.settings.seed,
        "batch_size": result.batch_size,
        "ranks": get_world_size(),
        "best_epoch": result.best.number,
        "network_share": result.best.network_share,
        "refit": task.settings.refit,
        "epochs": msgspec.to_builtins(result.epochs),
        "tables": [
            {"column": feature.column, "role": report.role_of(feature), **size._asdict()}
            for feature, size in zip(task.schema.features, result.model.table_sizes(), strict=True)
        ],
    }
