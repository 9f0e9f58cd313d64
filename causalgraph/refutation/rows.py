"""The rows and the reference estimator that checks work with."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import TARGETS
from causalgraph.estimators.adjustment import AdjustedFit
from causalgraph.estimators.aipw import DoublyRobust, fit_outcomes
from causalgraph.estimators.method import Fit, Request
from causalgraph.models.fitted import Fitted

MOST_ROWS = 48_000  # design matrices are kept between fits up to about this size
_LEAST_IN_ARM = 200
_MOST_FOR_A_RARE_ARM = 400_000


def in_memory(sample: Sample, most: int = MOST_ROWS) -> Sample:
    """At most about so many of the rows, or more where a rare arm needs them."""
    for_rarest = _LEAST_IN_ARM * sample.n // max(sample.counts[:2].min(), 1)
    return sample.thinned(max(most, min(for_rarest, _MOST_FOR_A_RARE_ARM))).held()


def on_rows(used: int, given: int) -> str:
    """A clause, with its leading space, which says that only part of the rows was used."""
    return f" (on {used:,} of the {given:,} rows)" if used < given else ""


def positions(sample: Sample) -> Ints:
    """Where each row stands in the user's data."""
    return sample.gather(lambda block: block.row)


def treated_clusters(sample: Sample) -> int:
    """How many clusters there are, if each has one treatment for all its rows; otherwise 0."""
    if not sample.is_clustered:
        return 0
    block = sample.pilot.whole("A check")
    count, shared = block.shared_by_clusters({sample.treatment: block.t})
    return count if shared else 0


def fetch(request: Request, sample: Sample, optional: Iterable[str]) -> pd.DataFrame:
    """The sample's rows of the study's own columns, and of the `optional` ones that exist."""
    weights, clusters = request.options.weights, request.options.design_columns
    named = [*request.estimand.columns, request.options.duration, weights, *clusters]
    needed = dict.fromkeys(filter(None, named))
    table = request.source.table(list(needed), sorted(optional), clusters)
    return table.fetch(np.sort(positions(sample)))


def on_frame(request: Request, frame: pd.DataFrame, **options: Any) -> Request:
    """The request on a frame from `fetch`, with some options changed."""
    categorical = tuple(name for name in request.options.categorical if name in frame)
    changed = replace(request.options, categorical=categorical, by=None, **options)
    return replace(request, source=request.source.with_rows(frame), options=changed)


def influence_of(fit: Fit, scale: str) -> ByRow:
    """Each row's influence on a fit's effect, or on its logarithm."""
    gradient, influence = fit.contrast(scale)[1], fit.estimates.influence
    return lambda block: gradient @ influence(block)


def spare_name(name: str, taken: Container[Any]) -> str:
    """A name for a derived column or node that is none of the user's."""
    return spare_name(f"{name}'", taken) if name in taken else name


def default_estimator(effect: Any) -> DoublyRobust:
    """The default estimator, with any of its models that the effect has already chosen."""
    default, own = DoublyRobust(), effect.method
    roles = ("propensity", "outcome")
    shared = [role for role in roles if getattr(own, role, None) == getattr(default, role)]
    return replace(default, **{role: getattr(effect.fit.frozen, role) for role in shared})


def outcome_models(fit: AdjustedFit) -> Sequence[Fitted]:
    """A fit's outcome model for each of the two arms, even the target's own; or that of a dose."""
    models = fit.nuisance["outcome"]
    if len(models) > 1 or not fit.sample.arms:
        return models
    everyone = replace(fit.task, target=TARGETS["ate"])
    return list(fit_outcomes(fit.sample, models[0].frozen(), everyone).values())


def at_own_treatment(models: Sequence[Fitted], block: Block) -> Floats:
    """Each row's prediction from `outcome_models`; its outcome itself, if it is in a third arm."""
    predicted: list[Floats] = [model.predict(block)[0] for model in models]
    if len(models) == 1:
        return predicted[0]
    return np.select([block.t == 0, block.t == 1], predicted, block.y)
