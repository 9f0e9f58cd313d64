"""Imputation by chained equations that are compatible with a model of the outcome.

A regression of a covariate on the outcome cannot hold when the outcome bends in that covariate.
So each blank is drawn as Bartlett and others (2015) propose: candidates come from a model of the
covariate given the others, and one is chosen by how likely it makes the row's own outcome. Numbers
get their candidates by predictive mean matching, so only observed values are ever drawn. Columns
that all but fix each other are drawn as a block, from one donor (van Buuren 2018, section 4.7).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs, dtrtrs

from causalgraph.data.block import Array, Floats, Ints
from causalgraph.errors import DataError
from causalgraph.parallel import in_parallel

MOST_CATEGORIES = 50
_LEAST_IN_ARM = 30  # rows, for an arm to have models of its own
_LEAST_OBSERVED = 5
_CANDIDATES = 16  # for each blank and sweep, besides its present value
_KNOTS = (0.05, 0.275, 0.5, 0.725, 0.95)  # Harrell's (2015) quantiles for a natural spline
# Cauchy priors on standardised coefficients: the first is that of Gelman and others (2008). The
# second lets the few bends and products that matter through, and holds the rest near 0.
_LINEAR_SCALE, _BEND_SCALE = 1.25, 0.1
_MOST_PRODUCTS, _CLEAR = 10, 3.0  # the second is in standard errors
_BENDS = np.outer([1, -1], 2.0 ** np.arange(-4, 6)).astype(np.float32).reshape(-1, 1)  # per SD
_LEFT_CORRELATION = 0.1  # between successive imputations
_LONGEST_THINNING = 25
_TIGHT = 0.8  # a partial correlation past which two blanks, drawn in turn, hold each other in place
_MOST_PATTERNS, _MATCHED_AXES, _JITTER = 8, 3, 0.05  # of blocks; the last is in SDs
_ROUNDING = 1e-5  # single precision halves the time, and so small a ridge covers its errors
_PIECE = 1 << 18  # numbers


class Variable(NamedTuple):
    """A column as numbers or codes, with NaN for a blank."""

    values: Floats
    is_category: bool = False
    cluster: Ints | None = None  # each row's, if the rows of a cluster share one value


def imputations(
    variables: Mapping[str, Variable],
    wanted: Sequence[str],
    treatment: str,
    outcome: Variable,
    duration: Variable | None,
    cluster: Ints | None,
    order: Ints,
    seed: int,
) -> Iterator[dict[str, Ints]]:
    """Imputations without end: for each wanted variable and row, the row whose value it takes.

    Each arm has a chain of its own, which takes its rows in the given `order`.
    """
    outcomes, arms = _outcomes(outcome, duration is not None), _arms(variables[treatment].values)
    problems = {name: _problem(name, variable, arms) for name, variable in variables.items()}
    if refusals := [problems[name] for name in wanted if problems[name]]:
        raise DataError(refusals[0])
    variables = {name: variable for name, variable in variables.items() if not problems[name]}
    known: dict[str, Ints] = {name: np.arange(len(arms)) for name in wanted}
    if cluster is not None:
        variables |= _from_clusters(variables, outcomes, cluster, known)
    groups = [order[arms[order] == arm] for arm in np.unique(arms)]

    def chain(rows: Ints, rng: np.random.Generator) -> Iterator[dict[str, Ints]]:
        own = {
            name: Variable(values[rows], is_category, None if shared is None else shared[rows])
            for name, (values, is_category, shared) in variables.items()
        }
        ranks = None if duration is None else np.unique(duration.values[rows], False, True)[1]
        yield from _Chain(own, [each[rows] for each in outcomes], ranks, rng).draws(wanted)

    chains = list(map(chain, groups, np.random.default_rng(seed).spawn(len(groups))))
    while True:
        donors = {name: np.empty(len(arms), int) for name in wanted}
        drawn = in_parallel(next, chains, len(arms) / len(groups))
        for rows, own in zip(groups, drawn, strict=True):
            for name in wanted:
                donors[name][rows] = known[name][rows[own[name]]]
        yield donors


def _outcomes(outcome: Variable, has_duration: bool) -> list[Floats]:
    """With a duration, each way in which follow-up ends is an outcome, and so is censoring."""
    values = outcome.values
    if not (has_duration or outcome.is_category):
        return [values]
    levels = np.unique(values[~np.isnan(values)])
    levels = levels[1:] if len(levels) == 2 and not has_duration else levels[:MOST_CATEGORIES]
    return [np.where(np.isnan(values), np.nan, values == each) for each in levels]


def _arms(treatment: Floats) -> Ints:
    """The groups that are imputed apart. Small arms, or doses, are one, with it as a covariate."""
    _, arms, counts = np.unique(treatment, return_inverse=True, return_counts=True)
    is_small = counts < _LEAST_IN_ARM
    if np.count_nonzero(~is_small) > 8 or 2 * counts[is_small].sum() > len(arms):
        return 0 * arms
    return np.where(is_small[arms], counts.argmax(), arms)


def _problem(name: str, variable: Variable, arms: Ints) -> str:
    """Why a variable's blanks cannot be imputed; nothing if they can."""
    is_seen = ~np.isnan(variable.values)
    if is_seen.all():
        return ""
    if (least := np.bincount(arms, is_seen)[np.unique(arms)].min()) < _LEAST_OBSERVED:
        return (
            f"In one treatment group only {least:.0f} rows have a value of {name!r}, too few to "
            "impute the others from. Say what a blank stands for with fill=, or do without it."
        )
    if variable.is_category and np.nanmax(variable.values) >= MOST_CATEGORIES:
        return (
            f"The column {name!r} has more than {MOST_CATEGORIES} levels, too many to impute. "
            f"Group them, or make a blank a level of its own with fill={ {name: 'unknown'} }."
        )
    return ""


def _from_clusters(
    variables: Mapping[str, Variable],
    outcomes: list[Floats],
    cluster: Ints,
    known: dict[str, Ints],
) -> dict[str, Variable]:
    """What a row's cluster tells of it: the others' means, or the very value that they all share.

    `known` is given, for each blank of a shared value, a row of the cluster that has it.
    """
    found, averaged = {}, outcomes[:3]
    for name in known:
        values = variables[name].values
        seen = np.flatnonzero(~np.isnan(values))
        holder = np.full(cluster.max() + 1, -1)
        holder[cluster[seen]] = seen
        has_mates = 2 * np.count_nonzero(holder >= 0) <= len(seen)
        if has_mates and (values[seen] == values[holder[cluster[seen]]]).all():
            known[name] = np.where(holder[cluster] < 0, known[name], holder[cluster])
            found[name] = variables[name]._replace(values=values[known[name]], cluster=cluster)
        elif variables[name].is_category:
            averaged += [np.where(np.isnan(values), np.nan, values == k) for k in range(1, 4)]
        else:
            averaged.append(values)
    for at, values in enumerate(averaged):
        is_seen, centred = ~np.isnan(values), np.nan_to_num(values - np.nanmean(values))
        others = np.bincount(cluster, is_seen)[cluster] - is_seen
        means = (np.bincount(cluster, centred)[cluster] - centred) / (others + 1)
        found[f"(cluster mean {at})"] = Variable((means / (centred.std() or 1)).round(6))
    return found


class _Column:
    """A variable as the place of each row's value among the observed ones, with their features."""

    def __init__(self, variable: Variable, start: int, lots: Floats) -> None:
        is_blank = np.isnan(variable.values)
        self.blank, seen = np.flatnonzero(is_blank), np.flatnonzero(~is_blank)
        distinct, first, places, counts = np.unique(variable.values[seen], True, True, True)
        self.first, self.counts = seen[first], counts
        self.is_category = variable.is_category or len(distinct) <= 2
        if self.is_category:
            commonest = np.argsort(-counts, kind="stable")[1:MOST_CATEGORIES]
            table = commonest[:, None] == np.arange(len(distinct))
            table = table - (table @ counts / len(seen))[:, None]
        else:
            table = _spline(distinct, counts, variable.values[seen])
        self.table = table.astype(np.float32)  # [feature, value]
        self.features = start + np.arange(len(table))
        self.linear = self.features if self.is_category else self.features[:1]
        # The rows of a cluster that shares one value all follow the first of them.
        self.leader = None
        if variable.cluster is not None:
            _, leaders, cluster = np.unique(variable.cluster[self.blank], True, True)
            self.leader = leaders[cluster]
        self.state = np.empty(len(is_blank), int)
        self.state[seen] = places
        # A blank starts from the row with the next lot, so a row's blanks start from one donor.
        order = np.argsort(lots[seen])
        donors = np.searchsorted(lots[seen][order], lots[self.blank]) % len(seen)
        self.state[self.blank] = self.shared(places[order[donors]])

    def shared(self, draws: Array) -> Array:
        """Draws for the blanks, made equal within clusters where they must be."""
        return draws if self.leader is None else draws[..., self.leader]


def _spline(distinct: Floats, counts: Ints, values: Floats) -> Floats:
    """A straight line and the bends of a natural cubic spline, uncorrelated and of variance 1."""
    x, knots = ((v - values.mean()) / values.std() for v in (distinct, np.quantile(values, _KNOTS)))
    knots = np.unique(knots)
    cubes = np.maximum(x - knots[:, None], 0) ** 3
    slopes = (cubes[:-1] - cubes[-1]) / (knots[-1] - knots[:-1, None])
    share, features = counts / counts.sum(), [np.ones(len(x)), x]
    for bend in slopes[:-1] - slopes[-1:]:
        rest = bend - np.array(features).T @ (np.array(features) @ (share * bend))
        if (variance := share @ rest**2) > 1e-10 * (share @ bend**2):
            features.append(rest / np.sqrt(variance))
    return np.array(features[1:])


@dataclass(eq=False)
class _Regression:
    """A Bayesian regression that takes one Gibbs step whenever the data have changed."""

    family: Literal["normal", "logistic", "poisson"]
    mode: Floats
    coef: Floats  # the last draw
    deviation: float = 1.0  # of a normal response about its mean

    def draw(
        self,
        x: Array,
        y: Array,
        scales: Floats,
        rng: np.random.Generator,
        offset: Array | float = 0,
        gram: Array | None = None,
    ) -> Array:
        """Draw the coefficients whose prior scale is above 0, and give the linear predictor.

        `gram` is `x @ x.T`, which is a normal model's information, if the caller has it.
        """
        free = np.flatnonzero(scales)
        standard = self.coef[free] / self.deviation
        prior = rng.exponential(2 / (scales[free] ** 2 + standard**2))
        mean = _predictor(self.mode, x) + offset
        if self.family == "logistic":
            mean = 1 / (1 + np.exp(-mean.clip(-15, 15)))
            gram = _weighted_gram(x, mean * (1 - mean))
        elif self.family == "poisson":
            gram = _weighted_gram(x, mean := np.exp(mean.clip(-30, 10)))
        information = (np.dot(x, x.T) if gram is None else gram)[free][:, free].astype(float)
        factor = dpotrf(information + np.diag(prior + _ROUNDING * information.diagonal()))[0]
        gradient = np.dot(x, y - mean)[free] - prior * self.mode[free]
        step = dpotrs(factor, gradient)[0]
        if self.family != "normal":  # a long Newton step can overshoot
            step /= max(1, np.sqrt(abs(step @ information @ step) / (information[0, 0] + 1)))
        self.mode[free] += step
        noise = dtrtrs(factor, rng.standard_normal(len(free)))[0]
        self.coef[free] = self.mode[free] + self.deviation * noise
        predicted = _predictor(self.coef, x)
        if self.family == "normal":
            residual = y - predicted
            squares = np.dot(residual, residual) + prior @ self.coef[free] ** 2 + 1e-4
            self.deviation = float(np.sqrt(squares / rng.chisquare(len(y) + len(free))))
        return predicted


def _predictor(coef: Array, x: Array) -> Array:
    return np.dot(coef.astype(x.dtype), x)  # type: ignore[no-any-return]


def _ridged(gram: Array) -> Array:
    return gram + np.diag(1 + _ROUNDING * gram.diagonal())


def _weighted_gram(x: Array, weight: Array) -> Array:
    """The weighted sums of the features' products, from pieces that fit the cache."""
    root, size = np.sqrt(weight), _PIECE // len(x) + 1
    pieces = (x[:, at : at + size] * root[at : at + size] for at in range(0, len(root), size))
    return sum(np.dot(piece, piece.T) for piece in pieces)  # type: ignore[return-value]


class _OutcomeModel:
    """The likelihood of one outcome: normal, logistic, or that of proportional hazards."""

    def __init__(self, outcome: Floats, rank: Ints | None, width: int) -> None:
        self.is_seen, self.rank = ~np.isnan(outcome), rank  # the rank is of the follow-up time
        self.seen = slice(None) if self.is_seen.all() else np.flatnonzero(self.is_seen)
        values = outcome[self.seen]
        self.model = _Regression("normal", np.zeros(width), np.zeros(width))
        if self.rank is not None or len(np.unique(values)) == 2:
            self.model.family = "logistic" if self.rank is None else "poisson"
            y = outcome == values.max()
        else:
            y = np.nan_to_num((outcome - values.mean()) / values.std())
        self.y: Array = y.astype(np.float32)
        self.given = self.y[self.seen].copy()
        self.predicted: Array = np.zeros_like(self.y)
        self.hazard = np.ones_like(self.y)  # the cumulative baseline hazard at each row's time

    def draw(
        self, x: Array, gram: Callable[[], Array], scales: Floats, rng: np.random.Generator
    ) -> None:
        model, seen = self.model, self.seen
        if self.rank is not None:  # Breslow's estimate
            risk = np.exp(_predictor(model.mode, x).clip(-15, 15))
            at_risk = np.bincount(self.rank, risk)[::-1].cumsum()[::-1]
            hazard = (np.bincount(self.rank, self.y) / at_risk).cumsum() + 1e-12
            self.hazard = hazard.astype(x.dtype)[self.rank]
        if not self.is_seen.all():
            model.draw(x[:, seen], self.y[seen], scales, rng)
            self.predicted = _predictor(model.coef, x)
        elif model.family == "normal":
            self.predicted = model.draw(x, self.y, scales, rng, gram=gram())
        else:
            self.predicted = model.draw(x, self.y, scales, rng, np.log(self.hazard))

    def choose_scale(self, x: Array) -> None:
        """Model a skewed outcome as the shifted logarithm that is likeliest (Box and Cox 1964)."""
        if self.model.family != "normal":
            return
        x, y = x[:, self.seen], self.given
        logs = np.log1p(_BENDS * np.where(_BENDS > 0, y - y.min(), y - y.max()))  # [bend, row]
        values = np.vstack([y, logs / _BENDS])
        values -= values.mean(axis=1, keepdims=True)
        ridged = _ridged(np.dot(x, x.T).astype(float))
        left = values - _predictor(np.linalg.solve(ridged, np.dot(x, values.T)).T, x)
        # A bend costs its Jacobian and, by Schwarz's criterion, one parameter.
        costs = np.r_[0, logs.mean(axis=1) + np.log(len(y)) / (2 * len(y))]
        best = values[np.argmin(np.log(left.std(axis=1)) + costs)]
        self.y[self.seen] = best / best.std()

    def log_likelihood(self, predicted: Array, rows: Ints) -> Array:
        y, is_seen = self.y[rows], self.is_seen[rows].astype(predicted.dtype)
        if self.model.family == "normal":
            return -0.5 / self.model.deviation**2 * is_seen * (y - predicted) ** 2  # type: ignore[no-any-return]
        odds = np.exp(predicted := predicted.clip(-30, 30))
        total = np.log1p(odds) if self.rank is None else self.hazard[rows] * odds
        return is_seen * (y * predicted - total)  # type: ignore[no-any-return]

    def residual(self) -> Array:
        mean = self.predicted
        if self.model.family != "normal":
            odds = np.exp(mean.clip(-30, 30))
            mean = odds / (1 + odds) if self.rank is None else self.hazard * odds
        return self.is_seen * (self.y - mean)  # type: ignore[no-any-return]


_Candidates = tuple[list[Ints], Array]  # each column's values, and log odds: [candidate, blank]
_Proposal = Callable[[list[_Column], Ints, Floats], _Candidates]


class _Chain:
    """A Gibbs sampler over the blanks and the coefficients of every model."""

    def __init__(
        self,
        variables: Mapping[str, Variable],
        outcomes: Sequence[Floats],
        ranks: Ints | None,
        rng: np.random.Generator,
    ) -> None:
        self.rng, self.names, self.columns, self.width = rng, list(variables), list[_Column](), 1
        lots = rng.random(len(variables[self.names[0]].values))
        for variable in variables.values():
            self.columns.append(column := _Column(variable, self.width, lots))
            self.width += len(column.table)
        self.linear = np.concatenate([column.linear for column in self.columns])
        total = self.width + min(_MOST_PRODUCTS, len(self.linear) * (len(self.linear) - 1) // 2)
        self.x = np.zeros((total, len(lots)), np.float32)  # [feature, row]
        self.x[0] = 1
        for column in self.columns:
            self.x[column.features] = column.table[:, column.state]
        self._gram, self._is_stale = np.empty((total, total)), np.ones(total, bool)
        self.scales = np.full(total, _BEND_SCALE)
        self.scales[0], self.scales[self.linear] = 10, _LINEAR_SCALE
        self.products = np.empty((0, 2), int)  # the two features behind each of the last ones
        varying = [y for y in outcomes if len(np.unique(y[~np.isnan(y)])) > 1]
        self.outcomes = [_OutcomeModel(y, ranks, total) for y in varying]
        # A category has a model for each level but the commonest.
        self.models = {
            column: [
                _Regression("logistic" if column.is_category else "normal", *np.zeros((2, total)))
                for _ in column.linear
            ]
            for column in self.columns
            if len(column.blank) and len(column.table)
        }

    def draws(self, wanted: Sequence[str]) -> Iterator[dict[str, Ints]]:
        """After a burn-in, for each wanted variable and row, the row whose value it takes."""
        # A chain forgets at about the rate of the missing information (Schafer 1997).
        share = np.clip(max(len(each.blank) / len(each.state) for each in self.columns), 0.2, 0.99)
        thinning = min(int(np.ceil(np.log(_LEFT_CORRELATION) / np.log(share))), _LONGEST_THINNING)
        for _ in range(3):
            self.choose_blocks()
            self.sweep(thinning)
            self.choose_products()
            for outcome in self.outcomes:
                outcome.choose_scale(self.x)
        self.sweep(thinning)
        columns = {name: self.columns[self.names.index(name)] for name in wanted}
        while True:
            self.sweep(thinning)
            yield {name: column.first[column.state] for name, column in columns.items()}

    def sweep(self, times: int) -> None:
        """Draw every model and every blank anew, so many times."""
        for _ in range(times):
            for outcome in self.outcomes:
                outcome.draw(self.x, self.gram, self.scales, self.rng)
            for columns, rows in self.blocks:
                self._redraw(columns, rows, self._neighbours)
            for column, rows in self.singles.items():
                self._redraw([column], rows, self._levels if column.is_category else self._donors)

    def gram(self) -> Floats:
        """`x @ x.T`. A column's draw changes few features, so only their part is redone."""
        stale = np.flatnonzero(self._is_stale)
        products = np.dot(self.x, self.x[stale].T)
        self._gram[:, stale], self._gram[stale], self._is_stale[stale] = products, products.T, False
        return self._gram

    def choose_products(self) -> None:
        """Take as features the products of two covariates that best explain what outcomes leave."""
        linear, evidence = self.x[self.linear], np.zeros((len(self.linear),) * 2)
        for outcome in self.outcomes:
            outcome.predicted -= _predictor(outcome.model.coef[self.width :], self.x[self.width :])
            moved = linear * outcome.residual()
            z = np.abs(np.dot(moved, linear.T)) / np.sqrt(np.dot(moved**2, linear.T**2) + 1e-12)
            evidence = np.maximum(evidence, z)
        owner = np.repeat(range(len(self.columns)), [len(each.linear) for each in self.columns])
        evidence *= owner[:, None] < owner
        best = np.argsort(-evidence, axis=None, kind="stable")[: len(self.x) - self.width]
        best = best[evidence.ravel()[best] > _CLEAR]
        self.products = self.linear[np.column_stack(np.unravel_index(best, evidence.shape))]
        self.x[self.width :], self._is_stale[self.width :] = 0, True
        self.x[self.width : self.width + len(best)] = self.x[self.products].prod(axis=1)
        for models in [*self.models.values(), [each.model for each in self.outcomes]]:
            for model in models:
                model.mode[self.width :] = model.coef[self.width :] = 0  # their features are new

    def choose_blocks(self) -> None:
        """Find the columns that all but fix each other, as weight and BMI do.

        Where a row lacks several of them, draws of one at a time would hardly leave their start.
        """
        from scipy.sparse.csgraph import connected_components

        self.blocks: list[tuple[list[_Column], Ints]] = []  # columns, and the rows that lack them
        self.singles = {column: column.blank for column in self.models}  # the other blanks
        free = [column for column in self.models if column.leader is None]
        if len(free) < 2:
            return
        precision = np.linalg.inv(_ridged(self.gram()[np.ix_(self.linear, self.linear)]))
        is_tight = precision**2 > _TIGHT**2 * np.outer(precision.diagonal(), precision.diagonal())
        owns = np.array([np.isin(self.linear, column.linear) for column in free])
        labels = connected_components(owns @ is_tight @ owns.T)[1]
        for label in np.flatnonzero(np.bincount(labels) > 1):
            linked = list(compress(free, labels == label))
            lacks = np.array([np.isin(np.arange(len(c.state)), c.blank) for c in linked]).T
            patterns, counts = np.unique(lacks[lacks.sum(axis=1) > 1], axis=0, return_counts=True)
            for pattern in patterns[np.argsort(-counts, kind="stable")[:_MOST_PATTERNS]]:
                rows = np.flatnonzero((lacks == pattern).all(axis=1))
                self.blocks.append((columns := list(compress(linked, pattern)), rows))
                self.singles |= {each: np.setdiff1d(self.singles[each], rows) for each in columns}
        self.singles = {column: rows for column, rows in self.singles.items() if len(rows)}

    def _redraw(self, columns: list[_Column], rows: Ints, propose: _Proposal) -> None:
        """Choose among candidates for these columns' values, by each row's outcomes."""
        x, own = self.x, [at for column in columns for at in column.features.tolist()]
        pairs = enumerate(self.products.tolist(), self.width)
        products = {at: pair for at, pair in pairs if pair[0] in own or pair[1] in own}
        scales, changed = self.scales.copy(), [*own, *products]
        scales[changed] = 0
        found, score = propose(columns, rows, scales)
        candidates = dict(zip(columns, found, strict=True))

        def factor(at: int) -> Any:
            """A feature's value under each candidate."""
            for column, states in candidates.items():
                if column.features[0] <= at <= column.features[-1]:
                    return column.table[at - column.features[0]].take(states)
            return x[at].take(rows)

        moves = {at: factor(a) * factor(b) - x[at][rows] for at, (a, b) in products.items()}
        changes = []
        for outcome in self.outcomes:
            coef = outcome.model.coef.astype(x.dtype)
            change: Any = sum(coef[at] * move for at, move in moves.items())
            for column, states in candidates.items():
                part = np.dot(coef[column.features], column.table)
                change = change + part.take(states) - part[column.state[rows]]
            score = score + outcome.log_likelihood(outcome.predicted[rows] + change, rows)
            changes.append(change)
        if (leader := columns[0].leader) is not None:
            sizes = np.bincount(leader)[leader]
            score = np.array([np.bincount(leader, each)[leader] / sizes for each in score])
        # The product gives running sums, several times as fast as `cumsum` does.
        chances = np.dot(np.tri(len(score), dtype=x.dtype), np.exp(score - score.max(axis=0)))
        lots = columns[0].shared(self.rng.random(len(rows), x.dtype)) * chances[-1]
        chosen = (chances < lots).sum(axis=0, dtype=np.int8), np.arange(len(rows))
        for column, states in candidates.items():
            column.state[rows] = drawn = np.broadcast_to(states, score.shape)[chosen]
            features = column.table.take(drawn, axis=1)
            for at, values in zip(column.features.tolist(), features, strict=True):
                x[at][rows] = values
        for at, (a, b) in products.items():
            x[at][rows] = x[a][rows] * x[b][rows]
        self._is_stale[changed] = True
        for outcome, change in zip(self.outcomes, changes, strict=True):
            outcome.predicted[rows] += change[chosen]

    def _neighbours(self, columns: list[_Column], rows: Ints, scales: Floats) -> _Candidates:
        """All of a block's present values, and all those of rows with nearby predicted means."""
        from scipy.spatial import KDTree

        given, own = np.flatnonzero(scales), np.concatenate([each.linear for each in columns])
        gram, coef = self.gram(), np.zeros((len(own), len(self.x)))
        coef[:, given] = np.linalg.solve(_ridged(gram[given][:, given]), gram[given][:, own]).T
        axes = np.linalg.eigh(coef @ gram @ coef.T)[1][:, -_MATCHED_AXES:]
        points = _predictor(axes.T @ coef, self.x).T
        points = points + self.rng.normal(0, _JITTER, points.shape)
        nearest = KDTree(points).query(points[rows], min(_CANDIDATES + 1, len(points)))[1].T
        return [each.state.take(nearest) for each in columns], np.zeros(nearest.shape, self.x.dtype)

    def _donors(self, columns: list[_Column], rows: Ints, scales: Floats) -> _Candidates:
        """The present value, and those of random rows with about the same predicted mean.

        Imputed rows donate too. The observed ones alone are a biased sample wherever blanks depend
        on the outcome, and the urn that results is a Bayesian bootstrap of the donors.
        """
        (column,), rng, count = columns, self.rng, self.x.shape[1]
        (model,), x = self.models[column], self.x
        predicted = model.draw(x, x[column.features[0]], scales, rng, gram=self.gram())
        order, rank = np.argsort(predicted + 1e-6 * rng.random(count)), np.empty(count, int)
        rank[order] = np.arange(count)
        reach = max(int(count**0.6), 1)
        steps = rng.integers(2 * reach + 1, size=(_CANDIDATES + 1, len(rows)), dtype=np.int32)
        steps[0] = reach
        in_order = np.pad(column.state[order], reach, "reflect")
        return [column.shared(in_order.take(rank[rows] + steps))], np.zeros(steps.shape, x.dtype)

    def _levels(self, columns: list[_Column], rows: Ints, scales: Floats) -> _Candidates:
        """Every level with its log odds, from a multinomial model drawn one level at a time."""
        (column,), x = columns, self.x
        models = self.models[column]
        levels = np.argsort(-column.counts, kind="stable")
        logits = np.zeros((len(levels), len(column.state)), x.dtype)
        logits[1:] = _predictor(np.array([model.coef for model in models]), x)
        odds = np.exp(logits.clip(-30, 30))
        for at, model in enumerate(models, 1):
            others = np.log(odds[:at].sum(axis=0) + odds[at + 1 :].sum(axis=0))
            logits[at] = model.draw(x, column.state == levels[at], scales, self.rng, -others)
            odds[at] = np.exp(logits[at].clip(-30, 30))
        return [levels[:, None]], logits.take(rows, axis=1)
