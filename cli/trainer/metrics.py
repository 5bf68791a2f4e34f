"""Scores of predictions, gathered in constant memory."""

import math
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ...core.native.arrays import Floats, Words

BINS = 1 << 18
ROWS_RANKED_AT_ONCE = 1 << 21
_LARGEST_LOGIT = 64.0
_MOST_FILES = 256
_RANKED_ROW = np.dtype([("group", np.int64), ("logit", np.float32), ("is_positive", np.bool_)])


class Scores:
    """`totals` may be added up across ranks: a histogram of logits per class, then the loss."""

    def __init__(self) -> None:
        self.totals = torch.zeros(2 * BINS + 1, dtype=torch.float64)

    def add(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        logits, labels = logits.double(), labels.double()
        # asinh makes the bins narrowest where most logits are: 0.00004 wide at 0, 0.0002 at 5.
        edge = torch.tensor(_LARGEST_LOGIT, dtype=torch.float64).asinh()
        places = (logits.nan_to_num().asinh() / edge + 1) * (BINS / 2)
        bins = places.clamp(0, BINS - 1).long() + BINS * labels.long()
        self.totals.index_add_(0, bins, torch.ones_like(logits))
        self.totals[-1] += F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")

    @property
    def auc(self) -> float:
        """The chance that a positive row scores above a negative one; a shared bin counts half."""
        negatives, positives = self.totals[:-1].view(2, BINS)
        beaten = negatives.cumsum(0) - negatives / 2
        return float((positives * beaten).sum() / (positives.sum() * negatives.sum()))

    @property
    def log_loss(self) -> float:
        return float(self.totals[-1] / self.totals[:-1].sum())


class Errors:
    """For a numeric label. `totals` may be added up across ranks."""

    def __init__(self) -> None:
        self.totals = torch.zeros(3, dtype=torch.float64)

    def add(self, predictions: torch.Tensor, labels: torch.Tensor) -> None:
        errors = (predictions.double() - labels.double()).abs()
        self.totals += torch.stack([errors.pow(power).sum() for power in range(3)])

    @property
    def mae(self) -> float:
        return float(self.totals[1] / self.totals[0])

    @property
    def rmse(self) -> float:
        return math.sqrt(self.totals[2] / self.totals[0])


class GroupScores(NamedTuple):
    auc: float | None
    """The mean AUC of the groups that have both classes, weighted by their rows."""
    groups: int
    rows: int


def group_scores(pieces: Iterable[tuple[Words, Floats, Floats]], rows: int) -> GroupScores:
    """From each row's group, logit and label. Temporary files bring a group's rows together."""
    with ExitStack() as stack:
        count = min(math.ceil(rows / ROWS_RANKED_AT_ONCE), _MOST_FILES)
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(count)]
        for groups, logits, labels in pieces:
            records = np.rec.fromarrays([groups, logits, labels > 0], dtype=_RANKED_ROW)
            for number, file in enumerate(files):
                file.write(records[groups % count == number].tobytes())
        totals = np.zeros(3)
        for file in files:
            file.seek(0)
            totals += _rank_within_groups(np.frombuffer(file.read(), _RANKED_ROW))
    weighted, scored_groups, scored_rows = totals.tolist()
    auc = weighted / scored_rows if scored_rows else None
    return GroupScores(auc, int(scored_groups), int(scored_rows))


def _rank_within_groups(records: np.ndarray) -> tuple[float, int, int]:
    """The sum of AUC times rows, the groups and their rows. Tied logits share their mean rank."""
    records = records[np.lexsort((records["logit"], records["group"]))]
    starts_group, starts_tie = np.ones((2, len(records)), np.bool_)
    starts_group[1:] = records["group"][1:] != records["group"][:-1]
    starts_tie[1:] = starts_group[1:] | (records["logit"][1:] != records["logit"][:-1])
    group, tie = starts_group.cumsum() - 1, starts_tie.cumsum() - 1
    places = np.arange(len(records)) - np.flatnonzero(starts_group)[group]
    ranks = (np.bincount(tie, places) / np.bincount(tie))[tie]
    rows, positives = np.bincount(group), np.bincount(group, records["is_positive"])
    beaten = np.bincount(group, ranks * records["is_positive"]) - positives * (positives - 1) / 2
    pairs = positives * (rows - positives)
    both = pairs > 0
    return float((rows * beaten)[both] @ (1 / pairs[both])), int(both.sum()), int(rows[both].sum())
