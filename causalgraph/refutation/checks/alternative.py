"""Whether the graph's other valid adjustment sets give the same answer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.schema import Cells, complete_rows
from causalgraph.diagnostics.targets import TARGETS, chances
from causalgraph.display.progress import progress
from causalgraph.display.text import number
from causalgraph.errors import CausalGraphError, listing
from causalgraph.estimators.adjustment import AdjustedEffect
from causalgraph.estimators.aipw import DoublyRobust
from causalgraph.estimators.dose.effect import DoseEffect
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.estimate import answer
from causalgraph.estimators.method import Request
from causalgraph.identification import Estimand
from causalgraph.identification.backdoor import Backdoor
from causalgraph.inference.covariance import standard_error
from causalgraph.refutation.check import Check, Trial
from causalgraph.refutation.draws import beyond
from causalgraph.refutation.rows import asked_of, fetch, in_memory, influence_of, on_rows, positions
from causalgraph.refutation.verdict import Verdict

_MOST_SETS = 4
_WEIGHT = "(weight in the target)"


@dataclass(frozen=True)
class AlternativeAdjustment(Check):
    """Compare the default estimator's answers from up to four other valid sets with this one's.

    The estimates share their rows, and the test allows for their correlation. The
    statistic is the clearest gap.

    >>> cg.checks.AlternativeAdjustment().name
    'alternative_adjustment'
    """

    takes: ClassVar[tuple[type[Effect], ...]] = (AdjustedEffect, DoseEffect)

    def run(self, effect: AdjustedEffect | DoseEffect, trial: Trial) -> Verdict:
        estimand = effect.estimand
        if estimand.strategy == "network":
            message = (
                "The graph is of one unit, and cannot say which other sets would also block the "
                "paths through its neighbours; run this check on the effect without the network."
            )
            return Verdict("inconclusive", message)
        if not _other_sets(estimand, estimand.graph.measured):
            message = (
                "The graph offers no other adjustment set to compare with; a second way to block "
                "its backdoor paths would give one."
            )
            return Verdict("inconclusive", message)
        request, frame, scope = _population(effect)
        rows, skipped = _comparisons(request, frame)
        if not rows:
            message = (
                "The graph's other adjustment sets have columns that are absent, unusable or "
                "without overlap, so none was compared; add those columns to test them."
            )
            return Verdict("inconclusive", message)
        table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="adjusting for"))
        table["p_value"] = np.minimum(table["p_value"] * len(table), 1)
        scope += f" ({listing(skipped)} could not be estimated)" * bool(skipped)
        return _verdict(table, scope, trial.alpha)


def _comparisons(request: Request, frame: pd.DataFrame) -> tuple[dict[str, Any], list[str]]:
    """Each other set against the study's own, on the rows that have both; and those that failed."""
    estimand, rows, skipped = request.estimand, {}, []
    usable = frozenset(name for name in frame if frame[name].count())
    on_all = cache(lambda: answer(asked_of(request, frame)))
    for other in progress(_other_sets(estimand, usable), "Adjustment sets"):
        label = listing(other, 100) or "nothing"
        try:
            complete = complete_rows({name: Cells(frame[name]) for name in other})
            asked = asked_of(request, frame if complete is None else frame[complete])
            theirs = answer(replace(asked, estimand=replace(estimand, adjustment=other)))
            rows[label] = _compared(on_all() if complete is None else answer(asked), theirs)
        except CausalGraphError:
            skipped.append(f"{{{label}}}")
    return rows, skipped


def _other_sets(estimand: Estimand, usable: frozenset[Any]) -> list[tuple[str, ...]]:
    """The minimal sets at both ends, the most precise set, and then further minimal ones."""
    backdoor = Backdoor(estimand.graph, estimand.treatment, estimand.outcome)
    backdoor.allowed &= usable
    nearest = backdoor.minimal(near_treatment=True)
    found = [nearest, backdoor.optimal(), *islice(backdoor.all_minimal(), _MOST_SETS + 1)]
    valid = (each for each in found if each is not None)
    sets = dict.fromkeys(tuple(sorted(each)) for each in valid)
    return [each for each in sets if each != estimand.adjustment][:_MOST_SETS]


def _population(effect: AdjustedEffect | DoseEffect) -> tuple[Request, pd.DataFrame, str]:
    """The rows that the effect is about, so that no set trims or tilts them in its own way."""
    sample, score = in_memory(effect.fit.sample), getattr(effect.fit, "score", None)
    frame = fetch(effect.request, sample, effect.estimand.graph.measured)
    request = replace(effect.request, method=DoublyRobust())
    if effect.target == "ato" and score is not None:
        weight = sample.gather(lambda block: block.w * TARGETS["ato"].tilt(chances(score, block)))
        frame[_WEIGHT] = weight[np.argsort(positions(sample))]
        request = asked_of(request, frame, target="ate", weights=_WEIGHT)
    return request, frame, on_rows(sample.n, effect.n)


def _compared(own: Any, other: Any) -> dict[str, float]:
    """Two estimates from the same rows: their gap varies as the gap in each row's influence."""
    gaps = np.zeros(own.sample.n_given)
    for sign, each in [(-1, own), (1, other)]:
        gaps[positions(each.fit.sample)] += sign * each.fit.sample.gather(
            influence_of(each.fit, own.scale)
        )
    chance, df = standard_error(own.sample, lambda block: gaps[block.row])
    is_ratio = own.scale != "difference"
    gap = np.log(other.value / own.value) if is_ratio else other.value - own.value
    # The gap between nearly equal estimates is mostly what influences leave out.
    se = np.hypot(chance, own.se / 5 + 1e-9 * abs(own.value))
    p = beyond(gap, 0, se, df)
    return {"value": other.value, "own": own.value, "gap": gap, "se": se, "p_value": p, "n": own.n}


def _verdict(table: pd.DataFrame, scope: str, alpha: float) -> Verdict:
    worst = table.iloc[int(np.argmin(table["p_value"]))]
    gap, p = float(worst["gap"]), float(worst["p_value"])
    found = (
        f"adjusting for {worst.name} gives {number(worst['value'])} where the study's own set "
        f"gives {number(worst['own'])}"
    )
    if p < alpha:
        message = (
            f"Two sets that the graph calls valid disagree beyond chance{scope}: {found}; the "
            "graph is wrong about at least one of them, so look for an edge that it lacks."
        )
        return Verdict("failed", message, gap, p, table)
    message = (
        f"{len(table)} other valid {'sets agree' if len(table) > 1 else 'set agrees'} within "
        f"chance{scope}: {found}; a confounder that all of them lack stays unseen."
    )
    return Verdict("passed", message, gap, p, table)
