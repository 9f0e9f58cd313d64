"""The effect of an adjusting method, with its interval and diagnostics."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.balance import balance
from causalgraph.diagnostics.overlap import Overlap, overlap
from causalgraph.diagnostics.targets import in_arm
from causalgraph.display.tables import BalanceTable
from causalgraph.errors import listing
from causalgraph.estimators.arm_interval import effective_sizes, infer
from causalgraph.estimators.armfit import ArmFit, Task
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.inference import Spread
from causalgraph.estimators.population import whom, whose_rows
from causalgraph.estimators.propensity_result import Propensity
from causalgraph.estimators.request import Request
from causalgraph.estimators.scales import contrast
from causalgraph.models.terms import read_terms

if TYPE_CHECKING:
    from causalgraph.estimators.arm_method import ArmMethod


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class AdjustedEffect(Effect):
    """An effect from groups made comparable on an adjustment set.

    A detail that the method does not have, such as `pairs` for weighting, is None.
    """

    plot_kinds: ClassVar[Mapping[str, str]] = {
        **Effect.plot_kinds,
        "balance": "The groups' differences before and after adjustment.",
        "overlap": "Each group's chances of treatment.",
    }

    sample: Sample  # the rows that the method was given
    task: Task
    fit: ArmFit

    @property
    def method(self) -> ArmMethod:
        return self.request.method  # type: ignore[return-value]

    @property
    def treated(self) -> Any:
        """The level that counts as treated."""
        return self.sample.arms[1]

    @property
    def control(self) -> Any:
        """The level that it is compared with."""
        return self.sample.arms[0]

    @property
    def means(self) -> dict[Any, float]:
        """The target's mean outcome under each of the two levels."""
        return dict(zip(self.sample.arms, self.fit.means.tolist(), strict=False))

    @property
    def weights(self) -> pd.Series[float] | None:
        """Each row's weight, 0 if it was left out. Each arm's add up to the target's size."""
        weights, target, count = self.fit.weights, self.task.target, len(self.sample.arms)
        if weights is None:
            return None
        totals, size = self.fit.sample.sum(
            lambda block: (in_arm(block, count) @ weights(block), target.weight(block).sum())
        )
        factor = size / np.where(totals == 0, np.inf, totals)
        return self.fit.sample.series(lambda b: weights(b) * factor[b.t], "weight", 0.0)

    @property
    def effective_size(self) -> dict[Any, float]:
        """How many equally weighted rows each arm's weights are worth."""
        return dict(zip(self.sample.arms, effective_sizes(self.fit).tolist(), strict=False))

    @property
    def propensity(self) -> Propensity | None:
        """The fitted score, as `cg.propensity` gives it."""
        if self.method.score_model() is None or self.fit.score is None:
            return None
        return Propensity(self.fit.sample, self.fit.score, self.level)

    @property
    def pairs(self) -> pd.DataFrame | None:
        """Who was matched with whom."""
        return self._table("pairs")

    @property
    def strata(self) -> pd.DataFrame | None:
        """Each stratum's scores, rows and effect."""
        return self._table("strata")

    def balance(self, terms: list[str] | None = None) -> BalanceTable:
        """Means, standardised differences and variance ratios, before and after adjustment.

        The default terms are the adjustment set, and any products that the user gave the method.
        """
        if terms is None:
            given = (getattr(each, "terms", None) for each in [self.method, *self.method.models()])
            terms = [*self.sample.covariates, *(term for each in given for term in each or ())]
        chosen = read_terms(terms, self.sample.covariates)
        weights = self.fit.implied() if self.fit.implied else self.fit.weights
        return balance(self.sample, self.fit.sample, weights, chosen)

    def overlap(self) -> Overlap:
        """Each arm's scores and effective sample size, and the share of unsupported rows."""
        fit = self.fit
        if fit.score is None:
            raise self._lacks("overlap")
        return overlap(fit.sample, fit.score, self.task.target, fit.weights, self.task.arms)

    def details(self) -> dict[str, Any]:
        return {"treated": self.treated, "control": self.control, "means": self.means}

    def refit(self, sample: Sample) -> float:
        """The same method's estimate on changed rows; the logarithm, for a ratio."""
        return contrast(self.method.run(sample, self.task).means, self.scale, sample.is_binary)[0]

    def influence(self, block: Block) -> Floats:
        """Each row's influence on the estimate, or its logarithm, for a block of `fit.sample`."""
        gradient = contrast(self.fit.means, self.scale, self.sample.is_binary)[1]
        return gradient @ self.fit.influence(block)

    def _table(self, name: str) -> pd.DataFrame | None:
        return self.fit.tables[name]() if name in self.fit.tables else None


def adjusted_effect(
    request: Request,
    sample: Sample,
    task: Task,
    fit: ArmFit,
    widen: Callable[[Spread], Spread] | None = None,
) -> AdjustedEffect:
    """Put a method's fit on the requested scale, with its interval and its population in words.

    `widen` allows for dependence between rows that clusters do not capture.
    """
    models = cast("ArmMethod", request.method).models()
    inference, spread, caveats = infer(fit, request.options, models, widen)
    return AdjustedEffect(
        **inference,
        request=request,
        sample=sample,
        task=task,
        fit=fit,
        n=fit.sample.n,
        n_dropped=sample.n_given - fit.sample.n,
        population=whom(fit.sample, task.target, fit.restrictions)
        + whose_rows(sample, request.options),
        comparison=f"{sample.treatment} = {sample.arms[1]} against {sample.arms[0]}",
        notes=sample.notes + fit.notes + _unmodelled(cast("ArmMethod", request.method), sample),
        caveats=fit.caveats + caveats,
        by_cluster=spread.by_cluster,
    )


def _unmodelled(method: ArmMethod, sample: Sample) -> tuple[str, ...]:
    """A note if given terms leave a covariate out: users take them for extra terms."""
    given = [getattr(each, "terms", None) for each in method.models() or [method]]
    used = {
        name for terms in given for term in read_terms(terms, sample.covariates) for name in term
    }
    absent = [name for name in sample.covariates if name not in used]
    note = f"No given term holds {listing(absent)}, which the graph says must be adjusted for."
    return (note,) if absent else ()
