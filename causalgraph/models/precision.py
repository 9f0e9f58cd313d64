"""A model of heteroscedasticity: how a number's residual variance follows the covariates."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from causalgraph.data.block import Block, Floats, ones
from causalgraph.data.sample import Sample
from causalgraph.models.basis import Basis, rank, read_terms, whitener
from causalgraph.models.fitted import Fitted, Response, Tilt
from causalgraph.models.glm import Glm, fit_glms

_LEAST_SHARE = 1e-4  # of the mean variance; it keeps rows that never vary at a finite precision


def fit_precision(
    sample: Sample, mean: Fitted, name: str, values: Callable[[Block], Floats], repeats: float = 1
) -> Glm:
    """A log-linear model of one over the variance.

    It is a constant, unless the squared residuals clearly follow the covariates or the terms of
    the `mean` model. `repeats` rows, such as a cluster's, count as one draw.
    """
    bases = [Basis.of((), sample), Basis.of(read_terms(None, sample.informative), sample)]
    bases += [mean.basis] if isinstance(mean, Glm) else []

    def squares(block: Block) -> Floats:
        return (values(block) - mean.predict(block)[0]) ** 2  # type: ignore[no-any-return]

    pilot = sample.pilot
    squared, weights = pilot.gather(lambda block: np.array([squares(block), block.w]))
    variance = np.average(squared, weights=weights)
    # Roots, so that a few large residuals cannot pass for a pattern.
    roots = np.sqrt(squared)
    middle, scatter = roots.mean(), repeats * max(roots.var(), 1e-12 * variance)

    def merit(basis: Basis) -> float:
        def part(block: Block) -> tuple[Floats, Floats]:
            design = basis.design(block)
            return design.gram(ones(len(block))), design.sums(
                np.sqrt(squares(block))[None] - middle
            )

        gram, score = pilot.sum(part)
        axes = whitener(gram)
        extra = rank(axes) - 1
        return float(((score @ axes) ** 2).sum() / scatter - extra - 5 * np.sqrt(2 * extra))

    # With these two rows, Tilt's loss is that of a normal distribution's precision.
    response = Response(
        f"the spread of {name}",
        Tilt(),
        lambda block: np.array([ones(len(block)), squares(block) + _LEAST_SHARE * variance]),
    )
    basis = max(bases, key=lambda each: round(merit(each), 6))
    (fit,) = fit_glms(pilot, basis, [response])
    return fit if pilot.n == sample.n else fit_glms(sample, basis, [response], [fit.coef])[0]
