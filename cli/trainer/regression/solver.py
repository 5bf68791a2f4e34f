"""Fits a penalised regression by Newton's method, and finds how strong each penalty should be.

The strengths maximise the evidence under Laplace's approximation (MacKay, 1992). That takes no
held-out rows, and gives each column a strength of its own, which a search over a grid could not.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ....core.native.arrays import Floats, Words
from .kernels.products import Places, Values, add_transposed, multiply

_TUNING_ROUNDS, _MOST_FINAL_ROUNDS = 8, 8
_MOST_ITERATIONS, _TOLERANCE = 60, 0.01
# In nats a row. A Newton step that gains less is the last.
_LEAST_GAIN = 1e-5
_SHORTEST_STEP = 1e-3
# Random vectors estimate how many weights the data determines. With much data, one is enough.
_MOST_PROBES, _ENTRIES_PER_PROBE = 4, 1 << 21
# For yes-or-no labels the approximation finds too strong a penalty for ids with few rows. It is
# eased by up to this share, in a group of at least so many weights.
_EASING, _LARGE_GROUP = 0.35, 50


@dataclass(frozen=True)
class Matrix:
    """In CSR form."""

    offsets: Words
    places: Places
    values: Floats
    width: int

    def times(self, vector: Values) -> Values:
        out = np.empty(len(self.offsets) - 1)
        multiply(self.offsets, self.places, self.values, vector, out)
        return out

    def transposed_times(self, vector: Values) -> Values:
        out = np.zeros(self.width)
        add_transposed(self.offsets, self.places, self.values, vector, out)
        return out

    def squared(self) -> "Matrix":
        return self if (self.values == 1).all() else replace(self, values=self.values**2)


@dataclass(frozen=True)
class Problem:
    """A row's output is `bias + rows @ (start + basis @ unknowns)`."""

    rows: Matrix
    basis: Matrix
    start: Values
    labels: Floats
    groups: Words
    scales: Values
    """An unknown's penalty is its scale times the strength of its group."""


class Penalties(NamedTuple):
    strengths: Values
    noise: float | None
    """The variance of a numeric label around its prediction. None for a yes-or-no label."""


class Solution(NamedTuple):
    unknowns: Values
    bias: float
    penalties: Penalties
    information: Values
    """For each column of the rows, the precision that they add to its weight."""


def solve(problem: Problem, penalties: Penalties, strongest: Values | None = None) -> Solution:
    """With `strongest`, a bound for each group, the given penalties are tuned first."""
    fit = _Fit(problem, penalties)
    if strongest is not None:
        fit.step()
        tuner = _Tuner(fit, strongest)
        for _ in range(_TUNING_ROUNDS):
            fit.step()
            tuner.update()
        tuner.ease()
    for _ in range(_MOST_FINAL_ROUNDS):
        if fit.step() < _LEAST_GAIN * len(problem.labels):
            break
    information = fit.squared_rows.transposed_times(fit.curvatures)
    return Solution(fit.unknowns, fit.bias, fit.penalties, information)


class _Fit:
    """The bias is solved for apart, since each column's ids can stand in for it.

    Among the unknowns it would make the systems ill-conditioned.
    """

    def __init__(self, problem: Problem, penalties: Penalties) -> None:
        self.problem, self.penalties = problem, penalties
        self.squared_rows, self._squared_basis = problem.rows.squared(), problem.basis.squared()
        self.labels = problem.labels.astype(np.float64)
        self.unknowns, self.outputs = (
            np.zeros(problem.basis.width),
            problem.rows.times(problem.start),
        )
        mean = self.labels.mean()
        if penalties.noise is None:
            mean = np.log((self.labels.sum() + 1) / ((1 - self.labels).sum() + 1))
        self.bias = float(mean - self.outputs.mean())
        self.outputs += self.bias

    def step(self) -> float:
        """One damped Newton step. Returns by how much the objective fell."""
        problem, noise = self.problem, self.penalties.noise
        self.ridge = self.penalties.strengths[problem.groups] * problem.scales
        if noise is None:
            chances = (1 + np.tanh(self.outputs / 2)) / 2
            slopes, self.curvatures = chances - self.labels, chances * (1 - chances) + 1e-9
        else:
            slopes = (self.outputs - self.labels) / noise
            self.curvatures = np.full(len(slopes), 1 / noise)
        self._shares = self.curvatures / self.curvatures.sum()
        by_id = self.squared_rows.transposed_times(self.curvatures)
        self._diagonal = self._squared_basis.transposed_times(by_id) + self.ridge
        gradient = self._back(slopes - self._shares * slopes.sum()) + self.ridge * self.unknowns
        direction = self.divide(-gradient, np.zeros_like(gradient))
        change = self._forth(direction)
        shift = -_dot(self._shares, change) - slopes.sum() / self.curvatures.sum()
        before, length = self._objective(self.unknowns, self.outputs), 1.0
        while length > _SHORTEST_STEP:
            moved = self.unknowns + length * direction, self.outputs + length * (change + shift)
            if (gain := before - self._objective(*moved)) >= 0:
                self.unknowns, self.outputs = moved
                self.bias += length * shift
                return gain
            length /= 2
        return 0.0

    def divide(self, target: Values, guess: Values) -> Values:
        """`target` over the last step's Hessian, by preconditioned conjugate gradients."""
        rest = target - self._hessian_times(guess) if guess.any() else target
        direction = rest / self._diagonal
        size, goal = _dot(rest, direction), _TOLERANCE**2 * _dot(target, target / self._diagonal)
        for _ in range(_MOST_ITERATIONS):
            if size <= goal:
                break
            product = self._hessian_times(direction)
            length = size / _dot(direction, product)
            guess, rest = guess + length * direction, rest - length * product
            scaled, earlier = rest / self._diagonal, size
            size = _dot(rest, scaled)
            direction = scaled + size / earlier * direction
        return guess

    def _hessian_times(self, vector: Values) -> Values:
        change = self._forth(vector)
        centred = change - _dot(self._shares, change)
        return self._back(self.curvatures * centred) + self.ridge * vector

    def _forth(self, unknowns: Values) -> Values:
        return self.problem.rows.times(self.problem.basis.times(unknowns))

    def _back(self, by_row: Values) -> Values:
        return self.problem.basis.transposed_times(self.problem.rows.transposed_times(by_row))

    def _objective(self, unknowns: Values, outputs: Values) -> float:
        if (noise := self.penalties.noise) is None:
            losses = np.logaddexp(0, outputs) - self.labels * outputs
        else:
            losses = (outputs - self.labels) ** 2 / (2 * noise)
        return float(losses.sum()) + _dot(self.ridge, unknowns**2) / 2


class _Tuner:
    def __init__(self, fit: _Fit, strongest: Values) -> None:
        self._fit, self._usual, self._strongest = fit, fit.penalties.strengths, strongest
        count = min(
            max(_ENTRIES_PER_PROBE // max(len(fit.problem.rows.places), 1), 1), _MOST_PROBES
        )
        self._probes = np.random.default_rng(0).choice([-1.0, 1.0], (count, len(fit.unknowns)))
        self._answers = np.zeros_like(self._probes)
        self._sizes = self._by_group(np.ones(len(fit.unknowns)))

    def update(self) -> None:
        """MacKay's rule: a strength is the weights that the data determines, over their squares."""
        fit, (strengths, noise) = self._fit, self._fit.penalties
        root = np.sqrt(fit.ridge)
        for probe, answer in zip(self._probes, self._answers, strict=True):
            answer[:] = fit.divide(probe * root, answer / root) * root
        left_to_prior = (self._probes * self._answers).mean(axis=0)
        self._determined = np.clip(self._sizes - self._by_group(left_to_prior), 0, self._sizes)
        squares = self._by_group(fit.problem.scales * fit.unknowns**2)
        # The second terms are an exponential prior on the weights' spread, for small groups.
        strengths = (self._determined + np.sqrt(self._usual / strengths)) / (
            squares + 1 / strengths
        )
        if noise is not None:
            errors = fit.outputs - fit.labels
            freedom = max(len(errors) - self._determined.sum(), 0)
            noise = (_dot(errors, errors) + noise) / (freedom + 1)
        fit.penalties = Penalties(np.minimum(strengths, self._strongest), noise)

    def ease(self) -> None:
        strengths, noise = self._fit.penalties
        if noise is None:
            undetermined = 1 - self._determined / np.maximum(self._sizes, 1)
            is_eased = (self._sizes > _LARGE_GROUP) & np.isinf(self._strongest)
            self._fit.penalties = Penalties(
                strengths * (1 - _EASING * undetermined * is_eased), None
            )

    def _by_group(self, values: Values) -> Values:
        return np.asarray(
            np.bincount(self._fit.problem.groups, values, len(self._usual)), np.float64
        )


def _dot(left: Values, right: Values) -> float:
    """Not BLAS, whose sum depends on its threads."""
    return float(np.einsum("i,i", left, right))
