"""Fitting the propensity score alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from causalgraph.data.prepare import prepare
from causalgraph.data.source import open_source
from causalgraph.diagnostics.calibration import calibration_notes
from causalgraph.diagnostics.overlap import overlap_error, unsupported_share
from causalgraph.diagnostics.targets import TARGETS
from causalgraph.errors import MethodError
from causalgraph.estimators.armfit import Task
from causalgraph.estimators.estimate import warn_of
from causalgraph.estimators.propensity_result import Propensity
from causalgraph.estimators.request import Options
from causalgraph.estimators.scores import fit_score
from causalgraph.identification import Estimand
from causalgraph.models import Logit
from causalgraph.models.fitting import AnyModel, require_model
from causalgraph.models.model import Model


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
    missing: str = "error",
    weights: str | None = None,
    cluster: str | None = None,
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
    if not isinstance(estimand, Estimand) or estimand.strategy != "backdoor":
        raise MethodError("A propensity score needs a backdoor estimand, as identify returns.")
    require_model(model, "propensity")
    options = Options(
        treated,
        control,
        categorical,
        missing,
        weights,
        cluster,
        None,
        missing_codes,
        amounts,
        level=level,
        seed=seed,
    )
    known = [model] if isinstance(model, str) else []
    source = open_source(data)
    sample = prepare(source, options, estimand.treatment, None, estimand.adjustment, numbers=known)
    if not sample.arms:
        raise MethodError(
            f"The treatment {sample.treatment!r} is a dose, which has no propensity score. If its "
            "values are levels, list it in categorical= and name two with treated= and control=."
        )
    score = fit_score(sample, model, Task(TARGETS["ate"], seed))
    if not isinstance(model, Model):
        warn_of(calibration_notes(sample, score))
    elif unsupported_share(sample, score, TARGETS["ato"]) == 1:  # no finite coefficients exist
        raise overlap_error(sample, score, TARGETS["ate"])
    return Propensity(sample, score, level)
