"""Draws the learning curve."""

import io
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .checkpoints import Epoch

_STYLES = (("held out", "#1f6fd0"), ("training (network)", "#8a8f98"))
_BINARY = (("log-loss", ("log_loss", "train_log_loss")), ("AUC", ("auc",)))
_NUMERIC = (("RMSE", ("rmse", "train_rmse")), ("MAE", ("mae",)))


def learning_curve_png(epochs: Sequence[Epoch], best: Epoch, title: str) -> bytes:
    # A bare Figure, because pyplot would look for a display.
    figure = Figure(figsize=(9, 3.8), dpi=130, layout="constrained")
    figure.suptitle(title, parse_math=False)
    numbers = [epoch.number for epoch in epochs]
    for place, (name, curves) in enumerate(_NUMERIC if best.auc is None else _BINARY, start=1):
        axes = figure.add_subplot(1, 2, place)
        for field, (label, colour) in zip(curves, _STYLES, strict=False):
            values = [getattr(epoch, field) for epoch in epochs]
            axes.plot(numbers, values, marker="o", markersize=4, color=colour, label=label)
        axes.axvline(best.number, color="black", linestyle=":", label=f"kept: epoch {best.number}")
        axes.set(xlabel="epoch", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend()
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()
