"""A block's design matrix, and the linear algebra that fits share."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from causalgraph.data.block import Floats, Ints
from causalgraph.data.sums import combinations_of, products, sums_by


@dataclass(frozen=True, eq=False)
class Design:
    """Features by rows. A category with many levels is kept as codes, not as indicators."""

    dense: Floats  # its first row is the intercept
    wide: tuple[tuple[slice, Ints], ...] = ()  # each category's place among the features

    @property
    def width(self) -> int:
        """The number of features."""
        return int(self.wide[-1][0].stop) if self.wide else len(self.dense)

    def take(self, rows: Ints) -> Design:
        """The design of some rows."""
        wide = tuple((place, codes[rows]) for place, codes in self.wide)
        return Design(self.dense.take(rows, axis=1), wide)

    def powered(self, power: int) -> Design:
        """The design with each feature's size raised to a power."""
        return Design(np.abs(self.dense) ** power, self.wide)

    def times(self, coef: Floats) -> Floats:
        """For each row of coefficients, every data row's linear predictor."""
        result = combinations_of(coef[:, : len(self.dense)], self.dense)
        for place, codes in self.wide:
            result += coef[:, place][:, codes]
        return result

    def sums(self, values: Floats) -> Floats:
        """For each row of `values`, its sum of products with every feature."""
        dense = products(values, self.dense)
        if not self.wide:
            return dense
        return np.hstack([dense, *(sums_by(c, values, p.stop - p.start) for p, c in self.wide)])

    def gram(self, weight: Floats) -> Floats:
        """The weighted sums of products of all pairs of features. No weight may be negative."""
        root = np.sqrt(weight)
        scaled = self.dense * root
        top = scaled @ scaled.T  # numpy sees the symmetry, and does half the work
        if not self.wide:
            return top
        scaled *= root
        top = np.hstack([top, *(sums_by(c, scaled, p.stop - p.start) for p, c in self.wide)])
        gram = np.zeros((self.width, self.width))
        gram[: len(top)], gram[:, : len(top)] = top, top.T
        for place, _ in self.wide:
            np.fill_diagonal(gram[place, place], top[0, place])
        for (first, a), (second, b) in combinations(self.wide, 2):
            np.add.at(gram[first, second], (a, b), weight)
            gram[second, first] = gram[first, second].T
        return gram

    def quadratic(self, matrix: Floats) -> Floats:
        """x' matrix x for every data row x, with a symmetric matrix."""
        count = len(self.dense)
        result: Floats = np.einsum("ij,ij->j", self.times(matrix[:count]), self.dense)
        for place, codes in self.wide:
            result += np.einsum("ji,ij->j", matrix[place, :count][codes], self.dense)
            for other, other_codes in self.wide:
                result += matrix[place, other][codes, other_codes]
        return result


def whitener(gram: Floats) -> Floats:
    """A matrix W such that W W' inverts a Gram matrix whose first feature is the intercept.

    Constant and redundant features get columns of zeros, in a way that depends on neither their
    units nor their order. Leading axes are batches.

    >>> x = np.array([[1, 1, 1], [1, 2, 4], [2, 4, 8]], dtype=float)
    >>> rank(whitener(x @ x.T))
    2
    """
    count = gram[..., :1, :1]
    means = gram[..., :1, 1:] / count
    spread = gram[..., 1:, 1:] - gram[..., 1:, :1] * means
    variance = np.einsum("...ii->...i", spread)
    varies = variance > 1e-12 * np.einsum("...ii->...i", gram)[..., 1:]
    scale = (varies / np.sqrt(np.where(varies, variance, 1)))[..., None]
    values, vectors = np.linalg.eigh(spread * scale * scale.mT)
    kept = values > 1e-11
    slopes = scale * vectors * (kept / np.sqrt(np.where(kept, values, 1)))[..., None, :]
    result = np.zeros_like(gram)
    result[..., :1, :1], result[..., :1, 1:], result[..., 1:, 1:] = (
        count**-0.5,
        -means @ slopes,
        slopes,
    )
    return result


def rank(whitening: Floats) -> int:
    """The number of independent features behind a whitener."""
    return int(whitening.any(axis=0).sum())
