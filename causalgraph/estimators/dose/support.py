"""The overlap rule for a dose: which doses the data can speak of, and for whom."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.positivity import (
    REFUSE_ABOVE,
    WARN_ABOVE,
    Support,
    least_chance,
    separating_columns,
)
from causalgraph.display.text import number
from causalgraph.errors import OverlapError, listing
from causalgraph.estimators.dose.assignment import Assignment, least_gap
from causalgraph.estimators.dose.curve import LEAST_PILE, drawn_doses
from causalgraph.models import Spline
from causalgraph.models.families import Logistic
from causalgraph.models.fitted import Fitted, Response, Rows
from causalgraph.models.fitting import fit_models

RULE = (
    "A row is unsupported at a dose that is a hundred times rarer among rows like it than among "
    "all rows, and for the effect of one more unit when rows like it all have the same dose."
)
_RARER = 100
_FIXED = 1e-3  # a share of the dose's variance that counts as none
_LEAST_NEAR = 5
_GRID_SIZE = 21
_PROBED_ROWS = 5000


def require_variation(sample: Sample, mean: Fitted) -> None:
    """Raise if the covariates decide the dose."""
    rows = sample.pilot.thinned(_PROBED_ROWS)
    doses, left = rows.gather(lambda block: np.array([block.t, block.t - mean.predict(block)[0]]))
    columns = [name for name in sample.covariates if name not in sample.levels]
    if left.var() <= _FIXED * doses.var():
        raise _decided(sample, _predictors(sample))
    for name in columns:
        if _follows(left, rows.gather(lambda block, name=name: block.columns[name])):  # type: ignore[misc]
            raise _decided(sample, [name])


def _follows(left: Floats, column: Floats) -> bool:
    """Whether what a model leaves is itself a function of the column, of whatever shape."""
    _, place, counts = np.unique(column, return_inverse=True, return_counts=True)
    neighbour = np.roll(np.bincount(place, left) / counts, 1)[place]
    return bool(abs(left - neighbour).mean() < 0.2 * abs(left - np.median(left)).mean())


def _decided(sample: Sample, columns: list[str], whom: str = "") -> OverlapError:
    return OverlapError(
        f"The dose {sample.treatment!r} is all but decided by {listing(columns)}{whom}, so its "
        "effect cannot be told from theirs. Use data in which similar rows got different doses."
    )


def _predictors(sample: Sample) -> list[str]:
    """The columns that say most about which third of the doses a row got."""
    edges = np.quantile(sample.pilot.gather(lambda block: block.t), [1 / 3, 2 / 3])

    def third(block: Block) -> Block:
        # A dose that many rows share lies on an edge, and is a group of its own.
        return block.changed(
            t=np.searchsorted(edges, block.t) + np.searchsorted(edges, block.t, "right")
        )

    return separating_columns(replace(sample.pilot.map(third), arms=tuple(range(5))))


class Observed:
    """The doses in the data, whatever the covariates."""

    def __init__(self, sample: Sample) -> None:
        self.name = sample.treatment
        self.doses, _ = drawn_doses(sample)
        spread, gap = self.doses.std(), least_gap(self.doses)
        self.reach = max(spread * max(0.5, 60 / len(self.doses)), gap * 1.001 * (gap <= spread))

    def holds(self, dose: float) -> bool:
        """Whether several rows are near the dose, and it lies in no wide gap between them."""
        doses, reach = self.doses, self.reach
        if np.count_nonzero(abs(doses - dose) <= reach / 2) < _LEAST_NEAR:
            return False
        # Where doses fill a range, the smallest and the largest fall just short of its ends.
        inner = min(20, len(doses) - 1)
        slack = np.minimum([doses[inner] - doses[0], doses[-1] - doses[-1 - inner]], reach / 8)
        below = doses[doses <= dose].max(initial=doses[0])
        above = doses[doses >= dose].min(initial=doses[-1])
        return bool(doses[0] - slack[0] <= dose <= doses[-1] + slack[1] and above - below <= reach)

    def require(self, doses: Floats) -> None:
        """Raise unless it `holds` each of the doses."""
        if outside := [f"{dose:g}" for dose in doses if not self.holds(dose)]:
            least, low, high, most = map(number, np.quantile(self.doses, [0, 0.05, 0.95, 1]))
            raise OverlapError(
                f"Too few rows have {self.name} near {listing(outside)} for the data to say what "
                f"happens there. The doses run from {least} to {most}, and nine in ten lie from "
                f"{low} to {high}. Name doses that many rows have."
            )

    def grid(self) -> Floats:
        """Doses that span the middle nine tenths of the rows: all of them, if they are few."""
        distinct = np.unique(self.doses)
        if len(distinct) > _GRID_SIZE:
            low, high = np.quantile(self.doses, [0.05, 0.95])
            distinct = np.linspace(low, high, _GRID_SIZE)
        return np.array([dose for dose in np.unique(distinct) if self.holds(dose)])


def unsupported(sample: Sample, assignment: Assignment, doses: Floats | None) -> Floats:
    """The share of the rows that is unsupported at each dose, or for one more unit."""
    # A pile of rows at one dose would raise the bar, so it is held to a bell curve's peak.
    peak = 0.4 / assignment.spread
    pile, is_stuck = _pile(sample)

    def part(block: Block) -> tuple[Floats, float]:
        if doses is None:
            lacking = assignment.precision.predict(block) * assignment.spread**2 > 1 / _FIXED
        else:
            least = np.minimum(assignment.marginal(doses), peak) / _RARER
            lacking = assignment.density(block, doses) < least[:, None]
        is_elsewhere = True if doses is None else doses[:, None] != pile
        return (lacking | (is_stuck(block) & is_elsewhere)) @ block.w, block.w.sum()

    lacking, total = sample.pilot.sum(part)
    return lacking / total


def supported_grid(sample: Sample, assignment: Assignment) -> tuple[Floats, int]:
    """The doses of a curve when none are named, and how many more the overlap rule left out."""
    doses = Observed(sample).grid()
    shares = unsupported(sample, assignment, doses)
    if (kept := shares <= REFUSE_ABOVE).sum() < 2:
        if len(doses) and (found := dose_support(sample, assignment, doses)).is_lacking:
            raise found.refusal()
        raise OverlapError(
            f"No two values of {sample.treatment!r} have enough rows near them for a curve. "
            "Add rows, or use estimate for the effect of one more unit."
        )
    return doses[kept], int((~kept).sum())


def _pile(sample: Sample) -> tuple[float, Rows]:
    """The commonest dose, such as none at all, and which rows had almost no chance of another."""
    rows = sample.pilot.thinned(4 * _PROBED_ROWS)
    doses, counts = np.unique(rows.gather(lambda block: block.t), return_counts=True)
    pile, share = doses[counts.argmax()], counts.max() / rows.n
    if counts.max() < LEAST_PILE or share <= WARN_ABOVE:
        return pile, lambda block: np.zeros(len(block), bool)
    response = Response("the commonest dose", Logistic(), lambda block: 1.0 * (block.t == pile))
    (fit,) = fit_models(Spline(), rows, [response], "propensity")
    least = least_chance(1 - share)
    return pile, lambda block: (block.t == pile) & (1 - fit.predict(block)[0] < least)


def dose_support(sample: Sample, assignment: Assignment, doses: Floats | None) -> Support:
    """The support of the least supported dose, or of one more unit."""
    shares = unsupported(sample, assignment, doses)
    if (share := float(shares.max())) <= WARN_ABOVE:
        return Support(share)
    cause = f"The dose depends most on {listing(_predictors(sample))}."
    if doses is None:
        found = f"{share:.1%} of the rows are like others that all have the same dose"
        return Support(share, found, cause, "Use data in which similar rows got different doses.")
    thin = doses[shares > (REFUSE_ABOVE if share > REFUSE_ABOVE else WARN_ABOVE)]
    found = (
        f"{'up to ' * (len(thin) > 1)}{share:.1%} of the rows have almost no counterpart with "
        f"{sample.treatment} near {listing((f'{dose:.4g}' for dose in thin), 4)}"
    )
    way_out = (
        "Name doses nearer the middle; or name none, for the effect of one more unit on each "
        "row's own dose."
    )
    return Support(share, found, cause, way_out)
