"""The training loop, the same on one rank and on many: stops early and keeps the best epoch."""

import math
import os
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

from ... import (
    SparseAdagrad,
    all_reduce_sum,
    average_gradients,
    broadcast_parameters,
    get_rank,
    get_world_size,
    prefetch,
    trace,
)
from ..choices import DeviceName, ModelName
from ..columns.inputs import Ids
from ..data.batches import Batch, BatchReader, Position
from ..data.dataset import TRAIN, Dataset
from .checkpoints import Checkpoints, Epoch, Progress
from .devices import take_device
from .metrics import Scores
from .models import Budget, Model, score
from .stopping import Stopped, StopRequests

DENSE_LR = 2e-3
WEIGHTS_LR = 0.2
VECTORS_LR = 0.05
# Adagrad's first step is as large for an id seen once as for one seen a thousand times. Starting
# its sums at a few rows' worth of squared gradient keeps rare ids close to zero.
WEIGHTS_PRIOR = 2.0
VECTORS_PRIOR = 1.0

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


@dataclass(frozen=True)
class Fit:
    model: Model
    """On the CPU, with the weights of the best epoch."""
    epochs: list[Epoch]
    best: Epoch
    batch_size: int
    samples_per_second: float


def default_batch_size(rows: int) -> int:
    power_of_two = 1 << max(0, round(math.log2(rows / STEPS_PER_EPOCH)))
    return min(max(power_of_two, MIN_BATCH_SIZE), MAX_BATCH_SIZE)


def training_threads() -> int:
    """One by default: these small layers gain little from threads, which stall on a busy host."""
    return torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else 1


def fit(
    dataset: Dataset,
    settings: Settings,
    checkpoints: Path,
    on_rows: Callable[[int], None] = lambda rows: None,
    on_epoch: Callable[[Epoch], None] = lambda epoch: None,
) -> Fit:
    """Trains, resuming from `checkpoints`. Every rank calls this with the same arguments.

    After Ctrl-C or SIGTERM it saves there, and raises `Stopped`.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(training_threads())
    try:
        with StopRequests() as stop_requests:
            return _Training(dataset, settings, checkpoints, stop_requests).run(on_rows, on_epoch)
    finally:
        torch.set_num_threads(threads)


class _Training:
    def __init__(
        self, dataset: Dataset, settings: Settings, checkpoints: Path, stop_requests: StopRequests
    ) -> None:
        self._settings, self._stop_requests = settings, stop_requests
        self._rows = rows = dataset.rows(TRAIN)
        self._batch_size = size = min(settings.batch_size or default_batch_size(rows), rows)
        self._reader = BatchReader(
            dataset, size, settings.shuffle_rows, get_rank(), get_world_size()
        )
        self._device = take_device(settings.device)
        torch.manual_seed(settings.seed)
        budget = settings.table_memory and Budget(settings.table_memory, checkpoints / "rows")
        self._model = model = Model.for_features(settings.model, dataset.features, budget or None)
        model.bias.data.copy_(torch.tensor(dataset.positive_share).logit())
        broadcast_parameters(model)
        model.to(self._device)
        optimizers = _make_optimizers(model, size)
        self._checkpoints, self._progress = Checkpoints(checkpoints, model, optimizers), Progress()
        if resumed := self._checkpoints.resume():
            position, self._progress = resumed
            self._reader.restore(position)
        self._step = _make_step(model, *optimizers, size, settings.eager)

    def run(self, on_rows: Callable[[int], None], on_epoch: Callable[[Epoch], None]) -> Fit:
        epochs = self._progress.epochs
        on_rows(min(self._reader.position.step * self._batch_size, self._rows))
        try:
            while not self._is_done():
                self._train_rest_of_epoch(on_rows)
                self._finish_epoch()
                on_epoch(epochs[-1])
                self._save_if_due(self._reader.position, is_best=self._progress.best is epochs[-1])
            self._checkpoints.wait()
        except BaseException as error:
            self._checkpoints.break_off(error)
            raise
        best = self._progress.best
        if best is not epochs[-1]:
            self._checkpoints.load_best()
        # The first epoch also pays for tracing, and for compiling or loading the kernels.
        timed = epochs[1:] or epochs
        speed = len(timed) * self._rows / sum(epoch.train_seconds for epoch in timed)
        return Fit(self._model.cpu(), epochs, best, self._batch_size, speed)

    def _is_done(self) -> bool:
        patience = max(PATIENCE_EPOCHS, math.ceil(PATIENCE_STEPS * self._batch_size / self._rows))
        finished = len(self._progress.epochs)
        return finished >= self._settings.max_epochs or (
            finished > 0 and finished - self._progress.best.number >= patience
        )

    def _train_rest_of_epoch(self, on_rows: Callable[[int], None]) -> None:
        reader, progress, every = self._reader, self._progress, self._settings.checkpoint_every
        self._model.train()
        started = time.perf_counter()
        with closing(reader.rest_of_epoch()) as batches, closing(self._ahead(batches)) as ahead:
            for (ids, *floats), rows_on_all_ranks, position in ahead:
                # The ids stay on the host, where the tables are.
                loss = self._step(ids, *[each.to(self._device) for each in floats])
                progress.own_loss += float(loss)
                on_rows(rows_on_all_ranks)
                progress.seconds += time.perf_counter() - started
                steps = len(progress.epochs) * reader.steps + position.step
                is_scheduled = every is not None and steps % every == 0
                if is_scheduled or steps % STEPS_BETWEEN_STOPS == 0:
                    self._save_if_due(position, is_scheduled=is_scheduled)
                started = time.perf_counter()

    def _ahead(
        self, batches: Iterable[tuple[Batch, int]]
    ) -> Generator[tuple[Batch, int, Position], None, None]:
        """Each with the position after it, since the reader is further by the time it is used."""
        placed = ((batch, rows, self._reader.position) for batch, rows in batches)
        return prefetch(placed, self._model.vectors, ids=lambda each: each[0][0])

    def _finish_epoch(self) -> None:
        progress = self._progress
        loss = float(all_reduce_sum(torch.tensor(progress.own_loss, dtype=torch.float64)))
        scores, number = _scores(self._model, self._reader), len(progress.epochs) + 1
        progress.epochs.append(Epoch(number, loss / self._rows, *scores, progress.seconds))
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


def _scores(model: Model, reader: BatchReader) -> tuple[float, float]:
    """Log-loss and AUC, the same on every rank."""
    scores = Scores()
    with closing(reader.held_out()) as pieces:
        for examples in pieces:
            logits = score(model, examples.inputs, model.bias.device)
            scores.add(logits, torch.from_numpy(examples.labels))
    scores.totals = all_reduce_sum(scores.totals)
    return scores.log_loss, scores.auc


def _make_optimizers(model: Model, batch_size: int) -> tuple[torch.optim.Adam, SparseAdagrad]:
    dense = torch.optim.Adam([model.bias, *model.interaction.parameters()], DENSE_LR, fused=True)
    tables = SparseAdagrad(
        [
            {"params": module, "lr": lr, "initial_accumulator_value": prior / batch_size**2}
            for module, lr, prior in (
                (model.weights, WEIGHTS_LR, WEIGHTS_PRIOR),
                (model.vectors, VECTORS_LR, VECTORS_PRIOR),
            )
        ],
        lr=VECTORS_LR,
    )
    return dense, tables


def _make_step(
    model: Model, dense: torch.optim.Adam, tables: SparseAdagrad, batch_size: int, eager: bool
) -> Callable[..., torch.Tensor]:
    """Return a function that trains on the tensors of a `Batch` and returns their summed loss."""
    # Not the mean: the rows of a short batch or share must not weigh more than the others.
    # Gradients are averaged over the ranks, which makes the whole divisor the batch size.
    divisor = batch_size / get_world_size()

    def step(
        ids: Ids, numbers: torch.Tensor, mask: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        dense.zero_grad()
        tables.zero_grad()
        logits = model(ids, numbers, mask)
        loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        torch.autograd.backward(loss / divisor)
        average_gradients(model)
        dense.step()
        tables.step()
        return loss.detach()

    return step if eager else trace(step, state=[model, dense, tables])
