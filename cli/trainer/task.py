"""A whole run of the trainer: from input files to a `Task`, and from that to a model folder."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ... import get_world_size
from ..data.batches import window_rows
from ..data.dataset import TRAIN, VALID, Dataset
from ..data.prepare import Request, prepare, sorted_input_note
from ..files import write_atomically, write_json
from ..reading.streams import files_in
from ..terminal import note, say
from . import report, run_folder
from .checkpoints import ResumePoint, resume_point
from .learning_curve import learning_curve_png
from .loop import Fit, Settings, fit
from .model_folder import Schema, check_output_folder, is_model_file, save_model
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
    flags = flags_of(request, settings)
    run_folder.run_to_resume(out, flags, earlier)  # raises before the data is read
    request = replace(
        request,
        paths=_without_outputs(request.paths, out),
        valid_paths=_without_outputs(request.valid_paths, out),
    )
    with report.reading_progress() as on_rows:
        prepared = prepare(request, scratch, note, on_rows)
    dataset, first = prepared.dataset, prepared.dataset.files[0]
    record = run_folder.claim(out, flags, dataset, earlier, held)
    checkpoints = out.absolute() / record.checkpoints
    has_begun = record.finished or run_folder.has_checkpoint(checkpoints)
    if earlier is EarlierRun.RESUME and not has_begun:
        note(f"{out} holds no checkpoint to resume from; starting from the beginning")
    if warning := sorted_input_note(dataset, window_rows(dataset, settings.shuffle_rows)):
        note(warning)
    report.show_dataset(dataset, prepared.roles)
    file_format, marks = request.options.file_format, first.decimal_marks()
    schema = Schema(file_format, first.columns, dataset.label, dataset.features, marks)
    return Task(dataset, schema, settings, out, prepared.skipped_rows, record, checkpoints)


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
    save_model(out, result.model, task.schema)
    write_json(out / METRICS_FILE, _metrics(task, result))
    title = f"{task.settings.model}, {task.schema.label}: held-out AUC {result.best.auc:.4f}"
    write_atomically(out / CURVE_FILE, learning_curve_png(result.epochs, result.best, title))
    run_folder.finish(out, task.record)
    report.show_fit(result, task.schema.features)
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
    first_epoch = point.position.epoch if point else 1
    try:
        with report.epoch_progress(task.dataset.rows(TRAIN), first_epoch) as bar:
            return fit(task.dataset, task.settings, task.checkpoints, bar.advance, bar.finish_epoch)
    except Stopped:
        note_how_to_resume(task)
        raise


def _describe(point: ResumePoint) -> str:
    epoch, step = point.position.epoch, point.position.step
    return f"step {step:,} of epoch {epoch}" if step else f"the end of epoch {epoch - 1}"


def _metrics(task: Task, result: Fit) -> dict[str, Any]:
    return {
        "auc": result.best.auc,
        "log_loss": result.best.log_loss,
        "train_rows": task.dataset.rows(TRAIN),
        "valid_rows": task.dataset.rows(VALID),
        "skipped_rows": task.skipped_rows,
        "samples_per_second": result.samples_per_second,
        "model": task.settings.model,
        "seed": task.settings.seed,
        "batch_size": result.batch_size,
        "ranks": get_world_size(),
        "best_epoch": result.best.number,
        "epochs": [asdict(epoch) for epoch in result.epochs],
        "tables": [
            {"column": feature.column, "role": feature.role, **size._asdict()}
            for feature, size in zip(task.schema.features, result.model.table_sizes(), strict=True)
        ],
    }
