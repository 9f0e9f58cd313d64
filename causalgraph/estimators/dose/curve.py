"""A spline in the dose alone, fine enough that its smoothing is lost in the sampling error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from causalgraph.data.block import Block, Floats, Roles
from causalgraph.data.sample import Sample
from causalgraph.models.basis import Basis
from causalgraph.models.design import Design, rank, whitener
from causalgraph.models.fitted import Fitted

LEAST_PILE = 20  # rows at one dose
_PILE_SHARE = 0.05
_MOST_KNOTS = 30
_SKEWED = 3  # how much wider the gap between the knots is at one end than at the other


@dataclass(frozen=True, eq=False)
class Curve:
    """A spline, and a level of its own for a crowded end dose: none is often unlike a little."""

    basis: Basis
    piles: Floats

    def design(self, block: Block) -> Design:
        """The design matrix of a block."""
        spline = self.basis.design(block)
        if not len(self.piles):
            return spline
        return Design(np.vstack([spline.dense, block.t == self.piles[:, None]]))


def choose_curve(sample: Sample, fit: Fitted, weight: Callable[[Block], Floats]) -> Curve:
    """A curve whose knots grow in number with the sample.

    If a finer one clearly fits the residuals of `fit` better, it is one step finer than that.
    """
    pilot = sample.pilot
    doses, repeats = drawn_doses(sample)
    size = sample.n * len(doses) / pilot.n if repeats == 1 else len(doses)
    if sample.is_binary:
        events = pilot.gather(lambda block: block.y[block.r > 0]).mean()
        size *= min(2 * min(events, 1 - events) * repeats, 1)
    counts = 1.6 * size**0.2 * 1.5 ** np.arange(4)
    counts = np.minimum(counts, min(_MOST_KNOTS, size / 15 * min(repeats, 2))).round().astype(int)
    least = max(_PILE_SHARE * len(doses), LEAST_PILE)
    piles = np.array([end for end in doses[[0, -1]] if (doses == end).sum() >= least])
    curves = [Curve(spline_basis(sample, _knots(doses, count, size)), piles) for count in counts]

    def part(block: Block) -> tuple[tuple[Floats, Floats, Floats], ...]:
        weights, designs = weight(block), [curve.design(block) for curve in curves[:-1]]
        left = weights * (block.y - fit.predict(block))
        return tuple((d.gram(weights), d.sums(left), d.gram(left[0] ** 2)) for d in designs)

    merits = []
    for gram, score, noise in pilot.sum(part):
        axes = whitener(gram)
        # The fit that chance alone would give, allowing for unequal weights and variances.
        chance = max(repeats * np.trace(axes.T @ noise @ axes) / rank(axes), 1e-300)
        merits.append(round(((score @ axes) ** 2).sum() / chance - 3.5 * rank(axes), 6))
    best = int(np.argmax(merits))
    return curves[best + (best > 0)]


def drawn_doses(sample: Sample) -> tuple[Floats, float]:
    """The pilot's doses in order, one for each cluster if it shares one, and the rows to each."""
    pilot = sample.pilot
    doses = pilot.gather(lambda block: block.t[block.r > 0])
    if sample.treatment not in sample.by_cluster:
        return np.sort(doses), 1.0
    _, first = np.unique(pilot.gather(lambda b: b.cluster[b.r > 0]), return_index=True)
    return np.sort(doses[first]), len(doses) / len(first)


def spline_basis(sample: Sample, knots: Floats) -> Basis:
    """The basis of a restricted cubic spline in the dose, or of a line if the knots are few."""
    basis = Basis.of([(sample.treatment,)], sample)
    return replace(basis, knots={sample.treatment: knots}) if len(knots) > 2 else basis


def at_doses(name: str, doses: Floats) -> Block:
    """A row for each dose, with no covariates."""
    return Block.of({name: doses}, len(doses), Roles(name))


def _knots(ordered: Floats, count: int, size: float) -> Floats:
    """Quantiles at evenly spaced normal scores, which reach further out in a larger sample."""
    from scipy.special import ndtr, ndtri

    distinct, rows = np.unique(ordered, return_counts=True)
    if len(distinct) <= (_MOST_KNOTS if rows.min() >= LEAST_PILE else count):
        return distinct
    end = ndtri(np.clip(0.7 / np.sqrt(max(size, 1)), 0.002, 0.05))
    knots = np.unique(np.quantile(ordered, ndtr(np.linspace(end, -end, count))))
    # A spline is straight beyond its last knot, but at the crowded end of a skewed dose, curves
    # such as the logarithm bend most.
    gaps = np.diff(knots)
    if len(gaps) > 1 and max(gaps[0], gaps[-1]) > _SKEWED * min(gaps[0], gaps[-1]):
        return np.union1d(knots, ordered[0 if gaps[0] < gaps[-1] else -1])
    return knots
