"""Every method by name. A new one takes a module and a line here."""

from __future__ import annotations

from importlib import import_module
from typing import Literal

from causalgraph.errors import MethodError, require_choice
from causalgraph.estimators.method import Analysis, Method, Request
from causalgraph.values import snake_case

MethodName = Literal[
    "conditioning",
    "matching",
    "stratification",
    "weighting",
    "entropy_balancing",
    "regression",
    "doubly_robust",
    "partially_linear",
    "two_stage",
    "frontdoor",
    "plug_in",
    "local_polynomial",
    "diff_in_diff",
    "synthetic_control",
    "synthetic_did",
]
# A module loads on first use, so that a study pays only for its own method.
_MODULES = {
    "Conditioning": "estimators.stratification",
    "Matching": "estimators.matching",
    "Stratification": "estimators.stratification",
    "Weighting": "estimators.aipw",
    "EntropyBalancing": "estimators.entropy",
    "Regression": "estimators.regression",
    "DoublyRobust": "estimators.aipw",
    "PartiallyLinear": "estimators.partially_linear",
    "TwoStage": "designs.iv",
    "Frontdoor": "designs.frontdoor",
    "PlugIn": "designs.plug_in",
    "LocalPolynomial": "designs.discontinuity",
    "DiffInDiff": "designs.did",
    "SyntheticControl": "designs.synthetic",
    "SyntheticDiD": "designs.synthetic",
}
_CLASS_NAMES = {snake_case(name): name for name in _MODULES}
METHOD_NAMES = tuple(_CLASS_NAMES)
DEFAULT_METHODS = {
    "backdoor": "doubly_robust",
    "network": "doubly_robust",
    "instrument": "two_stage",
    "frontdoor": "frontdoor",
    "discontinuity": "local_polynomial",
    "panel": "diff_in_diff",
    "mediation": "doubly_robust",
    "sequential": "doubly_robust",
    "longitudinal": "doubly_robust",
    "general": "plug_in",
}
# These strategies use a method's models in an iterated regression of their own.
_ANALYSES = {
    "mediation": ("designs.mediation", "MediationAnalysis"),
    "sequential": ("designs.plans", "PlanAnalysis"),
    "longitudinal": ("designs.longitudinal", "LongitudinalAnalysis"),
}


def method_class(name: str) -> type[Method]:
    """The class of a method, from its snake-case name."""
    require_choice("method", name, METHOD_NAMES)
    module = import_module(f"causalgraph.{_MODULES[_CLASS_NAMES[name]]}")
    return getattr(module, _CLASS_NAMES[name])  # type: ignore[no-any-return]


def method_for(strategy: str, method: Method | str | None) -> Method:
    """What the user gave as `method`, or the strategy's default, if it suits the strategy."""
    method = DEFAULT_METHODS[strategy] if method is None else method
    method = method_class(method)() if isinstance(method, str) else method
    if not isinstance(method, Method):
        raise MethodError(
            f"{method!r} is not a method. Give one such as cg.Weighting(), with its parentheses, "
            "or its name, such as 'weighting'."
        )
    if strategy not in method.strategies:
        raise MethodError(
            f"{type(method).__name__} cannot estimate a {strategy} estimand. Leave the method "
            f"out, to use {_CLASS_NAMES[DEFAULT_METHODS[strategy]]}."
        )
    return method


def analysis_for(request: Request) -> Analysis:
    """What prepares and fits a request: its method, unless a duration or the estimand wraps it."""
    if request.options.duration is not None:
        survival = import_module("causalgraph.estimators.survival")
        return survival.TimeToEvent.of(request)  # type: ignore[no-any-return]
    if place := _ANALYSES.get(request.estimand.strategy):
        return getattr(import_module(f"causalgraph.{place[0]}"), place[1])()  # type: ignore[no-any-return]
    return getattr(request.estimand, "analysis", request.method)
