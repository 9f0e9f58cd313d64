"""The distribution of a dose: where it was observed, and its generalised propensity score.

The score is the density of the dose given the covariates (Hirano and Imbens 2004). A dose is
modelled as its mean, plus its spread times noise of any shape. The mean and the spread may both
depend on the covariates. Positivity is judged by both distributions.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats, Mask
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.positivity import (
    BINS,
    REFUSE_ABOVE,
    WARN_ABOVE,
    Overlap,
    Support,
    histogram,
    least_chance,
    separating_columns,
)
from causalgraph.display.text import number
from causalgraph.errors import DataError, listing
from causalgraph.models import Spline
from causalgraph.models.basis import Basis, Learned, features_of, rank, whitener
from causalgraph.models.fitted import Family, Fitted, Logistic, Response, Rows
from causalgraph.models.glm import Glm
from causalgraph.models.model import AnyModel, fit_models
from causalgraph.models.precision import fit_precision
from causalgraph.parallel import cached_property

_RULE = (
    "A row is unsupported at a dose that is a hundred times rarer among rows like it than among "
    "all rows, and for the effect of one more unit when rows like it all have the same dose."
)
_RARER = 100
_FIXED = 1e-3  # a share of the dose's variance that counts as none
_PROBED_ROWS = 5000
_LEAST_ROWS, _GRID_SIZE, _MOST_KNOTS = 10, 21, 30
_KNOT_COST = 3  # of chi-squared: between AIC and BIC
_LEAST_NEAR, _LEAST_SHARED = 5, 10  # draws near a dose, and at one that gets its own mean
_HEAP_DENSITY = 3  # for each standard deviation, where a normal density peaks at 0.4
_HEAP_RATIO = 3  # to the rows at either neighbouring value
_LUMPY_SHARE = 0.1
_SKEWED = 3  # how much wider the gap between the knots is at one end than at the other


class Doses:
    """The doses of a sample's pilot. A cluster whose rows share one dose counts as one draw."""

    def __init__(self, sample: Sample) -> None:
        pilot = sample.pilot
        doses = every = pilot.gather(lambda block: block.t[block.r > 0])
        if len(every) < _LEAST_ROWS or not np.ptp(doses):
            raise DataError(
                f"A dose such as {sample.treatment!r} needs {_LEAST_ROWS} usable rows that differ "
                f"in it, and there are {len(every):,} with {len(set(doses))} values. Add rows; or, "
                "if its numbers are codes, list it in categorical=."
            )
        self.draws = sample.n * len(every) / pilot.n  # in the whole sample
        if sample.treatment in sample.by_cluster:
            clusters = pilot.gather(lambda block: block.cluster[block.r > 0])
            doses = every[np.unique(clusters, return_index=True)[1]]
            self.draws = len(doses)
        self.sorted, self.rows_per_draw = np.sort(doses), len(every) / len(doses)
        self.distinct, self.counts = np.unique(doses, return_counts=True)
        self.spread = float(doses.std())
        gaps = np.diff(self.distinct, prepend=-np.inf, append=np.inf)
        self.least_gap = float(gaps.min())
        # A heap is a value that far more rows share than the values near it suggest: a list price,
        # or no dose at all. The values of a count are not heaps.
        shares, gaps = self.counts / len(doses), np.minimum(gaps[:-1], gaps[1:]) / self.spread
        beside = np.maximum(np.append(0, shares[:-1]), np.append(shares[1:], 0))
        is_dense = (shares > _HEAP_DENSITY * gaps) | (shares > _HEAP_RATIO * beside) & (gaps < 0.5)
        is_heap = is_dense & (shares >= 0.01) & (self.counts >= _LEAST_SHARED)
        self.heaps, self.heaped_share = self.distinct[is_heap], float(shares[is_heap].sum())
        self._smooth = self.distinct[~is_heap], self.counts[~is_heap]
        self._unheaped = np.repeat(*self._smooth)

    @property
    def is_lumpy(self) -> bool:
        """Whether so many rows lie on heaps that no derivative at their doses can be measured."""
        return self.heaped_share > _LUMPY_SHARE

    def hold(self, at: Floats) -> Mask:
        """Whether each dose is a heap, or else has several rows near it and lies in no wide gap."""
        doses, is_heap = self._unheaped, np.isin(at, self.heaps)
        if not len(doses):
            return is_heap
        step = 1.001 * self.least_gap if self.least_gap <= self.spread else 0  # as of a count
        reach = max(self.spread * max(0.5, 60 / len(self.sorted)), step)
        near = doses.searchsorted(at + reach / 2, "right") - doses.searchsorted(at - reach / 2)
        below = doses.take(doses.searchsorted(at, "right") - 1, mode="clip")
        above = doses.take(doses.searchsorted(at), mode="clip")
        # Where doses fill a range, the smallest and the largest fall just short of its ends.
        inner, (low, high) = min(20, len(self.sorted) - 1), self.sorted[[0, -1]]
        low -= min(self.sorted[inner] - low, reach / 8)
        high += min(high - self.sorted[-1 - inner], reach / 8)
        is_inside: Mask = (low <= at) & (at <= high) & (above - below <= reach)
        return is_heap | is_inside & (near >= _LEAST_NEAR)

    def grid(self) -> Floats:
        """All doses if they are few, the heaps if most rows lie on them, or else an even grid."""
        grid = self.distinct
        if len(grid) > _GRID_SIZE:
            low, high = np.quantile(self.sorted, [0.05, 0.95])
            even = np.unique(np.linspace(low, high, _GRID_SIZE))
            grid = self.heaps if len(self.heaps) > 2 and self.heaped_share > 0.5 else even
        return grid[self.hold(grid)]

    def knots(self, count: int, size: float) -> Floats:
        """Quantiles at evenly spaced normal scores, which reach further out in a larger sample."""
        from scipy.special import ndtr, ndtri

        ordered, (distinct, rows) = self._unheaped, self._smooth
        if len(distinct) <= (_MOST_KNOTS if (rows >= 2 * _LEAST_SHARED).all() else count):
            return distinct  # type: ignore[no-any-return]
        end = ndtri(np.clip(0.7 / np.sqrt(max(size, 1)), 0.002, 0.05))
        knots = np.unique(np.quantile(ordered, ndtr(np.linspace(end, -end, count))))
        # A spline is straight beyond its last knot, but at the crowded end of a skewed dose,
        # curves such as the logarithm bend most.
        gaps = np.diff(knots)
        if len(gaps) > 1 and max(gaps[0], gaps[-1]) > _SKEWED * min(gaps[0], gaps[-1]):
            return np.union1d(knots, ordered[0 if gaps[0] < gaps[-1] else -1])
        return knots


def dose_spline(sample: Sample, doses: Doses, outcome: Fitted) -> Basis:
    """A restricted cubic spline in the dose, with an indicator of each heap.

    It is undersmoothed: it has more knots than would predict best, and more in a larger sample, so
    that its bias stays below its standard error. It is finer still if that clearly fits the outcome
    better. It holds the dose's square if, and only if, the data show the curve to bend.
    """
    name, pilot, repeats, heaps = sample.treatment, sample.pilot, doses.rows_per_draw, doses.heaps
    size, middle = doses.draws * (1 - doses.heaped_share), np.median(doses.sorted)
    if sample.is_binary:
        risk = pilot.gather(lambda block: block.y[block.r > 0]).mean()
        size *= min(2 * min(risk, 1 - risk) * repeats, 1)
    most = min(_MOST_KNOTS, size / 15 * min(repeats, 2))
    counts = np.minimum(1.6 * size**0.2 * 1.5 ** np.arange(4), most).round().astype(int)
    labels = tuple(f"{name}[= {dose:g}]" for dose in heaps)
    indicators = Learned(labels, lambda block: block.columns[name] == heaps[:, None])
    line = replace(Basis.of([(name,)], sample), learned=(indicators,))
    knots = (doses.knots(count, size) for count in counts)
    bases = [line, *(replace(line, knots={name: k} if len(k) > 2 else {}) for k in knots)]

    def part(block: Block) -> tuple[Floats, tuple[tuple[Floats, Floats], ...]]:
        """The noise's variance on the usual spline, and each basis's fit to the dose's effect."""
        weight, held = block.w * block.r, block.with_column(name, np.full(len(block), middle))
        effect, noise = (weight * (block.y - outcome.predict(each)) for each in (held, block))
        designs = [basis.design(block.afresh()) for basis in bases]
        return designs[1].gram(noise[0] ** 2), tuple(
            (d.gram(weight), d.sums(effect)) for d in designs
        )

    noise, moments = pilot.sum(part)
    axes = [whitener(gram) for gram, _ in moments]
    explained = np.array([((s @ a) ** 2).sum() for (_, s), a in zip(moments, axes, strict=True)])
    ranks = np.array([rank(each) for each in axes])
    chance = repeats * np.trace(axes[1].T @ noise @ axes[1]) / ranks[1]
    gains = (explained - explained[0]) / max(chance, 1e-9 * explained[0], 1e-300)
    if not (best := int(np.argmax((gains - _KNOT_COST * ranks).round(6)))):
        return bases[1]
    # With a square, the spline's straight tails leave nothing that a corner would seem to fit.
    return bases[best].plus(features_of((name, name), sample))


@dataclass(frozen=True, eq=False)
class _Density:
    """A kernel density on an even grid, narrowed so that smoothing adds nothing to its variance."""

    start: float
    step: float
    height: Floats  # 0 at both ends
    least: float  # the height that one draw gives to its own place

    @staticmethod
    def of(values: Floats, weights: Floats, gap: float, draws: float) -> _Density:
        """The density of so many independent `draws`, smooth over any `gap` between values."""
        from scipy.ndimage import gaussian_filter1d

        mean = np.average(values, weights=weights)
        spread = np.average((values - mean) ** 2, weights=weights) ** 0.5
        width = min(max(1.06 * draws**-0.2, 0.6 * gap / spread), 0.7) * spread  # Silverman's
        values = mean + (values - mean) * np.sqrt(1 - (width / spread) ** 2)
        ends = values.min() - 4 * width, values.max() + 4 * width
        bins = min(int(8 * np.ptp(ends) / width), 2**16)
        mass, edges = np.histogram(values, bins, ends, density=True, weights=weights)
        step = edges[1] - edges[0]
        height = gaussian_filter1d(mass, width / step, mode="constant")
        return _Density(edges[0] - step / 2, step, np.pad(height, 1), 0.4 / width / draws)

    def __call__(self, values: Floats) -> Floats:
        # np.interp would search a grid that is known to be even, and take five times as long.
        place = ((values - self.start) / self.step).clip(0, len(self.height) - 1)
        below, rises = place.astype(np.intp), np.diff(self.height, append=0)
        return self.height.take(below) + (place - below) * rises.take(below)  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class DoseScore:
    """The fitted distribution of the dose."""

    mean: Fitted
    precision: Glm  # one over the variance around that mean
    noise: _Density
    marginal: _Density

    @staticmethod
    def fit(
        sample: Sample, doses: Doses, model: AnyModel, folds: int | None, seed: int
    ) -> DoseScore:
        """The score, with `model` for the dose's mean."""
        response = Response("the dose", Family(), lambda block: block.t)
        (mean,) = fit_models(model, sample, [response], "propensity", folds=folds, seed=seed)
        t, expected, weights = sample.pilot.gather(
            lambda block: np.array([block.t, mean.predict(block)[0], block.w])
        )
        if (t - expected).var() <= _FIXED * t.var():  # there is no density to fit
            raise _decided(sample, _predictors(sample)).refusal()
        precision = fit_precision(sample, mean, "the dose", response.values, doses.rows_per_draw)
        scale = sample.pilot.gather(precision.predict)[0] ** 0.5
        gap, draws = doses.least_gap, len(t) / doses.rows_per_draw
        noise = _Density.of((t - expected) * scale, weights, gap * np.median(scale), draws)
        return DoseScore(mean, precision, noise, _Density.of(t, weights, gap, draws))

    def residual(self, block: Block) -> Floats:
        """Each row's dose less the one expected of it."""
        return block.t - self.mean.predict(block)[0]  # type: ignore[no-any-return]

    def density(self, block: Block, doses: Floats) -> Floats:
        """Each row's density at each dose."""
        scale, mean = np.sqrt(self.precision.predict(block)[0]), self.mean.predict(block)[0]
        return np.array([scale * self.noise((dose - mean) * scale) for dose in doses])

    def weight(self, block: Block) -> Floats:
        """The stabilised weight, which makes the rows at each dose look like everyone."""
        scale = np.sqrt(self.precision.predict(block)[0])
        own = np.maximum(self.noise(self.residual(block) * scale), self.noise.least)
        return np.maximum(self.marginal(block.t), self.marginal.least) / (scale * own)  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Positivity:
    """Which doses some rows can speak of. In place of doses, None asks for the derivative."""

    sample: Sample
    doses: Doses
    score: DoseScore

    def unsupported(self, at: Floats | None) -> Floats:
        """The share of the rows that is unsupported at each dose, or for the derivative."""
        score, spread, (commonest, is_stuck) = self.score, self.doses.spread, self._stuck

        def part(block: Block) -> tuple[Floats, float]:
            if at is None:
                lacking = score.precision.predict(block) * spread**2 > 1 / _FIXED
            else:  # a heap would raise the bar, so that is held to a normal density's peak
                least = np.minimum(score.marginal(at), 0.4 / spread) / _RARER
                lacking = score.density(block, at) < least[:, None]
            is_elsewhere = True if at is None else at[:, None] != commonest
            return (lacking | (is_stuck(block) & is_elsewhere)) @ block.w, block.w.sum()

        lacking, total = self.sample.pilot.sum(part)
        return lacking / total

    def supported(self, at: Floats) -> Floats:
        """Those of the doses that would not be refused."""
        at = at[self.doses.hold(at)]
        return at[self.unsupported(at) <= REFUSE_ABOVE] if len(at) else at

    def support(self, at: Floats | None) -> Support:
        """The support of the least supported dose, or of the derivative."""
        name = self.sample.treatment
        if self._deciders:
            return _decided(self.sample, self._deciders)
        if at is not None and (outside := [f"{dose:g}" for dose in at[~self.doses.hold(at)]]):
            low, high = map(number, self.doses.sorted[[0, -1]])
            finding = f"too few rows have {name} near {listing(outside)}"
            return _lacking(1, finding, f"The doses run from {low} to {high}.", self._way_out())
        shares = self.unsupported(at)
        if (share := float(shares.max())) <= WARN_ABOVE:
            return Support(share)
        cause = f"The dose depends most on {listing(_predictors(self.sample))}."
        if at is None:
            finding = f"{share:.1%} of the rows are like others that all have the same dose"
            way_out = "Use PartiallyLinear(), which is about the rows whose dose could vary."
            return _lacking(share, finding, cause, way_out)
        thin = at[shares > (REFUSE_ABOVE if share > REFUSE_ABOVE else WARN_ABOVE)]
        shown = f"up to {share:.1%}" if len(thin) > 1 else f"{share:.1%}"
        near = listing((f"{dose:.4g}" for dose in thin), 4)
        finding = f"{shown} of the rows have almost no counterpart with {name} near {near}"
        return _lacking(share, finding, cause, self._way_out() if share > REFUSE_ABOVE else "")

    def grid(self) -> tuple[Floats, tuple[str, ...]]:
        """The default doses of a curve, and a note if some are left out for lack of support."""
        grid = self.doses.grid()
        if len(kept := self.supported(grid)) < 2:
            if len(grid) and (support := self.support(grid)).is_lacking:
                raise support.refusal()
            finding = f"no two values of {self.sample.treatment!r} have enough rows near them"
            raise _lacking(1, finding, "", self._way_out()).refusal()
        cut = len(grid) - len(kept)
        note = f"{cut} doses are left out: too many rows have almost no counterpart near them."
        return kept, (note,) if cut else ()

    def overlap(self, at: Floats | None, weights: ByRow) -> Overlap:
        """Each estimate's support, and the doses expected of rows that got low and high ones."""
        sample, name, mean = self.sample, self.sample.treatment, self.score.mean

        def sums(block: Block) -> tuple[Floats, Floats]:
            own = abs(weights(block)) if at is None else weights(block)  # a slope's add up to 0
            return own.sum(axis=1), np.vecdot(own, own)

        (total, squares), shares = sample.sum(sums), self.unsupported(at)
        index = pd.Index(["one more unit"] if at is None else at, name=name)
        doses, expected, w = sample.pilot.gather(
            lambda block: np.array([block.t, mean.predict(block)[0], block.w])
        )
        low, span, middle = doses.min(), np.ptp(doses), doses.mean()
        halves = {f"{name} up to {middle:.4g}": doses <= middle, "a higher dose": doses > middle}
        bins = {
            label: histogram(expected[rows], w[rows] / w[rows].sum(), low, span)
            for label, rows in halves.items()
        }
        edges = pd.Index(low + span * np.arange(BINS) / BINS, name=f"Expected {name}")
        return Overlap(
            pd.DataFrame({"effective_size": total**2 / squares, "unsupported": shares}, index),
            float(shares.max()),
            pd.DataFrame(bins, edges),
            f"unsupported is a share of all rows. {_RULE}",
        )

    def _way_out(self) -> str:
        """What to ask for in place of doses that were refused. Each is tried as it is printed."""
        grid = self.doses.grid()
        for digits in (3, 6, 17):
            if len(able := self.supported(np.unique([float(f"{a:.{digits}g}") for a in grid]))) > 1:
                shown = able[np.unique(np.linspace(0, len(able) - 1, 5).round().astype(int))]
                return f"Name doses that the data support, such as {listing(map(str, shown))}."
        if self.doses.is_lumpy or self.unsupported(None)[0] > REFUSE_ABOVE:
            return "Use estimate with PartiallyLinear() and no doses, for one more unit."
        return "Use estimate and name no doses, for the effect of one more unit."

    @cached_property
    def _stuck(self) -> tuple[float, Rows]:
        """The commonest dose, such as none, and which rows had almost no chance of another."""
        doses = self.doses
        dose, count = doses.distinct[doses.counts.argmax()], doses.counts.max()
        if count < 20 or (share := count / len(doses.sorted)) <= WARN_ABOVE:
            return dose, lambda block: np.zeros(len(block), bool)
        response = Response("the commonest dose", Logistic(), lambda block: 1.0 * (block.t == dose))
        rows = self.sample.pilot.thinned(4 * _PROBED_ROWS)
        (fit,) = fit_models(Spline(), rows, [response], "propensity")
        least = least_chance(1 - share)
        return dose, lambda block: (block.t == dose) & (1 - fit.predict(block)[0] < least)

    @cached_property
    def _deciders(self) -> list[str]:
        """The number columns of which the dose is a function, of a shape that its model missed."""
        block = self.sample.pilot.thinned(_PROBED_ROWS).whole("Positivity")
        left = self.score.residual(block)

        def decides(column: Floats) -> bool:
            _, place, counts = np.unique(column, return_inverse=True, return_counts=True)
            neighbour = np.roll(np.bincount(place, left) / counts, 1)[place]
            return bool(abs(left - neighbour).mean() < 0.2 * abs(left - np.median(left)).mean())

        names = [name for name in self.sample.covariates if name not in self.sample.levels]
        return [name for name in names if decides(block.columns[name])]


def _lacking(share: float, finding: str, cause: str, way_out: str) -> Support:
    return Support(share, finding, cause, way_out, headline="The data cannot give this effect")


def _decided(sample: Sample, columns: list[str]) -> Support:
    finding = f"the dose {sample.treatment!r} is all but decided by {listing(columns)}"
    return _lacking(1, finding, "", "Use data in which similar rows got different doses.")


def _predictors(sample: Sample) -> list[str]:
    """The columns that say most about which third of the doses a row got."""
    edges = np.quantile(sample.pilot.gather(lambda block: block.t), [1 / 3, 2 / 3])

    def third(block: Block) -> Block:
        # A dose that many rows share lies on an edge, and is a group of its own.
        return block.changed(t=edges.searchsorted(block.t) + edges.searchsorted(block.t, "right"))

    return separating_columns(replace(sample.pilot.map(third), arms=tuple(range(5))))
