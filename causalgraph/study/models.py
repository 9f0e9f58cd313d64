"""The models that a study file may name. Nothing that a user writes is imported or evaluated."""

from importlib import import_module
from typing import Any

from causalgraph import models
from causalgraph.errors import listing, suggestion
from causalgraph.study.keys import StudyError, built, named

MODELS = {name.lower(): getattr(models, name) for name in models.__all__}
_TREES = ("RandomForest", "ExtraTrees", "GradientBoosting", "HistGradientBoosting")
_LINEAR = ("LogisticRegression", "Ridge", "Lasso", "ElasticNet")
_STEMS = {
    "ensemble": _TREES,
    "tree": ("DecisionTree",),
    "neighbors": ("KNeighbors",),
    "neural_network": ("MLP",),
}
# Each scikit-learn class that is allowed, with its module.
LEARNERS = {
    **{
        stem + kind: module
        for module, stems in _STEMS.items()
        for stem in stems
        for kind in ("Classifier", "Regressor")
    },
    **{stem + tuned: "linear_model" for stem in _LINEAR for tuned in ("", "CV")},
    "LinearRegression": "linear_model",
}


def read_model(value: object) -> Any:
    """The model of `"logit"`, or of `{ model = "logit", terms = [...] }`.

    >>> read_model({"model": "stepwise", "basic": ["age"]})
    Stepwise(basic=('age',), linear=1.0, quadratic=2.71)
    """
    name, options = named(value, "model")
    if name.lower() in MODELS:
        return built(MODELS[name.lower()], options)
    if name not in LEARNERS:
        raise StudyError(
            f"The model {name!r} is not known.{suggestion(name, [*MODELS, *LEARNERS])} The "
            f"models are {', '.join(MODELS)}, and scikit-learn's {listing(LEARNERS, 40)}."
        )
    try:
        module = import_module(f"sklearn.{LEARNERS[name]}")
    except ImportError:
        raise StudyError(f"{name} needs scikit-learn: pip install scikit-learn") from None
    return built(getattr(module, name), options)


def read_propensity(value: object) -> Any:
    """A model; or, if the text names none, the name of a column of known scores."""
    is_column = isinstance(value, str) and value.lower() not in MODELS and value not in LEARNERS
    return value if is_column else read_model(value)


MODEL_READERS = {"propensity": read_propensity, "outcome": read_model}
MODEL_READERS |= {"treatment": read_model, "covariates": read_model}
