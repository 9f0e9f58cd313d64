"""The rows that checks work on: a study's own, or a part of them that fits in memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import ByRow, Ints
from causalgraph.data.sample import Sample
from causalgraph.estimators.fit import Fit
from causalgraph.estimators.method import Request

MOST_ROWS = 48_000  # design matrices are kept between fits up to about this size
_LEAST_IN_ARM = 200
_MOST_FOR_A_RARE_ARM = 400_000


def in_memory(sample: Sample, most: int = MOST_ROWS) -> Sample:
    """At most about so many of the rows, or more where a rare arm needs them."""
    for_rarest = _LEAST_IN_ARM * sample.n // max(sample.counts[:2].min(), 1)
    return sample.thinned(max(most, min(for_rarest, _MOST_FOR_A_RARE_ARM))).held()


def on_rows(used: int, given: int) -> str:
    """A clause, with its leading space, that owns up to using part of the rows; or nothing."""
    return f" (on {used:,} of the {given:,} rows)" if used < given else ""


def positions(sample: Sample) -> Ints:
    """Where each row stands in the user's data."""
    return sample.gather(lambda block: block.row)


def treated_whole(sample: Sample) -> int:
    """How many clusters there are, if each has one treatment for all its rows; otherwise 0."""
    if not sample.is_clustered:
        return 0
    block = sample.pilot.whole("A check")
    count, shared = block.shared_by_clusters({sample.treatment: block.t})
    return count if shared else 0


def fetch(request: Request, sample: Sample, optional: Iterable[str]) -> pd.DataFrame:
    """The sample's rows of the study's own columns, and of the `optional` ones that exist."""
    weights, clusters = request.options.weights, request.options.clusters
    needed = dict.fromkeys(filter(None, [*request.estimand.columns, weights, *clusters]))
    table = request.source.table(list(needed), sorted(optional), clusters)
    return table.fetch(np.sort(positions(sample)))


def asked_of(request: Request, frame: pd.DataFrame, **options: Any) -> Request:
    """The request on a frame from `fetch`, with some options changed."""
    categorical = tuple(name for name in request.options.categorical if name in frame)
    changed = replace(request.options, categorical=categorical, by=None, **options)
    return replace(request, source=request.source.with_rows(frame), options=changed)


def influence_of(fit: Fit, scale: str) -> ByRow:
    """Each row's influence on a fit's effect, or on its logarithm."""
    gradient, influence = fit.contrast(scale)[1], fit.estimates.influence
    return lambda block: gradient @ influence(block)
