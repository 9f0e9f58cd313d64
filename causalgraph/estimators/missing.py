"""Outcomes missing at random: each observed one is weighted to stand for the rows like it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.positivity import REFUSE_ABOVE
from causalgraph.errors import DataError
from causalgraph.estimators.scores import gauge_for
from causalgraph.inference.stacking import FirstStage, Parts
from causalgraph.models.families import Logistic
from causalgraph.models.fitted import Response
from causalgraph.models.fitting import AnyModel, fit_models
from causalgraph.models.model import Model

_LEAST_CHANCE = 0.01


def weigh_observed(sample: Sample, model: AnyModel, seed: int) -> tuple[Sample, FirstStage]:
    """The sample with `r` as one over the chance that the outcome is recorded, and that model.

    It has the terms of the propensity `model`, if there is one, and the treatment.
    """
    if not sample.arms or model is None or isinstance(model, str):
        model = gauge_for(model)  # a dose's model predicts a number, so only its terms carry over
    model = model.including(sample.treatment) if isinstance(model, Model) else model
    wider = sample.with_treatment()
    response = Response(
        "whether the outcome is recorded", Logistic(), lambda block: 1.0 * (block.r > 0)
    )
    (fit,) = fit_models(model, wider, [response], "propensity", seed=seed)

    def chance(block: Block) -> Floats:
        return np.maximum(fit.predict(block)[0], 1e-9)  # type: ignore[no-any-return]

    def derivative(block: Block, parts: Parts) -> Floats:
        return -parts.residual[:, None] / chance(block)

    def lacking(block: Block) -> tuple[Any, Any]:
        is_low = chance(block) < _LEAST_CHANCE
        return is_low.sum(), np.count_nonzero((chance(block) <= 1e-9) & (block.r > 0))

    unsupported, impossible = wider.sum(lacking)
    if impossible or unsupported > REFUSE_ABOVE * sample.n:
        raise DataError(
            f"The outcome {sample.outcome!r} is almost never recorded for rows like "
            f"{unsupported / sample.n:.0%} of the data, so no weights can make up for them. "
            "Leave such rows out, or pass missing='drop', and report the narrower population."
        )
    weighed = wider.map(lambda block: block.changed(r=(block.r > 0) / chance(block)))
    return replace(weighed, covariates=sample.covariates), FirstStage(fit, derivative)
