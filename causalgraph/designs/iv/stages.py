"""Both stages of least squares, from one pass for the products and one for the residuals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.errors import DataError, MethodError, listing
from causalgraph.models.basis import Basis
from causalgraph.models.design import rank, whitener

MOST_INSTRUMENTS = 300


@dataclass(frozen=True, eq=False)
class Stages:
    """The regressions of the outcome and the treatment on the instruments, given the covariates."""

    basis: Basis
    responses: Callable[[Block], Floats]  # the outcome and the treatment
    # Coefficients on the basis: of the covariates' fit to each response, then of the instruments,
    # made orthonormal to the covariates and to each other.
    coef: Floats
    reduced_form: Floats
    first_stage: Floats
    covariates: int  # independent ones, with the intercept

    @cached_property
    def value(self) -> float:
        """The effect."""
        return float(self.first_stage @ self.reduced_form / (self.first_stage @ self.first_stage))

    def net(self, block: Block) -> tuple[Floats, Floats, Floats]:
        """The outcome, the treatment and the instruments, net of the covariates."""
        fitted = self.basis.design(block).times(self.coef)
        outcome, treatment = self.responses(block) - fitted[:2]
        return outcome, treatment, fitted[2:]

    def influence(self, block: Block) -> Floats:
        """Each row's part in the effect, in `Moments`, and in the first stage's coefficients."""
        outcome, treatment, instruments = self.net(block)
        residual, moved = outcome - self.value * treatment, self.first_stage @ instruments
        weighted = instruments * block.w
        own = block.w * moved * residual / (self.first_stage @ self.first_stage)
        return np.vstack(
            [own, weighted * residual, weighted * treatment, weighted * (treatment - moved)]
        )

    def loads(self, block: Block) -> Floats:
        """Each row's weight among those pushed towards the treatment, and those pushed away."""
        moved = block.w * (self.first_stage @ self.net(block)[2])
        is_moved = np.abs(moved) > 1e-9 * np.abs(moved).max()
        return np.where(is_moved, np.maximum([moved, -moved], 0), 0.0)


def fit_stages(
    sample: Sample, instruments: Sequence[str], amount: Callable[[Block], Floats], basis: Basis
) -> Stages:
    """Fit both stages on a basis of the sample's covariates, which include the instruments."""
    centre = sample.centres[sample.outcome]

    def responses(block: Block) -> Floats:
        return np.array([block.y - centre, amount(block)])

    def part(block: Block) -> tuple[Floats, Floats, Floats]:
        design, values = basis.design(block), responses(block)
        return design.gram(block.w), design.sums(values * block.w), values**2 @ block.w

    is_instrument = np.array([bool(f) and f[0][0] in instruments for _, f in basis.layout(sample)])
    if is_instrument.sum() > MOST_INSTRUMENTS:
        raise MethodError(
            f"The levels of {listing(instruments)} make {is_instrument.sum():,} instruments, and "
            f"the limit is {MOST_INSTRUMENTS}. Group the levels."
        )
    gram, products, squares = sample.sum(part)
    held = whitener(gram * np.outer(~is_instrument, ~is_instrument))
    axes = _own_variation(gram, held, is_instrument)
    fits = products @ held @ held.T
    reduced_form, first_stage = products @ axes
    covariates = [name for name in sample.covariates if name not in instruments]
    given = f" once {listing(covariates)} are held fixed" if covariates else ""
    if sample.n < rank(held) + axes.shape[1] + 2:
        raise DataError(
            f"{sample.n:,} rows are too few to measure an error beside "
            f"{rank(held) + axes.shape[1]:,} coefficients. Add rows, or group rare levels."
        )
    if not axes.size:
        raise DataError(
            f"The instrument {listing(map(repr, instruments))} does not vary{given}, so it can "
            "move nothing. Use data in which it does, or another instrument."
        )
    if first_stage @ first_stage <= 1e-18 * squares[1]:
        raise DataError(
            f"{sample.treatment!r} does not move at all with the instrument "
            f"{listing(map(repr, instruments))}{given}, so its effect cannot be estimated. "
            "Use another instrument."
        )
    return Stages(
        basis, responses, np.vstack([fits, axes.T]), reduced_form, first_stage, rank(held)
    )


def _own_variation(gram: Floats, held: Floats, is_instrument: Floats) -> Floats:
    """Orthonormal combinations of the instruments that the covariates do not explain."""
    wanted = np.append(True, is_instrument[1:])  # with the intercept, which `held` takes out again
    own = whitener(gram * np.outer(wanted, wanted))[:, 1:]
    own = own[:, own.any(axis=0)]
    net = own - held @ (held.T @ gram @ own)
    shares, turn = np.linalg.eigh(net.T @ gram @ net)
    kept = shares > 1e-10
    return net @ turn[:, kept] / np.sqrt(shares[kept])  # type: ignore[no-any-return]
