"""The rest of a report: a methods paragraph to paste, the assumptions, and how to reproduce it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from causalgraph.errors import listing
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Options
from causalgraph.inference.intervals import WALD
from causalgraph.reporting.findings import Finding, Origin, in_words, versions
from causalgraph.reporting.parts import Figure, Part, Text, printed
from causalgraph.reporting.results import shared
from causalgraph.values import plain

# For the methods whose own description cites nothing.
_ESTIMATORS = {
    "conditioning": "standardisation (Pearl 2009)",
    "weighting": "weighting (Lunceford and Davidian 2004; Li, Morgan and Zaslavsky 2018)",
    "regression": "g-computation (Hernán and Robins 2020)",
    "doubly_robust": "augmented inverse probability weighting (Robins, Rotnitzky and Zhao 1994)",
    "entropy_balancing": "entropy balancing (Hainmueller 2012)",
    "stratification": "stratification on the propensity score (Imbens and Rubin 2015)",
    "matching": "matching (Abadie and Imbens 2006)",
    "partially_linear": "partialling out (Robinson 1988)",
}
_INTERVALS = {"Newcombe": "Newcombe's (1998)", "Bell-McCaffrey": "Bell and McCaffrey's (2002)"}
_MISSING = {
    "drop": "Rows with missing values were left out.",
    "weight": "Rows were weighted by the inverse probability that their outcome was recorded.",
}
_BOUNDS = {
    "least_squares": "robustness values (Cinelli and Hazlett 2020)",
    "riesz": "robustness values (Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis 2022)",
}


def methods(findings: Sequence[Finding], curve: Any) -> Iterator[Part]:
    """A paragraph for the first estimate, and for each other one what differs from it."""
    first = findings[0]
    told = _sentences(first.effect)
    software = f"The analysis used causalgraph {versions().get('causalgraph', '')}".rstrip()
    yield Text(" ".join([*told, *_scrutiny(findings), f"{software}."]))
    for finding in findings[1:]:
        own = [each for each in _sentences(finding.effect) if each not in told]
        yield Text(" ".join([*own, "The rest is as above."]), "", f"{finding.name}.")
    if curve is not None:
        yield Text(curve.describe(), "", "Dose and response.")
    for text in {each.heterogeneity.describe() for each in findings if each.heterogeneity}:
        yield Text(text, "", "Who benefits.")


def assumptions(findings: Sequence[Finding]) -> Iterator[Part]:
    """The graph, what must hold for a causal effect, and why that is enough."""
    estimands = [each.effect.estimand for each in findings]
    drawn = {each.graph: each for each in reversed(estimands) if hasattr(each, "to_svg")}
    for estimand in reversed(drawn.values()):
        if estimand.graph.drawable:
            yield Figure("graph", estimand.to_svg(), "The assumed causal graph.")
    if labels := findings[0].effect.request.options.labels:
        key = "; ".join(f"{name} is {label}" for name, label in labels.items())
        yield Text(f"In the data, {key}.", "note")
    lines = (text + whose for text, whose in shared(findings, lambda each: each.effect.assumptions))
    yield Text("\n  - ".join(["An estimate is a causal effect if these hold:", *lines]))
    yield Text("Why this identifies the effect", "heading")
    told = (text for each in estimands for text in [each.summary(), *each.reasoning()])
    yield from printed(dict.fromkeys(told), "")


def reproduction(findings: Sequence[Finding], origin: Origin | None) -> Iterator[Part]:
    """The study file or the settings, the graph as text, and the versions."""
    if origin:
        yield Text(f"Run “causalgraph run {origin.name}” with this study file:")
        yield Text(origin.text.strip(), "listing")
        for file in origin.files:
            yield Text(f"The SHA-256 of {file['name']} is {file['sha256']}.", "note")
    else:
        usual = plain(Options().as_keywords())
        for finding in findings:
            options = plain(finding.effect.request.options.as_keywords())
            chosen = {k: v for k, v in options.items() if v != usual[k] and k != "labels"}
            settings = {"method": plain(finding.effect.request.method), **chosen}
            yield Text(f"{_settings(settings)}.", "note", f"Settings of {finding.name}.")
    graphs = (each.effect.estimand.to_dict().get("graph") for each in findings)
    for text in list(filter(None, graphs))[:1]:
        yield Text("The graph, as dagitty reads it:")
        yield Text(text.strip(), "listing columns")
    made = ", ".join(f"{name} {version}" for name, version in versions().items())
    yield Text(f"Made with {made}.", "note")


def _sentences(effect: Effect) -> list[str]:
    estimand, options = effect.estimand, effect.request.options
    label = options.label
    found = [
        f"We estimated the {effect.noun} of {effect.comparison} on {effect.outcome_label}, for "
        f"{effect.population}.",
        f"The measure of effect is the {effect.contrast_name}.",
    ]
    if estimand.strategy != "backdoor":
        found.append(estimand.summary())
    elif names := [label(name) for name in estimand.adjustment]:
        found.append(
            f"We adjusted for {listing(names, 60)}, which {'meet' if names[1:] else 'meets'} the "
            "backdoor criterion in the assumed causal graph (Pearl 2009)."
        )
    if estimator := _ESTIMATORS.get(effect.method.name):
        found.append(f"The estimator was {estimator}.")
    found.append(effect.describe())
    if options.missing in _MISSING and effect.missing.any():
        found.append(_MISSING[options.missing])
    if coded := [label(name) for name in options.categorical if name in estimand.columns]:
        found.append(f"The codes of {listing(coded, 60)} were taken as categories.")
    if options.weights:
        found.append(f"Sampling weights came from {label(options.weights)}.")
    if design := [f"clustering by {label(name)}" for name in options.clusters] + [
        f"the strata of {label(name)}" for name in filter(None, [options.survey_strata])
    ]:
        found.append(f"Standard errors allow for {listing(design)}.")
    found.append(_interval(effect))
    if effect.groups_p_values:
        columns = listing(map(label, effect.groups_p_values), 60)
        found.append(f"The effect was also estimated by {columns}, with a test of interaction.")
    return found


def _interval(effect: Effect) -> str:
    kind = _INTERVALS.get(effect.interval, f"the {effect.interval} interval")
    if effect.interval == WALD:
        is_normal = effect.df >= 1000  # the same to two decimals
        kind = "Wald's" + f", on {effect.df:.0f} degrees of freedom" * (not is_normal)
    scale = ", on the log scale" * effect.request.options.is_ratio
    return f"The {100 * effect.level:g}% confidence interval is {kind}{scale}."


def _scrutiny(findings: Sequence[Finding]) -> Iterator[str]:
    first = findings[0]
    if first.p_adjusted is not None:
        yield "P-values were adjusted for the number of outcomes by Holm's (1979) method."
    if first.verdicts:
        for status in ("failed", "passed"):
            if names := [in_words(name).lower() for name in first.verdicts.having(status)]:
                yield f"These checks {status}: {listing(names, 60)}."
    if measures := first.sensitivity:
        used = [_BOUNDS.get(measures.basis or "", "robustness values")] * bool(measures.basis)
        used += ["the E-value (VanderWeele and Ding 2017)"] * math.isfinite(measures.e_value)
        yield f"Sensitivity to unmeasured confounding was measured by {listing(used)}."


def _settings(value: Any) -> str:
    """Plain values as a phrase.

    >>> _settings({"method": {"name": "doubly_robust", "trim": 0.1, "folds": None}, "by": ["a"]})
    'method: doubly robust (trim: 0.1); by: a'
    """
    if isinstance(value, list):
        return ", ".join(map(_settings, value)) or "none"
    if not isinstance(value, Mapping):
        return ("yes" if value else "no") if isinstance(value, bool) else str(value)
    given = {key: each for key, each in value.items() if each is not None}
    name = given.pop("name") if isinstance(given.get("name"), str) else ""
    text = "; ".join(f"{key}: {_settings(each)}" for key, each in given.items())
    return name.replace("_", " ") + f" ({text})" * bool(text) if name else text
