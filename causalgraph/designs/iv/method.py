"""The method for an instrument, which chooses between its two estimators."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from causalgraph.data.sample import Sample
from causalgraph.designs.iv.compliers import require_difference, treatment_amount
from causalgraph.designs.iv.doubly_robust import as_arms, doubly_robust
from causalgraph.designs.iv.fit import InstrumentFit
from causalgraph.designs.iv.least_squares import least_squares
from causalgraph.errors import MethodError, listing
from causalgraph.estimators.method import Method, Request, whose_rows
from causalgraph.estimators.partialling import (
    decided_by_a_logit,
    modelled,
    numbered_units,
    unmodelled,
)
from causalgraph.models import Auto, Linear, Logit
from causalgraph.models.model import AnyModel, in_words, require_model


@dataclass(frozen=True)
class TwoStage(Method):
    """The effect on compliers, from all of the graph's instruments: the default for an instrument.

    `covariates` is the model that holds the covariates fixed, and `Linear()` gives textbook
    two-stage least squares. With a flexible model and one instrument of two levels, the estimate
    is doubly robust, unless the target is "weighted". Unless the first stage is strong, the
    interval is Anderson and Rubin's, which covers at any strength and may be unbounded.

    >>> offer, keen = np.random.default_rng(0).integers(2, size=(2, 4000))
    >>> took = offer * keen
    >>> data = pd.DataFrame({"offer": offer, "took": took, "pay": 2 * took + keen})
    >>> estimand = cg.identify(cg.Graph("offer -> took -> pay; took <-> pay"), "took", "pay")
    >>> effect = cg.estimate(estimand, data)
    >>> round(effect.value), effect.target, effect.is_weak
    (2, 'late', False)
    """

    strategies: ClassVar[tuple[str, ...]] = ("instrument",)
    targets: ClassVar[tuple[str, ...]] = ("late", "weighted")
    streams: ClassVar[bool] = True
    absorbs: ClassVar[bool] = True
    checks: ClassVar[tuple[str, ...]] = (
        "first_stage",
        "over_identification",
        "straight_covariates",
    )

    covariates: AnyModel = Auto()  # noqa: RUF009

    def __post_init__(self) -> None:
        require_model(self.covariates, "covariates'")
        if isinstance(self.covariates, Logit):
            raise MethodError(
                "Logit cannot be the covariates' model, which must predict numbers too. Give "
                "cg.Auto(), cg.Linear() or a scikit-learn regressor."
            )

    def describe(self) -> str:
        return (
            "The instruments' effect on the outcome was divided by their effect on the treatment, "
            f"holding any covariates fixed by {in_words(self.covariates)}."
        )

    def fit(self, sample: Sample, request: Request) -> InstrumentFit:
        require_difference(request)
        estimand, options, model = request.estimand, request.options, self.covariates
        instruments = tuple(estimand.instruments)
        amount, comparison = treatment_amount(sample, options)
        sample = replace(sample, covariates=tuple(estimand.adjustment))
        offered = None
        if len(instruments) == 1 and not isinstance(model, Linear):
            offered = as_arms(modelled(sample), instruments[0])
        fit: InstrumentFit
        if offered and options.target == "late" and not unmodelled(sample):
            fit = doubly_robust(sample, offered, amount, model, options.seed)
        else:
            fit = least_squares(sample, instruments, amount, model, options.seed)
            if offered:
                fit = replace(fit, decided=max(fit.decided, decided_by_a_logit(offered)))
        weighted = ", each counted by how much that could vary" * (options.target == "weighted")
        population = (
            f"the compliers: those of {fit.n:,} rows whose {sample.label(sample.treatment)} is "
            f"moved by {listing(map(sample.label, instruments))}"
            f"{weighted}{whose_rows(sample, options)}"
        )
        caveats = fit.caveats + numbered_units(sample, options) * isinstance(model, Linear)
        return replace(fit, comparison=comparison, population=population, caveats=caveats)
