"""Anderson and Rubin's confidence set: the effects that leave nothing for an instrument to explain.

At the true effect, outcome - effect * treatment is unrelated to the instruments however weak they
are. So the set covers where an interval around a ratio with a noisy denominator does not.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from causalgraph.data.block import Floats

Pieces = tuple[tuple[float, float], ...]


@dataclass(frozen=True, eq=False)
class Moments:
    """Each instrument's product with the residual at `value`, and with the treatment."""

    value: float
    residual: Floats
    treatment: Floats
    covariance: Floats  # of the residual's products, then the treatment's

    def statistic(self, effect: float) -> float:
        """How far the products are from 0 at this effect: about chi-squared at the true one."""
        mix = [0.0, 1.0] if np.isinf(effect) else [1.0, self.value - effect]
        products = mix[0] * self.residual + mix[1] * self.treatment
        covariance = np.einsum("a,aibj,b->ij", mix, self._by_part(self.covariance), mix)
        return float(products @ solve(covariance, products))

    def accepted(self, critical: float) -> Pieces:
        """The ranges of effects whose statistic is at most `critical`."""
        pieces: list[tuple[float, float]] = []
        for low, high in pairwise([-np.inf, *self._crossings(critical), np.inf]):
            inside = (low + high) / 2 if np.isfinite([low, high]).all() else np.inf
            if self.statistic(inside) <= critical:
                pieces.append((low, high))
        return merged(pieces)

    def p_value(self, pieces: Pieces, tail: Callable[[float], float]) -> float:
        """The level at which the span of the set reaches 0: both signs must then be accepted."""
        around = self.value + self._unit * np.tan(np.linspace(-1.5, 1.5, 31))
        inner = [(low + high) / 2 for low, high in pieces if np.isfinite([low, high]).all()]
        effects = np.array([0.0, -np.inf, np.inf, *around, *inner])
        statistics = np.array([self.statistic(effect) for effect in effects])
        return tail(max(statistics[effects <= 0].min(), statistics[effects >= 0].min()))

    def disagreement(self) -> float:
        """The least statistic of any effect: a Hansen's J that weakness cannot inflate."""
        best, reach, least = 0.0, np.pi / 2, np.inf
        for count in (33, *[9] * 8):  # a grid of angles, which then closes in on its best point
            angles = best + np.linspace(-reach, reach, count)
            found = [self.statistic(effect) for effect in self.value + self._unit * np.tan(angles)]
            best, reach, least = angles[np.argmin(found)], angles[1] - angles[0], min(found)
        return least

    @property
    def support(self) -> float:
        """The first stage's strength were it pure chance: at most the rows that it rests on."""
        count = len(self.treatment)
        chance = self.covariance[count:, count:].trace() / count
        return float(self.treatment @ self.treatment / chance)

    @property
    def _unit(self) -> float:
        """An effect of natural size, which keeps the algebra free of the data's units."""
        residual, treatment = np.diag(self.covariance).reshape(2, -1).sum(axis=1)
        return float(np.sqrt(residual / treatment))

    def _by_part(self, matrix: Floats) -> Floats:
        return matrix.reshape(2, len(self.residual), 2, len(self.residual))

    def _crossings(self, critical: float) -> list[float]:
        """Where the statistic equals `critical`: the roots of a quadratic in matrices."""
        from scipy.linalg import eigvals

        count = len(self.residual)
        products = np.append(self.residual, self.treatment)
        units = np.repeat([1, self._unit], count) / np.sqrt(self.covariance[:count, :count].trace())
        slack = (critical * self.covariance - np.outer(products, products)) * np.outer(units, units)
        parts, one, zero = self._by_part(slack), np.eye(count), np.zeros((count, count))
        roots = eigvals(
            np.block([[zero, one], [-parts[0, :, 0], parts[0, :, 1] + parts[1, :, 0]]]),
            np.block([[one, zero], [zero, parts[1, :, 1]]]),
        )
        real = roots[np.isfinite(roots) & (roots.imag == 0)].real
        return (self.value + self._unit * np.unique(real)).tolist()  # type: ignore[no-any-return]


def solve(covariance: Floats, vector: Floats) -> Floats:
    """The inverse of a covariance times a vector, leaving out directions that do not vary."""
    return np.linalg.pinv(covariance, 1e-12, hermitian=True) @ vector


def merged(pieces: list[tuple[float, float]]) -> Pieces:
    """Ranges in order, with those that touch joined.

    >>> merged([(4, 5), (0, 2), (1, 3)])
    ((0, 3), (4, 5))
    """
    joined: list[tuple[float, float]] = []
    for low, high in sorted(pieces):
        if joined and low <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(high, joined[-1][1]))
        else:
            joined.append((low, high))
    return tuple(joined)
