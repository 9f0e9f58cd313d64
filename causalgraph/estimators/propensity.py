"""The propensity score fitted alone, with its coefficient table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, in_arm
from causalgraph.data.prepare import prepare
from causalgraph.data.sample import Sample
from causalgraph.data.source import Source, criteria_of
from causalgraph.diagnostics.chances import TARGETS, calibration, calibration_caveats, chances
from causalgraph.diagnostics.positivity import support_of, unsupported_share
from causalgraph.display.progress import working
from causalgraph.display.text import Printable, number
from causalgraph.errors import MethodError, warn_of
from causalgraph.estimators.method import Missing, Options, require_baseline
from causalgraph.estimators.scores import Task, fit_score
from causalgraph.identification import Estimand
from causalgraph.inference.covariance import sandwich
from causalgraph.inference.estimates import Estimates
from causalgraph.inference.intervals import quantile, two_sided
from causalgraph.models import Logit
from causalgraph.models.fitted import Fitted
from causalgraph.models.glm import Glm
from causalgraph.models.model import AnyModel, Model, require_model
from causalgraph.parallel import cached_property
from causalgraph.values import Result


@dataclass(frozen=True, repr=False, eq=False)
class Propensity(Printable, Result):
    """Each row's chance of the treated level, and the model behind it."""

    sample: Sample
    fit: Fitted
    level: float = 0.95

    @property
    def terms(self) -> tuple[str, ...]:
        """The terms in their order of entry, without the intercept."""
        return tuple("*".join(term) for term in self._glm.basis.terms)

    @property
    def scores(self) -> pd.Series[float]:
        """The scores on the caller's index; NaN for a row that was left out."""
        return self.sample.series(lambda block: self.fit.predict(block)[0], "score", np.nan)

    @property
    def loglike(self) -> float:
        """The log-likelihood of the treatments that the rows got."""
        fit, count = self.fit, len(self.sample.arms)
        total = self.sample.sum(lambda b: (in_arm(b, count) * np.log(chances(fit, b))) @ b.w)
        return float(total.sum())

    @property
    def coef(self) -> pd.Series[float]:
        """The coefficients by term, in the data's own units."""
        return self.table["estimate"]

    @property
    def se(self) -> pd.Series[float]:
        """Their standard errors: from the information, or robust with weights or clusters."""
        return self.table["se"]

    @property
    def table(self) -> pd.DataFrame:
        """Each coefficient's estimate, standard error, z, p-value and interval."""
        return self._table.copy()

    def calibration(self) -> pd.DataFrame:
        """The share treated against the mean score, in ten groups of rows."""
        return calibration(self.sample, self.fit)

    def sections(self) -> list[str | pd.DataFrame]:
        sample = self.sample
        heading = (
            f"The chance of {sample.treatment} = {sample.arms[1]}, from {sample.n:,} rows; "
            f"log-likelihood {number(self.loglike, 6)}."
        )
        notes = [f"  {note}" for note in sample.notes]
        if not isinstance(self.fit, Glm):
            return [heading, *notes, self.calibration()]
        return [
            heading,
            *notes,
            self._table,
            "Each category's first level, and any term that earlier ones make redundant, is left "
            "out. A huge standard error means that a term's rows all got one treatment.",
        ]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Floats:
        return self.scores.to_numpy(dtype)

    @property
    def _glm(self) -> Glm:
        if not isinstance(self.fit, Glm):
            raise MethodError(
                "Known and cross-fitted scores have no terms or coefficients. "
                "See .scores and .calibration()."
            )
        return self.fit

    @cached_property
    def _table(self) -> pd.DataFrame:
        fit, sample = self._glm, self.sample
        names, transform = _in_own_units(fit, sample)
        estimate, covariance = transform @ fit.coef.ravel(), transform @ fit.inverse @ transform.T
        if sample.is_weighted or sample.is_clustered or sample.is_stratified:
            coefficients = Estimates(estimate, sample, fit.influence(transform))
            covariance = sandwich(coefficients, corrected=False).matrix
        if len(sample.arms) > 2:
            names = [f"{arm}: {name}" for arm in sample.arms[1:] for name in names]
        se = np.sqrt(np.diag(covariance))
        reach = quantile(self.level) * se
        columns = {
            "estimate": estimate,
            "se": se,
            "z": estimate / se,
            "p": [two_sided(z) for z in estimate / se],
            "low": estimate - reach,
            "high": estimate + reach,
        }
        return pd.DataFrame(columns, pd.Index(names, name="term"))


def propensity(
    estimand: Estimand,
    data: object,
    model: AnyModel = Logit(),  # noqa: B008
    *,
    treated: Any = None,
    control: Any = None,
    categorical: Sequence[str] = (),
    amounts: Sequence[str] = (),
    missing_codes: Mapping[str, Sequence[Any]] | None = None,
    fill: Mapping[str, Any] | None = None,
    where: Mapping[str, Any] | None = None,
    missing: Missing = "error",
    weights: str | None = None,
    cluster: str | Sequence[str] | None = None,
    survey_strata: str | None = None,
    level: float = 0.95,
    seed: int = 0,
) -> Propensity:
    """Fit the chance of treatment on the adjustment set. The outcome is never read.

    The keywords are those of `estimate`.

    >>> data = pd.DataFrame({"x": [0, 0, 0, 0, 1, 1, 1, 1], "t": [0, 0, 0, 1, 0, 1, 1, 1]})
    >>> estimand = cg.identify(cg.Graph("x -> {t y}; t -> y"), "t", "y")
    >>> cg.propensity(estimand, data).coef.round(3).to_dict()
    {'Intercept': -1.099, 'x': 2.197}
    """
    options = Options.of(locals())
    if not isinstance(estimand, Estimand) or estimand.strategy != "backdoor":
        raise MethodError("A propensity score needs a backdoor estimand, as identify returns.")
    if missing == "impute":
        raise MethodError(
            "missing='impute' needs the outcome, which propensity never reads. Pass it to "
            "cg.estimate: each effect in the result's .imputed then has its own .propensity."
        )
    require_baseline(estimand, options)
    require_model(model, "propensity")
    with working("Fitting the propensity score"):
        sample = _sample(estimand, options.open(data), model, options)
        score = fit_score(sample, model, Task(TARGETS["ate"], seed))
        is_built_in = isinstance(model, Model)
        if is_built_in and unsupported_share(sample, score, TARGETS["ato"]) == 1:
            raise support_of(sample, score, TARGETS["ate"]).refusal()  # no finite coefficients
        caveats = () if is_built_in else calibration_caveats(sample, score)
    warn_of(caveats)
    return Propensity(sample, score, level)


def _sample(estimand: Estimand, source: Source, model: AnyModel, options: Options) -> Sample:
    known = [model] if isinstance(model, str) else []
    sample = prepare(source, options, estimand.treatment, None, estimand.adjustment, numbers=known)
    if not sample.arms:
        raise MethodError(
            f"The treatment {sample.treatment!r} is a dose, which has no propensity score. If its "
            "values are levels, list it in categorical= and name two with treated= and control=."
        )
    criteria = [
        f"{c.counts[1]:,} rows fail the criterion that {c.words}." for c in criteria_of(source)
    ]
    return replace(sample, notes=(*sample.notes, *criteria))


def _in_own_units(fit: Glm, sample: Sample) -> tuple[list[str], Floats]:
    """The names of the coefficients to report, and the matrix that gives them from the fit's own.

    Each category's first level is the reference, and a feature that earlier ones make redundant
    is left out.
    """
    layout, width = fit.basis.layout(sample), fit.basis.width
    gram = fit.hessian[:width, :width]
    is_reference = [any(code == 0 for _, code in feature) for _, feature in layout]
    kept = sorted(_independent(gram, sorted(range(width), key=is_reference.__getitem__)))
    scale = np.sqrt(np.diag(gram))[kept, None]
    scaled = gram[np.ix_(kept, kept)] / scale / scale.T
    onto_kept = np.linalg.lstsq(scaled, gram[kept] / scale, rcond=1e-15)[0] / scale
    place = {layout[at][1]: row for row, at in enumerate(kept)}
    everywhere = {feature: at for at, (_, feature) in enumerate(layout)}
    uncentre = np.zeros((len(kept), len(kept)))
    for feature, column in place.items():
        for part, factor in fit.basis.expansion(feature):
            uncentre[:, column] += factor * onto_kept[:, everywhere[part]]
    return [layout[at][0] for at in kept], np.kron(np.eye(len(fit.coef)), uncentre @ onto_kept)


def _independent(gram: Floats, order: list[int]) -> list[int]:
    """The features that add something to those before them in this order."""
    kept: list[int] = []
    factor = np.zeros((len(gram), len(gram)))
    for at in order:
        done = factor[: len(kept)]
        left = gram[at] - done[:, at] @ done
        if left[at] > 1e-11 * gram[at, at]:
            factor[len(kept)] = left / np.sqrt(left[at])
            kept.append(at)
    return kept
