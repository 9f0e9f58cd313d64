"""Each unit's exposure and its neighbours' covariates, and the dependence between near units."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from causalgraph.data import source as sources
from causalgraph.data.block import Array, Block, Floats, Ints
from causalgraph.data.edges import positions, read_units
from causalgraph.data.prepare import Reading, prepare
from causalgraph.data.sample import Sample
from causalgraph.data.source import Source
from causalgraph.diagnostics.chances import TARGETS, chances
from causalgraph.errors import MethodError
from causalgraph.estimators.method import Options, Request
from causalgraph.estimators.scores import Task, fit_score
from causalgraph.inference.covariance import Covariance
from causalgraph.models import Auto
from causalgraph.models.model import AnyModel, Model, is_flexible
from causalgraph.parallel import in_parallel

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MOST_SHARES = 12  # of the levels of one category column
_HUB = 10  # times the median degree
_DEGREE = "[degree]"
_SURE = 1e-9  # how near to 0 or 1 a chance may come
_MOST_PATHS = 5_000_000
_LEAST_LISTED = 16
_MOST_HIDDEN = 0.25
_GIANT = 0.1  # the share of all units that a giant hub is tied to
_PIECE = 2**19  # paths that are listed at once, by one thread

Columns = Sequence[tuple[str, Floats]]  # each with the name that it would like


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Arrays with an entry for each unit of the whole network, whether or not its row is used."""

    units: pd.Index[Any]
    ties: csr_array
    places: Ints  # the unit of each of the request's rows, which may be a subgroup's
    summaries: Columns  # the covariates that the network adds
    treated: Floats  # how many neighbours are
    unknown: Floats  # how many have no recorded treatment
    scores: Floats  # the unit's own chance of treatment

    @property
    def degree(self) -> Ints:
        """The number of neighbours."""
        return np.diff(self.ties.indptr)

    def share(self, count: Floats) -> Floats:
        """A count of neighbours as a share of them; 0 for an isolated unit."""
        return count / np.maximum(self.degree, 1)

    def needed(self, exposure: str | float) -> Floats:
        """How many treated neighbours make a unit exposed."""
        share = 0.0 if isinstance(exposure, str) else exposure
        return np.maximum(np.ceil(share * self.degree - 1e-9), 1)

    def exposed(self, exposure: str | float) -> Floats:
        """1 if a unit is exposed and 0 if not; a half if that hangs on unrecorded treatments."""
        short = self.needed(exposure) - self.treated
        return 0.5 * (short <= 0) + 0.5 * (short <= self.unknown)

    def chance(self, exposure: str | float) -> Floats:
        """The chance of exposure if each neighbour were treated by lot, with its own score.

        It is exact where one neighbour is needed, or all. In between it is a binomial tail,
        corrected for the variance that unequal scores take away.
        """
        from scipy.special import betainc, ndtr, ndtri

        needed, degree, scores = self.needed(exposure), self.degree, self.scores
        chance = -np.expm1(self.ties @ np.log1p(-scores))
        if (several := needed > 1).any():
            terms = np.column_stack([scores, scores * (1 - scores), np.log(scores)])
            total, variance, log_all = (self.ties @ terms)[several].T
            k, n = needed[several], degree[several]
            tail = ndtri(betainc(k, n - k + 1, total / n))
            between = ndtr(tail * np.sqrt(total * (1 - total / n) / variance))
            chance[several] = np.where(k == n, np.exp(log_all), between)
        return np.clip(chance, _SURE, 1 - _SURE)  # type: ignore[no-any-return]

    def of(self, block: Block, values: Array) -> Array:
        """The entries that belong to a block's rows."""
        return values[self.places[block.row]]

    def added(self, sample: Sample, columns: Mapping[str, Floats], *, flexible: bool) -> Sample:
        """The sample with the summaries and these columns, for models that are flexible or not."""
        block, centres = sample.whole("A network"), dict(sample.centres)
        for wanted, everyone in [*self.summaries, *columns.items()]:
            values, name = self.of(block, everyone), sample.spare_name(wanted)
            # Two splines of the degree agree where the rows are and run apart beyond them. Only
            # hubs, which lie far past the last knot, need a second shape.
            if np.ptp(values) and not (flexible and wanted == _DEGREE and not _has_hubs(values)):
                block, centres[name] = block.with_column(name, values), values.mean()
                sample = replace(sample, covariates=(*sample.covariates, name), centres=centres)
        return sample.with_rows(block)


# The last result for each source, for as long as it lives: every level of `by` asks for it again.
_CACHE: WeakKeyDictionary[Source, tuple[object, Neighbours]] = WeakKeyDictionary()


def neighbours_of(request: Request, network: Any, model: AnyModel) -> Neighbours:
    """The neighbours of the request's rows, even those that are dropped or outside a subgroup."""
    source, options = sources.everyone(request.source), replace(request.options, by=None)
    asked, found = _CACHE.get(source, (None, None))
    if found is None or asked != (network, model, options):
        found = _read(source, options, network, model)
        if request.options.by is not None:
            _CACHE[source] = (network, model, options), found
    if source is request.source:
        return found
    return replace(found, places=positions(found.units, read_units(request.source, network.unit)))


def _read(source: Source, options: Options, network: Any, model: AnyModel) -> Neighbours:
    units = read_units(source, network.unit)
    ties = network.ties.matrix(units).astype(float)
    coded = tuple(name for name in options.categorical if name in network.columns)
    reading = Reading(options.treated, options.control, coded, "drop", amounts=options.amounts)
    complete_in = partial(prepare, source, reading, network.treatment, None, on_or_off=True)
    recorded = complete_in(())
    if len(recorded.arms) != 2:
        raise MethodError(
            f"A network needs a treatment with two levels, and {network.treatment!r} has more, so "
            "it is not clear which neighbours count as treated. Recode it as 0 and 1."
        )
    status, block = np.tile([0.0, 1.0], (len(units), 1)), recorded.whole("A network")
    status[block.row] = np.column_stack([block.t, np.zeros(len(block))])
    treated, unknown = (ties @ status).T

    described = complete_in(network.adjustment, numbers=[model] if isinstance(model, str) else [])
    summaries, scores = _summaries(ties, described), np.full(len(units), recorded.shares[1])
    found = Neighbours(units, ties, np.arange(len(units)), summaries, treated, unknown, scores)
    model, own = Auto() if model is None else model, len(described.covariates)
    described = found.added(described, {}, flexible=is_flexible(model))
    for column in described.covariates[own:]:
        model = model.including(column) if isinstance(model, Model) else model
    score = fit_score(described, model, Task(TARGETS["ate"], options.seed))
    scores[described.gather(lambda b: b.row)] = described.gather(lambda b: chances(score, b)[1])
    return replace(found, scores=scores.clip(_SURE, 1 - _SURE))


def _has_hubs(degree: Floats) -> bool:
    return bool(degree.max() >= _HUB * max(np.median(degree), 1))


def _summaries(ties: csr_array, sample: Sample) -> Columns:
    """The degree, and each covariate's mean and total among the neighbours that have them all."""
    degree, block = np.diff(ties.indptr).astype(float), sample.whole("A network")
    found = [("[log degree]", np.log1p(degree)), (_DEGREE, degree)]
    if not degree.all():
        found.append(("[isolated]", 1.0 * (degree == 0)))
    columns = list(_as_numbers(sample, block, degree[block.row]))
    # Centred, so that a unit with no neighbours gets the mean, and a constant stays one.
    values = np.zeros((len(degree), len(columns) + 1))
    values[block.row] = np.column_stack(
        [*(each - each.mean() for _, each in columns), np.ones(len(block))]
    )
    *totals, count = (ties @ values).T
    has_hubs = _has_hubs(degree)
    for (name, own), total in zip(columns, totals, strict=True):
        # Rounded, since the order of a sum would otherwise split equal means into several knots.
        spread = own.std() or 1
        mean = np.round(total / np.maximum(count, 1) / spread, 9) * spread
        found.append((f"[neighbours' {name}]", own.mean() + mean))
        if has_hubs:  # otherwise a total is much like a mean
            found.append((f"[neighbours' total {name}]", mean * degree))
    return found


def _as_numbers(sample: Sample, block: Block, degree: Floats) -> Iterator[tuple[str, Floats]]:
    for name in sample.informative:
        values = block.columns[name]
        if name not in sample.levels:
            yield name, values
            continue
        # By size and never by label. The largest level is what the others leave over.
        sizes = [np.bincount(values, by) for by in (degree**2, degree, block.t, None)]
        for code in np.lexsort(sizes)[::-1][1 : 1 + _MOST_SHARES]:
            yield f"{name} = {sample.levels[name][code]}", 1.0 * (values == code)


def network_hac(
    covariance: Covariance,
    ties: csr_array,
    units: Ints,
    influence: Floats,
    cluster: Ints,
    *,
    is_expected: bool = True,
) -> Covariance:
    """The network HAC covariance (Kojevnikov, Marmer and Song 2021; Leung 2022), over two ties.

    Units are near if they are tied or share a neighbour, which is as far as one treatment moves two
    exposures together. This adds the products of near units' influences across clusters.

    That sum is noisy. It never lowers the variance, and its noise costs degrees of freedom. Unless
    dependence `is_expected`, it counts only as far as it stands out from the noise.
    """
    if not (se := covariance.se[0]):
        return covariance
    networks = [ties]
    # Influences add up to 0, so a hub that makes most units near would hide all dependence.
    if not (is_small := np.diff(ties.indptr) < _GIANT * ties.shape[0]).all():
        networks.append((ties * is_small * is_small[:, None]).tocsr())
    excess, noise = max(near_products(n, units, influence / se, cluster) for n in networks)
    if is_expected:
        # Fitting two means takes out of the sum about twice the share of all pairs that are near,
        # and that is also its noise.
        excess += (1 + excess) * min(noise, _MOST_HIDDEN)
    elif excess > 0:
        excess -= noise / excess
    if excess <= 0:
        return covariance
    df = np.maximum(1 / (1 / covariance.df + noise / (2 * (1 + excess))), 1)
    return replace(covariance, matrix=covariance.matrix * (1 + excess), df=df)


def near_products(
    ties: csr_array, units: Ints, values: Floats, cluster: Ints, most_paths: int = _MOST_PATHS
) -> tuple[float, float]:
    """The sum of products over near pairs, both ways, and its variance if units are independent.

    Listing the pairs around a hub takes the square of its degree, but a sum over *paths* of up to
    two ties is linear, and only counts some pairs several times. So pairs are listed for as many
    units as `most_paths` allows, evenly spread, and these correct the sum over paths. If that is
    all units, the result is exact.
    """
    from scipy.sparse import eye_array

    count, degree = ties.shape[0], np.diff(ties.indptr)
    own, label = np.zeros((count, 2)), np.zeros(count, cluster.dtype)
    own[units, 0], own[units, 1], label[units] = 1, values, cluster
    used, sums = (ties @ own + own).T  # over each unit and its neighbours
    by_paths = values * ((ties @ sums + sums)[units] - (degree[units] + 1) * values)
    step = min(int(used @ (degree + 1) / most_paths) + 1, max(len(units) // _LEAST_LISTED, 1))
    listed = np.argsort(by_paths)[step // 2 :: step]

    circles = ties[units[listed]] + eye_array(count, format="csr")[units[listed]]
    powers = [own[:, 1] ** power for power in (1, 2)]

    def near_sums(piece: Ints) -> list[Floats]:
        """For some of the listed units, the sums of the near units' values and squares."""
        near = circles[piece] @ ties
        own_cluster = np.repeat(cluster[listed[piece]], np.diff(near.indptr))
        np.not_equal(own_cluster, label[near.indices], out=near.data)
        return [near @ each for each in powers]

    paths = int((circles @ degree).sum())
    size = max(_PIECE, 10 * count)  # a sparse product also takes time for each of its columns
    pieces = np.array_split(np.arange(len(listed)), 1 + paths // size)
    first, second = np.hstack([*in_parallel(near_sums, pieces)])
    exact, squares = values[listed] * first, values[listed] ** 2 @ second
    rough, scale = by_paths[listed], len(units) / len(listed)
    slope = exact @ rough / (rough @ rough or 1)
    total = slope * by_paths.sum() + scale * (exact - slope * rough).sum()
    return float(total), float(2 * scale * squares)
