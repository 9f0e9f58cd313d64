"""The effect on compliers, which an instrument and a fuzzy discontinuity both estimate.

It is a ratio, and Wald's interval falls short where the denominator is noisy. Anderson and Rubin's
confidence set does not: at the true effect, outcome - effect * treatment is unrelated to the
instruments however weak they are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats
from causalgraph.data.sample import Sample
from causalgraph.display.text import number
from causalgraph.errors import MethodError, listing
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Options, Request
from causalgraph.inference.intervals import Interval
from causalgraph.parallel import cached_property

Pieces = tuple[tuple[float, float], ...]  # disjoint ranges, in order

USABLE_F = 10  # below this first-stage F, the estimate itself is badly biased


@dataclass(frozen=True, kw_only=True)
class _WeakInterval(Interval):
    """An interval that spans Anderson and Rubin's confidence set."""

    pieces: Pieces


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ComplierEffect(Effect):
    """An effect on those whose treatment something else moved. A subclass has `first_stage_f`."""

    @property
    def confidence_set(self) -> Pieces:
        """The ranges of effects that the data allow, which `ci` spans."""
        return self.inference.pieces if isinstance(self.inference, _WeakInterval) else (self.ci,)

    @property
    def is_weak(self) -> bool:
        """Whether the interval is Anderson and Rubin's, in any of the imputations."""
        return any(isinstance(each.inference, _WeakInterval) for each in self.imputed or [self])

    def sentence(self) -> str:
        if np.isfinite(self.ci).all():
            return super().sentence()
        return (
            f"The data set no bounds on the effect of {self.comparison} on "
            f"{self.outcome_label}, for {self.population}: the {100 * self.level:g}% interval "
            f"is unbounded, and the estimate of {number(self.value)} should not be relied on."
        )

    def details(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("first_stage_f", "confidence_set", "is_weak")
        }


def require_difference(request: Request) -> None:
    """Refuse the keywords that a ratio of two responses has no use for."""
    request.refuse("scale", why="it estimates a difference, and not the two means behind it")
    refuse_weighted_gaps(request)


def refuse_weighted_gaps(request: Request) -> None:
    """Refuse missing="weight", which rests on an adjustment set that blocks every back door."""
    if request.options.missing == "weight":
        raise MethodError(
            f"missing='weight' cannot be used with {type(request.method).__name__}: hidden causes "
            "may decide which outcomes are missing, and no weight can undo that. Pass "
            "missing='drop' to use the complete rows."
        )


def treatment_amount(sample: Sample, options: Options) -> tuple[ByRow, str]:
    """Each row's treatment, as 0 and 1 or in steps of the doses compared, and that in words."""
    name, arms = sample.treatment, sample.arms
    if len(arms) == 2:
        return (lambda block: 1.0 * block.columns[name]), sample.comparison()
    if name in options.categorical or not all(isinstance(arm, Real) for arm in arms):
        raise MethodError(
            f"The treatment {name!r} has the levels {listing(map(repr, arms))}, and this design "
            "gives one effect: leaving levels out would bias it. Merge them into two, or store "
            "the treatment as an amount."
        )
    step, words = dose_step(name, options)
    centre, doses = sample.centres[name], np.array(arms, dtype=float)

    def amount(block: Block) -> Floats:
        values = block.columns[name]  # by name, since an instrument may take the treatment's role
        return ((doses[values] if arms else values) - centre) / step  # type: ignore[no-any-return]

    return amount, words


def dose_step(name: str, options: Options) -> tuple[float, str]:
    """The change in a dose that the effect is of, and its name."""
    ends = options.treated, options.control
    if ends == (None, None):
        return 1.0, f"one more unit of {options.label(name)}"
    if not all(isinstance(end, Real) and np.isfinite(float(end)) for end in ends) or (
        ends[0] == ends[1]
    ):
        raise MethodError(
            f"{name!r} is a dose, so treated= and control= must be two different numbers, not "
            f"{ends[0]!r} and {ends[1]!r}. Leave both out for the effect of one more unit."
        )
    return float(ends[0] - ends[1]), f"{options.label(name)} = {ends[0]} against {ends[1]}"


@dataclass(frozen=True, eq=False)
class Moments:
    """Each instrument's product with the residual at `value`, and with the treatment."""

    value: float
    residual: Floats
    treatment: Floats
    covariance: Floats  # of the residual's products, then the treatment's

    def statistics(self, effects: Floats) -> Floats:
        """The Anderson-Rubin statistic of each effect: about chi-squared at the true one."""
        angles = np.arctan((effects - self.value) / self._unit)  # an infinite effect has one too
        mix = np.array([np.cos(angles), -self._unit * np.sin(angles)]).T
        covariances = np.einsum("ea,aibj,eb->eij", mix, _by_part(self.covariance), mix)
        return wald_statistic(mix @ np.array([self.residual, self.treatment]), covariances)

    def accepted(self, critical: float) -> Pieces:
        """The ranges of effects whose statistic is at most `critical`."""
        ranges = list(pairwise([-np.inf, *self._crossings(critical), np.inf]))
        statistics = self.statistics(_middles(ranges))
        return _merged(each for each, s in zip(ranges, statistics, strict=True) if s <= critical)

    def against_zero(self, pieces: Pieces) -> float:
        """The critical value at which the span of the set reaches 0, by accepting both signs."""
        around = self.value + self._unit * np.tan(np.linspace(-1.5, 1.5, 31))
        effects = np.concatenate([[0, -np.inf, np.inf], around, _middles(pieces)])
        statistics = self.statistics(effects)
        return float(max(statistics[effects <= 0].min(), statistics[effects >= 0].min()))

    def disagreement(self) -> float:
        """The least statistic of any effect: Hansen's J in its continuously updated form."""
        best, reach = 0.0, np.pi / 2
        for count in (33, *[9] * 8):  # a grid of angles, which then closes in on its best point
            angles = best + np.linspace(-reach, reach, count)
            statistics = self.statistics(self.value + self._unit * np.tan(angles))
            best, reach = angles[statistics.argmin()], angles[1] - angles[0]
        return float(statistics.min())

    @property
    def effective_rows(self) -> float:
        """The first stage's score statistic, which is at most the rows that it rests on."""
        count = len(self.treatment)
        noise = self.covariance[count:, count:].trace() / count
        return float(self.treatment @ self.treatment / noise)

    @cached_property
    def _unit(self) -> float:
        """An effect of natural size, which keeps the algebra free of the data's units."""
        residual, treatment = np.diag(self.covariance).reshape(2, -1).sum(axis=1)
        return float(np.sqrt(residual / treatment))

    def _crossings(self, critical: float) -> list[float]:
        """Where the statistic equals `critical`: the roots of a quadratic eigenvalue problem."""
        from scipy.linalg import eigvals

        count = len(self.residual)
        products = np.append(self.residual, self.treatment)
        units = np.repeat([1, self._unit], count) / np.sqrt(self.covariance[:count, :count].trace())
        slack = (critical * self.covariance - np.outer(products, products)) * np.outer(units, units)
        parts, one, zero = _by_part(slack), np.eye(count), np.zeros((count, count))
        roots = eigvals(
            np.block([[zero, one], [-parts[0, :, 0], parts[0, :, 1] + parts[1, :, 0]]]),
            np.block([[one, zero], [zero, parts[1, :, 1]]]),
        )
        real = roots[np.isfinite(roots) & (roots.imag == 0)].real
        return sorted({*(self.value + self._unit * real).tolist()})


def weak_inference(
    usual: Interval, moments: Moments, critical: float, tail: Callable[[float], float]
) -> tuple[Interval, str]:
    """The usual inference with Anderson and Rubin's set in its place, and the set in words."""
    pieces = moments.accepted(critical)
    p_value = tail(moments.against_zero(pieces))
    words = "Anderson and Rubin's, which covers at any strength"
    # Instruments that disagree shrink the set, even to nothing. That is no gain in precision.
    if len(moments.residual) > 1 and not (
        sum(high - low for low, high in pieces) >= usual.ci[1] - usual.ci[0]
        and pieces[0][0] <= usual.value <= pieces[-1][1]
    ):
        pieces = _merged([*pieces, usual.ci])
        spans_zero = pieces[0][0] <= 0 <= pieces[-1][1]
        p_value = max(p_value, usual.p_value, tail(critical) * (1 + 1e-9) if spans_zero else 0)
        words += ", joined with the usual one, since the instruments point to differing effects"
    ci = (pieces[0][0], pieces[-1][1])
    if len(pieces) > 1:
        gaps = pairwise(pieces)
        words += "; it rules out only " if np.isinf(ci).all() else "; it also rules out "
        words += listing(f"{number(below[1])} to {number(above[0])}" for below, above in gaps)
    elif np.isinf(ci).all():
        words += "; it rules out no effect at all"
    found = replace(usual, ci=ci, p_value=p_value, kind="Anderson-Rubin")
    return _WeakInterval(**vars(found), pieces=pieces), words


def wald_statistic(values: Floats, covariance: Floats) -> Floats:
    """v' C^-1 v, without the directions that do not vary. Leading axes are batches."""
    inverse = np.linalg.pinv(covariance, 1e-12, hermitian=True)
    return np.einsum("...i,...ij,...j", values, inverse, values)  # type: ignore[no-any-return]


def _by_part(matrix: Floats) -> Floats:
    """A matrix of the residual's and the treatment's products, by part and by instrument."""
    return matrix.reshape(2, len(matrix) // 2, 2, -1)


def _middles(ranges: Iterable[tuple[float, float]]) -> Floats:
    """A point in each range. Both infinities are the same point to the test."""
    return np.array([(low + high) / 2 if high < np.inf else high for low, high in ranges])


def _merged(ranges: Iterable[tuple[float, float]]) -> Pieces:
    """The ranges in order, with those that touch joined.

    >>> _merged([(4, 5), (0, 2), (1, 3)])
    ((0, 3), (4, 5))
    """
    joined: list[tuple[float, float]] = []
    for low, high in sorted(ranges):
        if joined and low <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(high, joined[-1][1]))
        else:
            joined.append((low, high))
    return tuple(joined)
