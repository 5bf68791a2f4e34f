"""The training loop, the same on one rank and on many.

It finds the best number of epochs on the held-out rows, and then trains on those rows too.
"""

import math
import os
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch

from ... import (
    all_reduce_sum,
    broadcast,
    broadcast_parameters,
    get_rank,
    get_world_size,
    group_barrier,
    prefetch,
)
from ...comm.hosts import usable_cores
from ..choices import DeviceName, ModelName
from ..data.batches import Batch, BatchReader, Position, whole_windows, window_rows
from ..data.dataset import ALL, TRAIN, VALID, Dataset
from .checkpoints import Checkpoints, Epoch, Progress
from .devices import take_device
from .held_out import held_out_scores, scores_in_groups
from .metrics import GroupScores
from .models import Budget, Model
from .regression.model import Regression
from .speed import Stopwatch
from .step import make_optimizers, make_step
from .stopping import Stopped, StopRequests
from .warm_start import EarlierModel, start_from

STEPS_PER_EPOCH = 128
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 32, 1024
PATIENCE_EPOCHS = 2
# Short epochs need more: an interaction can take a few hundred steps to show at all.
PATIENCE_STEPS = 400
# Checking for a stop signal takes a collective, which is too slow for every step.
STEPS_BETWEEN_STOPS = 8


@dataclass(frozen=True)
class Settings:
    model: ModelName
    max_epochs: int
    batch_size: int | None
    seed: int
    eager: bool = False
    shuffle_rows: int | None = None
    checkpoint_every: int | None = None
    device: DeviceName = DeviceName.CPU
    table_memory: int | None = None
    refit: bool = False
    """Whether the held-out rows are trained on in the end."""
    earlier: EarlierModel | None = None
    blend: bool = True
    """Whether a regression is fitted beside the network."""


@dataclass(frozen=True)
class Fit:
    model: Model
    """On the CPU. On rank 0 it is ready to export."""
    epochs: list[Epoch]
    best: Epoch
    batch_size: int
    divisor: int
    has_regression: bool
    samples_per_second: float
    groups: GroupScores | None


class Watcher:
    """Is told how the training goes."""

    def begin(self, work: str, rows: int) -> None:
        pass

    def advance(self, rows: int) -> None:
        pass

    def finish_epoch(self, epoch: Epoch) -> None:
        pass


def default_batch_size(rows: int) -> int:
    power_of_two = 1 << max(0, round(math.log2(rows / STEPS_PER_EPOCH)))
    return min(max(power_of_two, MIN_BATCH_SIZE), MAX_BATCH_SIZE)


def training_threads(device: DeviceName, ranks: int = 1) -> int:
    """For each of this host's ranks.

    On a CPU one by default: these small layers gain little from threads, which stall on a busy
    host. Beside a GPU the threads only serve the tables, whose kernels never wait for a late one.
    """
    if "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    return 1 if device is DeviceName.CPU else max(usable_cores() // ranks, 1)


def fit(
    dataset: Dataset, settings: Settings, checkpoints: Path, watcher: Watcher | None = None
) -> Fit:
    """Trains, resuming from `checkpoints`. Every rank calls this with the same arguments.

    After Ctrl-C or SIGTERM it saves there, and raises `Stopped`.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(training_threads(settings.device))
    try:
        with StopRequests() as stop_requests:
            watcher = watcher or Watcher()
            return _Training(dataset, settings, checkpoints, watcher, stop_requests).run()
    finally:
        torch.set_num_threads(threads)


class _Training:
    def __init__(
        self,
        dataset: Dataset,
        settings: Settings,
        checkpoints: Path,
        watcher: Watcher,
        stop_requests: StopRequests,
    ) -> None:
        self._dataset, self._settings, self._watcher = dataset, settings, watcher
        self._stop_requests = stop_requests
        rows, earlier = dataset.rows(TRAIN), settings.earlier
        self._batch_size = size = min(settings.batch_size or default_batch_size(rows), rows)
        self._divisor = divisor = (earlier and earlier.divisor) or size
        self._device = take_device(settings.device)
        torch.manual_seed(settings.seed)
        budget = settings.table_memory and Budget(settings.table_memory, checkpoints / "rows")
        model = Model.for_features(settings.model, dataset.features, budget or None, settings.blend)
        if not dataset.label.is_numeric:
            model.bias.data.copy_(torch.tensor(dataset.positive_share).logit())
        broadcast_parameters(model)
        self._model, self._optimizers = model.to(self._device), make_optimizers(model, divisor)
        self._checkpoints = Checkpoints(checkpoints, model, self._optimizers)
        self._progress = Progress()
        if resumed := self._checkpoints.resume():
            position, self._progress = resumed
            self._turn_to(self._refit_part() if self._progress.is_refitting else TRAIN)
            self._reader.restore(position)
        else:
            self._begin(TRAIN)

    def run(self) -> Fit:
        progress, model = self._progress, self._model
        try:
            if not progress.is_refitting:
                self._choose_epochs()
                self._settle()
            if progress.is_refitting:
                self._refit()
            self._checkpoints.save_final()
        except BaseException as error:
            self._checkpoints.break_off(error)
            raise
        has_regression, best = model.regression is not None, progress.best
        if get_rank() == 0:
            model.cpu().blend(best.network_share, self._dataset.label_scale)
        rows, seconds = progress.timed
        if not rows:  # too few steps to leave any out
            rows = len(progress.epochs) * self._dataset.rows(TRAIN)
            seconds = sum(epoch.train_seconds for epoch in progress.epochs)
        sizes = self._batch_size, self._divisor
        speed = rows / seconds
        return Fit(
            model.cpu(), progress.epochs, best, *sizes, has_regression, speed, progress.groups
        )

    def _turn_to(self, part: int) -> None:
        place, window = (get_rank(), get_world_size()), self._settings.shuffle_rows
        self._reader = BatchReader(self._dataset, self._batch_size, window, *place, part)
        self._rows, is_numeric = self._dataset.rows(part), self._dataset.label.is_numeric
        self._step = make_step(
            self._model, *self._optimizers, self._divisor, is_numeric, self._settings.eager
        )
        self._stopwatch = Stopwatch()

    def _begin(self, part: int) -> None:
        """Readies the model for the first epoch on these rows."""
        model, dataset = self._model, self._dataset
        self._turn_to(part)
        if self._settings.earlier is not None and part != VALID:
            start_from(self._settings.earlier, model, dataset.features)
        if model.regression is not None:
            self._fit_regression(model.regression, part)

    def _fit_regression(self, regression: Regression, part: int) -> None:
        """Rank 0 solves it. All meet after each window, so no wait is long and a stop is heard."""
        dataset = self._dataset
        self._watcher.begin("regression", self._rows)
        with closing(whole_windows(dataset, part)) as windows:
            solved, left = (
                regression.fit(windows, dataset.features, dataset.label.is_numeric),
                self._rows,
            )
            while left:
                rows = int(broadcast(torch.tensor(next(solved) if get_rank() == 0 else 0)))
                self._watcher.advance(rows)
                # After the last window, the first steps hear it, and save.
                if (left := left - rows) and (stop_signal := self._stop_requests.agreed()):
                    raise Stopped(128 + stop_signal)
        regression.bias.copy_(broadcast(regression.bias.cpu()))

    def _choose_epochs(self) -> None:
        epochs = self._progress.epochs
        while not self._is_done():
            self._train_rest_of_epoch(f"epoch {len(epochs) + 1}")
            self._finish_epoch()
            self._watcher.finish_epoch(epochs[-1])
            self._save_if_due(self._reader.position, is_best=self._progress.best is epochs[-1])
        self._checkpoints.wait()

    def _is_done(self) -> bool:
        patience = max(PATIENCE_EPOCHS, math.ceil(PATIENCE_STEPS * self._batch_size / self._rows))
        finished = len(self._progress.epochs)
        return finished >= self._settings.max_epochs or (
            finished > 0 and finished - self._progress.last_gain >= patience
        )

    def _settle(self) -> None:
        """Goes back to the best epoch, and from there to where the refit begins."""
        progress, refit, column = self._progress, self._settings.refit, self._dataset.group
        starts_anew = refit and self._refit_part() == ALL
        if progress.best is not progress.epochs[-1] and (column or not starts_anew):
            self._checkpoints.load_best()
        if column is not None:
            if get_rank() == 0:
                share = progress.best.network_share
                progress.groups = scores_in_groups(self._model, share, self._dataset, column)
            group_barrier()
        if starts_anew:
            self._checkpoints.load_untrained()
        if refit:
            progress.is_refitting = True
            self._begin(self._refit_part())

    def _refit_part(self) -> int:
        """After one epoch, a pass over the held-out rows completes an epoch of all rows.

        Small data starts anew even so, since the regression is best solved in one piece.
        """
        is_large = self._dataset.rows(TRAIN) > window_rows(self._dataset, None)
        return VALID if self._progress.best.number == 1 and is_large else ALL

    def _refit(self) -> None:
        epochs = self._progress.best.number
        while (epoch := self._reader.position.epoch) <= epochs:
            self._train_rest_of_epoch(f"refit {epoch} of {epochs}")
            self._reader.next_epoch()
        self._checkpoints.wait()

    def _train_rest_of_epoch(self, work: str) -> None:
        reader, progress, every = self._reader, self._progress, self._settings.checkpoint_every
        self._watcher.begin(work, self._rows)
        self._watcher.advance(min(reader.position.step * self._batch_size, self._rows))
        self._model.train()
        with (
            self._stopwatch.listening(),
            closing(reader.rest_of_epoch()) as batches,
            closing(self._ahead(batches)) as ahead,
        ):
            self._stopwatch.start()
            for (ids, *floats), rows_on_all_ranks, position in ahead:
                # The ids stay on the host, where the tables are.
                loss = self._step(ids, *[each.to(self._device) for each in floats])
                progress.own_loss += float(loss)
                self._watcher.advance(rows_on_all_ranks)
                self._count_time(rows_on_all_ranks)
                steps = (position.epoch - 1) * reader.steps + position.step
                is_scheduled = every is not None and steps % every == 0
                if is_scheduled or steps % STEPS_BETWEEN_STOPS == 0:
                    self._save_if_due(position, is_scheduled=is_scheduled)
                self._stopwatch.start()

    def _count_time(self, rows: int) -> None:
        progress = self._progress
        seconds, is_typical = self._stopwatch.stop(getattr(self._step, "trace_count", 0))
        progress.seconds += seconds
        if is_typical:
            progress.timed = progress.timed[0] + rows, progress.timed[1] + seconds

    def _ahead(
        self, batches: Iterable[tuple[Batch, int]]
    ) -> Generator[tuple[Batch, int, Position], None, None]:
        """Each with the position after it, since the reader is further by the time it is used."""
        placed = ((batch, rows, self._reader.position) for batch, rows in batches)
        with closing(prefetch(placed, self._model.vectors, ids=lambda each: each[0][0])) as inner:
            yield from prefetch(inner, self._model.weights, ids=lambda each: each[0][0], depth=1)

    def _finish_epoch(self) -> None:
        progress, scale = self._progress, self._dataset.label_scale
        loss = float(all_reduce_sum(torch.tensor(progress.own_loss, dtype=torch.float64)))
        scores = held_out_scores(self._model, self._reader, self._dataset)
        if scale is None:
            scores["train_log_loss"] = loss / self._rows
        else:
            scores["train_rmse"] = scale.unit * math.sqrt(loss / self._rows)
        number = len(progress.epochs) + 1
        progress.epochs.append(Epoch(number=number, train_seconds=progress.seconds, **scores))
        progress.own_loss = progress.seconds = 0.0
        self._reader.next_epoch()

    def _save_if_due(
        self, position: Position, *, is_scheduled: bool = False, is_best: bool = False
    ) -> None:
        stop_signal = self._stop_requests.agreed()
        if stop_signal or is_scheduled or is_best:
            self._checkpoints.save(position, self._progress, is_best=is_best)
        if stop_signal:
            self._checkpoints.wait()
            raise Stopped(128 + stop_signal)
