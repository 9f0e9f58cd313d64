"""Whether a unit's outcome moves with its neighbours' treatment."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats
from causalgraph.data.edges import Ties
from causalgraph.data.sample import Sample
from causalgraph.designs.neighbours import Neighbours, neighbours_of, network_hac
from causalgraph.designs.network import Network
from causalgraph.display.text import p_is
from causalgraph.errors import advised
from causalgraph.estimators.adjustment import AdjustedEffect
from causalgraph.inference.covariance import sandwich
from causalgraph.inference.estimates import Estimates
from causalgraph.inference.intervals import wald
from causalgraph.models import Spline
from causalgraph.models.fitted import Family, Response
from causalgraph.refutation.check import Check, Trial
from causalgraph.refutation.verdict import Verdict

_LEAST_ROWS = 30
_LEAST_VARIATION = 5  # of an exposure's residuals: as if so many units had the unexpected one


@dataclass(frozen=True)
class Interference(Check):
    """Test the assumption that one unit's treatment leaves the outcomes of others alone.

    `ties` and `unit` are as for `Network`. Outcomes are set against the part of the neighbours'
    treatment that their covariates do not predict, so that like neighbours raise no alarm.

    >>> cg.checks.Interference([("ann", "bo"), ("bo", "cy")], "name")
    Interference(ties=<2 ties>, unit='name')
    """

    needs: ClassVar[tuple[str, ...]] = ("fit.given", "fit.balancing_weights", "means")

    ties: Any
    unit: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "ties", Ties.of(self.ties))

    def run(self, effect: AdjustedEffect, trial: Trial) -> Verdict:
        if isinstance(effect.estimand, Network):
            return _untested("this effect already allows for it; read its spillover")
        if len(effect.sample.arms) > 2:
            return _untested("the treatment has more than two levels; recode it as 0 and 1")
        network = Network(effect.estimand, self.ties, self.unit)
        neighbours = neighbours_of(effect.request, network, None)
        is_tied = (neighbours.degree > 0) & (neighbours.unknown == 0)
        sample = effect.sample.where(lambda block: neighbours.of(block, is_tied) & (block.r > 0))
        table = _slopes(sample.with_treatment(), neighbours) if sample.n >= _LEAST_ROWS else None
        if table is None or table.empty:
            return _untested(
                "the covariates leave too little variation in the neighbours' treatment, or none "
                "in the outcome; see that the ties are complete"
            )
        clearest = table.sort_values("p_value").iloc[0]
        z, p = float(clearest["z"]), min(float(clearest["p_value"]) * len(table), 1.0)
        if p < trial.alpha:
            message: str = advised(
                f"Among like units, {network.outcome} {'rises' if z > 0 else 'falls'} with "
                f"{clearest.name} ({p_is(p)}), so the treatment spills over or neighbours share "
                "a hidden confounder",
                "; use cg.Network to tell the direct effect from the spillover.",
            )
            return Verdict("failed", message, z, p, table)
        message = (
            f"Among like units, {network.outcome} does not clearly move with the neighbours' "
            f"treatment ({p_is(p)}); a small spillover, or one along other ties, could remain."
        )
        return Verdict("passed", message, z, p, table)


def _at_rows(values: Floats, block: Block) -> Floats:
    return values[block.row][None]


def _untested(why: str) -> Verdict:
    return Verdict("inconclusive", f"Interference was not tested, because {why}.")


def _slopes(sample: Sample, neighbours: Neighbours) -> pd.DataFrame:
    """The outcome's slope on each measure of exposure, with the covariates partialled out."""
    chance, expected = (
        neighbours.chance("any"),
        neighbours.share(neighbours.ties @ neighbours.scores),
    )
    centred = {
        "having a treated neighbour": neighbours.exposed("any") - chance,
        "the share of neighbours treated": neighbours.share(neighbours.treated) - expected,
    }
    sample = neighbours.added(
        sample, {"[chance of exposure]": chance, "[expected share]": expected}, flexible=True
    )
    responses = [Response("the outcome", Family(), lambda block: block.y)]
    responses += [
        Response(name, Family(), lambda block, v=values: neighbours.of(block, v))  # type: ignore[misc]
        for name, values in centred.items()
    ]
    fits = Spline().fit(sample, responses)

    def residuals(block: Block) -> Floats:
        left = [fit.response.values(block) - fit.predict(block)[0] for fit in fits]
        return np.array([(1 - fits[0].leverage(block)) ** -0.5, *left])

    hc2, outcome, *exposures = sample.gather(residuals)
    rows, tests = sample.whole("Interference"), {}
    for name, exposure in zip(centred, exposures, strict=True):
        if exposure @ exposure < _LEAST_VARIATION or outcome.std() <= 1e-9 * rows.y.std():
            continue
        weight = rows.w * exposure / (rows.w @ exposure**2)
        slope = weight @ outcome
        influence = np.zeros(len(neighbours.places))
        influence[rows.row] = weight * (outcome - slope * exposure) * hc2
        spread = sandwich(Estimates(np.array([slope]), sample, partial(_at_rows, influence)))
        units = neighbours.places[rows.row]
        spread = network_hac(spread, neighbours.ties, units, influence[rows.row], rows.cluster)
        if se := spread.se[0]:
            tests[name] = (slope, se, slope / se, wald(slope, se, 0.95, spread.df[0]).p_value)
    return pd.DataFrame(list(tests.values()), list(tests), ["slope", "se", "z", "p_value"])
