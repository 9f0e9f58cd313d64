"""The pipeline: from an estimand and data to an effect, for every method."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from causalgraph.data.sample import Sample
from causalgraph.diagnostics.positivity import Support
from causalgraph.display.progress import working
from causalgraph.errors import (
    CausalGraphError,
    Caveat,
    DataError,
    Message,
    MethodError,
    listing,
    require_choice,
    suggestion,
    warn_of,
)
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import (
    Analysis,
    Fit,
    Method,
    Missing,
    Options,
    Request,
    Scale,
    TargetName,
    among_eligible,
    require_baseline,
)
from causalgraph.estimators.methods import MethodName, analysis_for, method_for
from causalgraph.identification import Question
from causalgraph.inference.intervals import wald
from causalgraph.models.basis import MOST_DENSE_LEVELS


def estimate(
    estimand: Question,
    data: object,
    method: Method | MethodName | None = None,
    *,
    target: TargetName | None = None,
    scale: Scale = "difference",
    treated: Any = None,
    control: Any = None,
    event: Any = None,
    duration: str | None = None,
    horizon: float | timedelta | None = None,
    censored: Any = None,
    categorical: Sequence[str] = (),
    amounts: Sequence[str] = (),
    missing_codes: Mapping[str, Sequence[Any]] | None = None,
    fill: Mapping[str, Any] | None = None,
    where: Mapping[str, Any] | None = None,
    missing: Missing = "error",
    imputations: int = 20,
    weights: str | None = None,
    cluster: str | Sequence[str] | None = None,
    survey_strata: str | None = None,
    by: str | Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    level: float = 0.95,
    seed: int = 0,
) -> Effect:
    """Estimate an effect, with its confidence interval, or say why the data cannot give it.

    `data` is a pandas, Polars, Arrow or Dask frame, a query or a path. `method` is a method or its
    snake-case name; the default suits the estimand, and is `DoublyRobust` for a backdoor one.

    `target` is whom the effect is about: "ate" (everyone), "att" (the treated), "atc" (the
    untreated) or "ato" (the overlap). `scale` is "difference", "ratio" or "odds_ratio". `treated`
    and `control` name the levels compared, and `event` the level of the outcome that counts.
    `categorical` lists the number columns that are codes, and `amounts` those whose every number
    is real. `missing_codes` gives each column's codes for a missing value, and `missing` is
    "error", "drop", "weight" (for a missing outcome) or "impute" (covariates, `imputations` times).
    `weights`, `cluster` and `by` name columns of sampling weights,
    cluster labels and subgroups; `cluster` may list two, for two-way clustering, and `by` several,
    each taken in turn. `survey_strata` names a survey's strata, in which clusters are nested.
    `fill` says what a blank in a column stands for. `where` gives the eligible rows: for each
    column, a list of levels or `{"min": a, "max": b}`.

    `labels` gives the text that sentences, tables and plots show in place of a column's name.

    `duration` names a column of follow-up time. The outcome then says how follow-up ended:
    `event`, `censored`, or else a competing event. The effect is on the risk by `horizon`, and
    `scale` may also be "rmst" or "hazard_ratio".

    >>> data = pd.DataFrame(
    ...     {"x": [1, 1, 1, 2, 2, 2], "t": [1, 0, 0, 1, 0, 0], "y": [5, 1, 3, 9, 4, 6]}
    ... )
    >>> estimand = cg.identify(cg.Graph("x -> {t y}; t -> y"), "t", "y")
    >>> round(cg.estimate(estimand, data, cg.Conditioning(), target="att").value, 6)
    3.5
    """
    keywords = dict(locals())
    if not isinstance(estimand, Question):
        raise MethodError(
            "The first argument must be an estimand, from cg.identify(graph, treatment, outcome) "
            f"or a design such as cg.Panel, not a {type(estimand).__name__}."
        )
    chosen = method_for(estimand.strategy, method)
    options = Options.of(keywords | {"target": _target(chosen, target)})
    with working("Estimating"):
        request = Request.of(estimand, data, chosen, options)
        _require_labelled(request)
        with offering_imputation(request):
            effect = answer(request)
    warn_of(effect.caveats)
    return effect


def answer(request: Request) -> Effect:
    """The steps of every estimate. A check that asks again comes in here, and is not warned."""
    require_baseline(request.estimand, request.options)
    if request.options.missing != "impute":
        return _answer(request, analysis_for(request))
    from causalgraph.estimators.imputation import imputed_effect

    return imputed_effect(request, _answer)


def _answer(request: Request, analysis: Analysis) -> Effect:
    """The effect and its subgroups, on data whose blanks need no imputing."""
    if getattr(analysis, "has_own_variance", False):
        _refuse_complex_design(request)
    if request.options.groupings:
        from causalgraph.estimators.subgroups import with_subgroups

        return with_subgroups(request, analysis, conclude)
    fit = analysis.fit(analysis.prepare(request), request)
    return conclude(request, among_eligible(fit, request))


def conclude(request: Request, fit: Fit) -> Effect:
    """From a fit to its effect: positivity, the contrast, its covariance and its interval."""
    options = request.options
    caveats = judge_positivity(fit, partial(_remedies, request))
    value, gradient = fit.contrast(options.scale)
    covariance = fit.covariance(gradient)
    interval = wald(value, covariance.se[0], options.level, covariance.df[0])
    interval = fit.refine(interval, covariance, options)
    related = {name: _related(request, name, each) for name, each in fit.related.items()}
    for name, each in related.items():
        if isinstance(each, Effect):
            caveats += tuple(caveat.within(f"For the {name}") for caveat in each.caveats)
        else:
            caveats += (Caveat(Message(str(each), f"The {name} cannot be estimated.")),)
    return (fit.result or Effect)(
        request=request,
        fit=fit,
        covariance=covariance,
        inference=interval.exp() if options.is_ratio else interval,
        related=related,
        notes=(*fit.sample.notes, *fit.notes, *interval.notes),
        caveats=(*caveats, *fit.caveats, *interval.caveats),
    )


def judge_positivity(
    fit: Fit, remedies: Callable[[Support], Iterable[str]] = lambda support: ()
) -> tuple[Caveat, ...]:
    """Refuse a fit whose population lacks support, or give a caveat where it is thin."""
    supports = fit.support()
    for support in supports:
        if support.is_lacking:
            ways = "; ".join(remedies(support))
            raise support.refusal(
                ways and f"These would work, each for another population: {ways}."
            )
    return tuple(support.caveat() for support in supports if support.is_thin)


@contextmanager
def offering_imputation(request: Request) -> Iterator[None]:
    """Add imputation to the ways out of an error about blanks, where it would work."""
    try:
        yield
    except DataError as error:
        from causalgraph.estimators.imputation import can_impute

        if can_impute(request, error.blank):
            raise DataError(f"{error} Or pass missing='impute' to keep every row.") from None
        raise


def _remedies(request: Request, support: Support) -> Iterator[str]:
    """The other targets, and the trimming, that do give an answer. Each is tried, not assumed."""
    if not support.alternatives or request.subgroup:
        return
    analysis = analysis_for(request)
    sample, untried = analysis.prepare(request).pilot, dict(support.alternatives)
    own, default = request.method, method_for(request.estimand.strategy, None)
    for method in [own] if type(own) is type(default) else [own, default]:
        name = type(method).__name__
        for words, value in list(untried.items()):
            if value in method.targets:
                other = replace(request, method=method).with_options(target=value)
                way = words if method is own else f"{name}() with {words}"
            elif isinstance(value, float) and hasattr(method, "trim"):
                other = replace(request, method=replace(method, trim=value))  # type: ignore[call-arg]
                way = f"{name}({words})"
            else:
                continue
            if _is_supported(other, sample):
                del untried[words]
                yield way
    if request.estimand.strategy == "backdoor" and _has_fixed_effects(sample):
        absorbing = replace(request, method=method_for("backdoor", "partially_linear"))
        if _is_supported(absorbing.with_options(target="weighted"), sample):
            yield "PartiallyLinear(), which is for fixed effects"


def _has_fixed_effects(sample: Sample) -> bool:
    return any(len(levels) > MOST_DENSE_LEVELS for levels in sample.levels.values())


def _is_supported(request: Request, sample: Any) -> bool:
    try:
        fit = analysis_for(request).fit(sample, request)
        return not any(support.is_lacking for support in fit.support())
    except CausalGraphError:
        return False


def _related(request: Request, name: str, fit: Fit | CausalGraphError) -> Effect | CausalGraphError:
    """A further effect stands or falls by itself."""
    try:
        if isinstance(fit, CausalGraphError):
            raise fit
        return conclude(request.with_options(scale=fit.scale) if fit.scale else request, fit)
    except CausalGraphError as error:
        return type(error)(f"The {name} cannot be estimated. {error}")


def _refuse_complex_design(request: Request) -> None:
    """Refuse two-way clusters and survey strata, which only `sandwich` allows for."""
    if len(names := request.options.clusters) == 2:
        raise MethodError(
            f"cluster={names} cannot be honoured: {type(request.method).__name__} on a "
            f"{request.estimand.strategy} estimand clusters in one way only. Name one column, "
            f"such as cluster={names[0]!r}."
        )
    if (name := request.options.survey_strata) is not None:
        raise MethodError(
            f"survey_strata={name!r} cannot be honoured: {type(request.method).__name__} on a "
            f"{request.estimand.strategy} estimand has a variance of its own. Leave it out, which "
            "tends to widen the interval, and give each cluster a label that no other stratum uses."
        )


def _require_labelled(request: Request) -> None:
    """Raise if a label is for no column, as a misspelt name would be."""
    known = request.estimand.columns
    if others := [name for name in request.options.labels or () if name not in known]:
        graph = getattr(request.estimand, "graph", None)
        found = [*request.source.table((), others).columns, *(graph.nodes if graph else ())]
        if absent := [name for name in others if name not in found]:
            raise MethodError(
                f"labels names {absent[0]!r}, which is no column of the data."
                f"{suggestion(absent[0], known)} Correct it, or take it out."
            )


def _target(method: Method, target: str | None) -> str:
    if target is None:
        return method.default_target()
    if not isinstance(target, str):
        require_choice("target", target, method.targets)
    if target not in method.targets:
        raise MethodError(
            f"{type(method).__name__} cannot give target={target!r}. It gives "
            f"{listing(map(repr, method.targets))}."
            + " Weighting and DoublyRobust give 'ato'."
            * (target == "ato")
        )
    return target
