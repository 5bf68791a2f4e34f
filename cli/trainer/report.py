"""What the trainer shows: the columns' roles, progress bars and the final scores."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, TimeElapsedColumn

from ..columns.features import Feature, ListFeature, MomentFeature, NumericFeature, TimeFeature
from ..columns.roles import ColumnRole
from ..columns.times import DAY, HOUR
from ..data.dataset import TRAIN, VALID, Dataset
from ..reading.text_table import listing
from ..terminal import new_console, new_table, note, say
from .checkpoints import Epoch
from .loop import Fit, Watcher


def show_dataset(dataset: Dataset, roles: Sequence[ColumnRole]) -> None:
    split, label = dataset.time_split, dataset.label
    which = "" if split is None else f", from {split.column} {split.shown} on"
    kind = "a number" if label.is_numeric else f"{dataset.positive_share:.1%} of rows"
    say(
        f"{dataset.rows(TRAIN):,} rows to train on, {dataset.rows(VALID):,} held out{which}. "
        f"Label: {label} ({kind})."
    )
    table = new_table(["column", "role", "why"])
    for role in roles:
        description = " + ".join(map(_describe, role.features)) or "left out"
        table.add_row(role.column, description, role.reason)
    new_console().print(table)


def show_changes(before: Sequence[Feature], now: Sequence[Feature]) -> None:
    """What a run cannot take over from the model that it starts from."""
    for words, own, others in (("New", now, before), ("No longer used", before, now)):
        if columns := dict.fromkeys(each.column for each in own if each not in others):
            say(f"{words}: {listing(columns)}")


class TrainingProgress(Watcher):
    """One bar for the work in hand, under a line for each finished epoch."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._task = progress, progress.add_task("starting", total=None)

    def begin(self, work: str, rows: int) -> None:
        self._progress.reset(self._task, description=work, total=rows)

    def advance(self, rows: int) -> None:
        self._progress.advance(self._task, rows)

    def finish_epoch(self, epoch: Epoch) -> None:
        if epoch.auc is None:
            loss = f"RMSE {epoch.train_rmse:.5g}  held-out RMSE {epoch.rmse:.5g}"
            scores = f"{loss}  MAE {epoch.mae:.5g}"
        else:
            loss = f"log-loss {epoch.train_log_loss:.4f}  held-out log-loss {epoch.log_loss:.4f}"
            scores = f"{loss}  AUC {epoch.auc:.4f}"
        self._progress.console.print(f"epoch {epoch.number:>2}  training {scores}", soft_wrap=True)


@contextmanager
def _progress(*columns: str | ProgressColumn) -> Iterator[Progress]:
    console = new_console(stderr=True)
    progress = Progress(*columns, TimeElapsedColumn(), console=console, transient=True)
    # Not `disable=True`, with which older versions of rich still print an empty line.
    with progress if console.is_terminal else nullcontext():
        yield progress


@contextmanager
def training_progress() -> Iterator[TrainingProgress]:
    with _progress("{task.description}", BarColumn(), MofNCompleteColumn(), "rows") as progress:
        yield TrainingProgress(progress)


@contextmanager
def reading_progress() -> Iterator[Callable[[int], None]]:
    with _progress("checked {task.completed:,.0f} rows") as progress:
        yield functools.partial(progress.advance, progress.add_task("", total=None))


def show_fit(fit: Fit, dataset: Dataset, is_refitted: bool) -> None:
    table = new_table(["table", "role"], right_aligned=["rows", "memory"])
    sizes = fit.model.table_sizes()
    for feature, size in zip(dataset.features, sizes, strict=True):
        table.add_row(feature.column, role_of(feature), f"{size.rows:,}", decimal(size.bytes))
    table.add_section()
    total_rows, total_bytes = map(sum, zip(*sizes, strict=True))
    table.add_row("all", "", f"{total_rows:,}", decimal(total_bytes))
    new_console().print(table)
    best = fit.best
    blend = (
        f" times {best.network_share:g}, blended with a regression" if fit.has_regression else ""
    )
    say(f"Kept epoch {best.number} of {len(fit.epochs)} ({fit.model.name}{blend}).")
    if is_refitted:
        say("The saved model has then learnt from the held-out rows too; these scores came before.")
    if best.auc is None:
        lines = {"Held-out RMSE": f"{best.rmse:.5g}", "Held-out MAE": f"{best.mae:.5g}"}
    else:
        lines = {"Held-out AUC": f"{best.auc:.4f}", "Held-out log-loss": f"{best.log_loss:.4f}"}
    if (groups := fit.groups) is not None and groups.auc is None:
        note(f"no {dataset.group} has held-out rows of both classes, so there is no AUC in groups")
    elif groups is not None:
        counted = f"{groups.groups:,} of {dataset.group} with both classes, {groups.rows:,} rows"
        lines["AUC within groups"] = f"{groups.auc:.4f} ({counted})"
    lines["Samples a second"] = f"{fit.samples_per_second:,.0f}"
    for number, (name, value) in enumerate(lines.items()):
        new_console().print(f"{name:<19}{value}", style=None if number else "bold", soft_wrap=True)


def headline(epoch: Epoch) -> str:
    return f"RMSE {epoch.rmse:.5g}" if epoch.auc is None else f"AUC {epoch.auc:.4f}"


def role_of(feature: Feature) -> str:
    if isinstance(feature, MomentFeature):
        return {DAY: "exact day", HOUR: "exact hour"}.get(feature.seconds, "exact time")
    if isinstance(feature, ListFeature) and feature.history_of is not None:
        return "history"
    return feature.part if isinstance(feature, TimeFeature) else feature.role


def _describe(feature: Feature) -> str:
    if type(feature) is NumericFeature:
        return f"{feature.role} ({len(feature.edges) + 1} buckets)"
    if isinstance(feature, ListFeature):
        shared = "" if feature.history_of is None else f" of {feature.history_of}"
        return f"{role_of(feature)}{shared}, split at {feature.separator!r}"
    return role_of(feature)
