"""How alike the two groups are on each term, before and after adjustment."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats, in_arm
from causalgraph.data.sample import Sample
from causalgraph.display.tables import BalanceTable
from causalgraph.errors import MethodError
from causalgraph.models.basis import Basis, Term, as_names, read_terms

_CAPTION = (
    "An SMD is the treated mean less the control mean, over the root of the mean of the two "
    "groups' variances before adjustment; that denominator serves before and after, and for 0/1 "
    "terms. A variance ratio is treated over control. Balanced groups have SMDs near 0 and ratios "
    "near 1."
)


def balance(
    before: Sample,
    after: Sample,
    weights: Callable[[Block], Floats] | None,
    terms: Sequence[Term],
) -> BalanceTable:
    """Compare all of `before`'s rows with the weighted rows of `after`."""
    basis = replace(Basis.of(terms, before), centres_products=False)
    layout = basis.layout(before)[1:]
    origin = np.array([-dict(basis.expansion(feature)).get((), 0.0) for _, feature in layout])
    means, variances = _moments(before, basis, lambda block: block.w)
    new_means, new_variances = (
        np.full((2, *means.shape), np.nan) if weights is None else _moments(after, basis, weights)
    )
    spread = np.sqrt(variances.mean(axis=0))
    is_constant = spread <= 1e-12 * np.abs(means + origin).max(axis=0)
    columns: dict[str, Floats] = {}
    for when, mean, variance in [("before", means, variances), ("after", new_means, new_variances)]:
        with np.errstate(divide="ignore", invalid="ignore"):
            columns |= {
                f"treated_{when}": mean[1] + origin,
                f"control_{when}": mean[0] + origin,
                f"smd_{when}": np.where(is_constant, 0, (mean[1] - mean[0]) / spread).round(14)
                + 0.0,
                f"variance_ratio_{when}": np.where(is_constant, 1, variance[1] / variance[0]),
            }
    index = pd.Index([name for name, _ in layout], name="term", dtype=str)
    return BalanceTable(pd.DataFrame(columns, index), _CAPTION)


def _moments(sample: Sample, basis: Basis, weights: Callable[[Block], Floats]) -> Floats:
    """The weighted means, and variances, of every feature in the control and the treated arm."""

    def part(block: Block) -> tuple[Floats, Floats, Floats]:
        design, weight = basis.design(block), in_arm(block, 2) * weights(block)
        squared = design.powered(2)
        return design.sums(weight), squared.sums(weight), (weight**2).sum(axis=1, keepdims=True)

    sums, squares, weight_squares = sample.sum(part)
    total = sums[:, :1]
    means = sums / total
    unbiased = np.maximum(1 - weight_squares / total**2, 1e-12)
    return np.array([means, np.maximum(squares / total - means**2, 0) / unbiased])[:, :, 1:]


def standardised_gaps(
    sample: Sample, before: ByRow, after: ByRow | None, terms: list[str] | None
) -> dict[str, pd.DataFrame]:
    """What each estimate's weights give for each term, in its standard deviations from its mean.

    There is a frame of estimates by terms for `smd_before`, and one for `smd_after`.
    """
    if after is None:
        raise MethodError(
            "This method gives rows no weights, so it has no balance. Use DoublyRobust."
        )
    chosen = read_terms(None if terms is None else as_names(terms, "terms"), sample.covariates)
    basis = replace(Basis.of(chosen, sample), centres_products=False)

    def part(block: Block) -> tuple[Floats, Floats, Floats, Floats]:
        design, weight = basis.design(block), block.w[None]
        own = map(design.sums, (weight, before(block), after(block)))
        return design.powered(2).sums(weight), *own  # type: ignore[return-value]

    squares, sums, *weighted = sample.sum(part)
    means, squares = sums / sums[0, 0], squares / sums[0, 0]
    variances = squares - means**2
    spread = np.sqrt(np.where(variances > 1e-13 * squares, variances, np.inf))
    names = pd.Index([name for name, _ in basis.layout(sample)[1:]], name="term", dtype=str)
    return {
        column: pd.DataFrame(((each - each[:, :1] * means) / spread)[:, 1:].round(12), None, names)
        for column, each in zip(("smd_before", "smd_after"), weighted, strict=True)
    }
