"""A run's two checkpoints: that of its best epoch, and the latest of the others.

Each holds all that is needed to resume, and a run resumes from the later one. So the two need not
be saved together, and after a kill at any moment, `best` holds the resumed run's best epoch.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch

from ... import all_gather, broadcast, get_rank, get_world_size, load_checkpoint, save_checkpoint
from ...store.checkpoints.background import GRACE_SECONDS, break_off_saves
from ...store.checkpoints.manifest import MANIFEST_FILE, damaged
from ...store.checkpoints.reading import opened
from ..data.batches import Position
from .metrics import GroupScores

_BEST, _LATEST, FINAL = "best", "latest", "final"
_CHOICES = (None, _BEST, _LATEST)


class Epoch(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """It has the log-losses and AUC of a yes-or-no label, or the errors of a numeric one."""

    number: int
    train_log_loss: float | None = None
    log_loss: float | None = None
    auc: float | None = None
    train_rmse: float | None = None
    rmse: float | None = None
    mae: float | None = None
    train_seconds: float
    network_share: float = 1.0
    """In the blend with the regression, which is what the held-out scores are of."""
    network_loss: float | None = None
    """The held-out log-loss or RMSE of the network alone, if there is a regression."""

    @property
    def merit(self) -> tuple[float, ...]:
        if self.auc is None or self.log_loss is None:
            return (-(self.rmse or 0),)
        return self.auc, -self.log_loss


@dataclass
class Progress:
    """The finished epochs, and this rank's loss and time so far in the current one."""

    epochs: list[Epoch] = field(default_factory=list)
    own_loss: float = 0.0
    seconds: float = 0.0
    timed: tuple[int, float] = (0, 0.0)
    """The rows and seconds of all steps that ran at full speed."""
    is_refitting: bool = False
    """The epochs are chosen, and the held-out rows are being trained on."""
    groups: GroupScores | None = None

    @property
    def best(self) -> Epoch:
        return max(self.epochs, key=lambda epoch: epoch.merit)

    @property
    def last_gain(self) -> int:
        """A network that is behind the regression adds nothing yet, but may be catching up."""
        own_best = min(self.epochs, key=lambda epoch: epoch.network_loss or 0)
        return max(self.best.number, own_best.number)


@dataclass(frozen=True)
class ResumePoint:
    position: Position
    epochs: list[Epoch]
    losses: list[float]
    """One for each rank."""
    seconds: float
    timed: tuple[int, float] = (0, 0.0)
    is_refitting: bool = False
    groups: GroupScores | None = None


class Checkpoints:
    """Saves and loads a run's state. Every rank must make the same calls."""

    def __init__(self, folder: Path, model: torch.nn.Module, optimizers: Sequence[Any]) -> None:
        """The model's tables must still be empty. The first optimizer is the dense one."""
        self._folder, self._model, self._optimizers = folder, model, optimizers
        self._untrained = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        self._saving: Future[Path] | None = None

    def save(self, position: Position, progress: Progress, *, is_best: bool = False) -> None:
        """In the background, once the one before has ended."""
        self.wait()
        losses = all_gather(torch.tensor([progress.own_loss], dtype=torch.float64)).tolist()
        shared = {name: value for name, value in vars(progress).items() if name != "own_loss"}
        point = ResumePoint(position, losses=losses, **shared)
        self._saving = save_checkpoint(
            self._folder / (_BEST if is_best else _LATEST),
            self._model,
            self._optimizers,
            extra=msgspec.to_builtins(point),
            incremental=not is_best,  # an epoch changes every row
            keep=1,
            background=True,
        )

    def wait(self) -> None:
        """Until the last save is on the disk. Raises its error."""
        if self._saving is not None:
            self._saving.result()

    def break_off(self, cause: BaseException) -> None:
        """After Ctrl-C at once. After an error, a save that is nearly done may still end."""
        break_off_saves(0 if isinstance(cause, KeyboardInterrupt) else GRACE_SECONDS)

    def resume(self) -> tuple[Position, Progress] | None:
        # Only rank 0 need see the folder.
        choice = _CHOICES.index(_later_checkpoint(self._folder)) if get_rank() == 0 else 0
        if (name := _CHOICES[int(broadcast(torch.tensor(choice)))]) is None:
            return None
        extra = load_checkpoint(self._folder / name, self._model, self._optimizers)
        point = msgspec.convert(extra, ResumePoint)
        losses = point.losses
        if len(losses) != get_world_size():
            losses = [sum(losses)] + [0.0] * (get_world_size() - 1)
        shared = {name: each for name, each in vars(point).items() if name in vars(Progress())}
        return point.position, Progress(own_loss=losses[get_rank()], **shared)

    def load_best(self) -> None:
        # A load keeps the old rows until it has verified the new ones, which would double memory.
        self.load_untrained()
        load_checkpoint(self._folder / _BEST, self._model, self._optimizers)

    def load_untrained(self) -> None:
        self._model.load_state_dict(self._untrained)
        self._optimizers[0].state.clear()

    def save_final(self) -> None:
        """What a later run can start from. Rows bring their optimizer's state."""
        save_checkpoint(self._folder / FINAL, self._model, keep=1)


def resume_point(folder: Path) -> ResumePoint | None:
    """Where a run with its checkpoints in `folder` would go on."""
    name = _later_checkpoint(folder)
    return None if name is None else _point_in(folder / name)


def _later_checkpoint(folder: Path) -> str | None:
    points = {name: _point_in(folder / name) for name in (_BEST, _LATEST)}
    steps = {
        name: (at.is_refitting, at.position.epoch, at.position.step)
        for name, at in points.items()
        if at
    }
    return max(steps, key=steps.__getitem__, default=None)


def _point_in(folder: Path) -> ResumePoint | None:
    with opened(folder) as checkpoint:
        if checkpoint is None:
            return None
        try:
            return msgspec.json.decode(checkpoint.manifest.notes.get("extra", ""), type=ResumePoint)
        except msgspec.DecodeError as error:
            raise damaged(checkpoint.path / MANIFEST_FILE, error) from error
