"""Filling the page's template from the hooks that every effect and estimand has."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from html import escape
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from causalgraph.display.text import number
from causalgraph.errors import MethodError
from causalgraph.estimators.dose_response import DoseResponse
from causalgraph.estimators.effect import Effect, effect_table
from causalgraph.models import Auto, Spline
from causalgraph.refutation.sensitivity import Sensitivity
from causalgraph.refutation.verdict import CAUTION, Verdicts
from causalgraph.reporting.figures import as_svg
from causalgraph.reporting.findings import Finding, Origin, gather, in_words, versions
from causalgraph.reporting.saving import save


@dataclass(frozen=True)
class Report:
    """A page, and where it was written if it was."""

    html: str = field(repr=False)
    path: Path | None

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 40em; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{escape(self.html)}"></iframe>'


def report(
    effects: Effect | Iterable[Effect] | Mapping[str, Effect],
    verdicts: Verdicts | Iterable[Verdicts | None] | Mapping[str, Verdicts] | None = None,
    sensitivity: Sensitivity
    | Iterable[Sensitivity | None]
    | Mapping[str, Sensitivity]
    | None = None,
    path: str | PathLike[str] | None = None,
    *,
    title: str | None = None,
    dose_response: DoseResponse | None = None,
) -> Report:
    """One HTML page for a reviewer, with no scripts and no network; written to `path` if given.

    `effects` is one effect, a list, or a dict by name; the first gives the answer. `verdicts` and
    `sensitivity` belong to the first, or are lists or dicts with one for each effect.

    >>> data = pd.DataFrame({"t": [0, 0, 0, 1, 1, 1], "y": [1, 2, 3, 4, 5, 6]})
    >>> effect = cg.estimate(cg.identify(cg.Graph("t -> y"), "t", "y"), data)
    >>> effect.sentence() in cg.report(effect).html
    True
    """
    if not isinstance(path, str | PathLike | None):
        raise MethodError(f"path must be the name of a file, not a {type(path).__name__}.")
    if not isinstance(dose_response, DoseResponse | None):
        raise MethodError("dose_response must be the result of cg.dose_response(estimand, data).")
    html = render(gather(effects, verdicts, sensitivity), title, dose_response)
    if path is None:
        return Report(html, None)
    save({(path := Path(os.path.expanduser(path))): html})
    return Report(html, path)


def render(
    findings: Sequence[Finding], title: str | None, curve: Any, origin: Origin | None = None
) -> str:
    """The page's text."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    pages = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    pages.filters.update(cell=_cell, in_words=in_words, svg=as_svg, keywords=_keywords)
    pages.globals.update(partial=partial, if_any=_if_any, score=_score, in_words=in_words)
    estimands = {str(e.to_dict()): e for e in (each.effect.estimand for each in findings)}.values()
    return pages.get_template("page.html").render(
        findings=findings,
        estimands=estimands,
        drawings=dict.fromkeys(filter(None, map(_drawing, estimands))),
        graphs=dict.fromkeys(filter(None, (each.to_dict().get("graph") for each in estimands))),
        failures=_failures(findings),
        forests=_forests(findings),
        title=title,
        curve=curve,
        origin=origin,
        versions=versions(),
        caution=CAUTION,
    )


def _if_any(diagnostic: Callable[[], object]) -> object:
    try:
        return diagnostic()
    except MethodError:
        return None


def _score(effect: Any) -> list[str | pd.DataFrame]:
    """The score's coefficients or calibration. A spline's would tell a reader nothing."""
    if isinstance(getattr(effect.method, "propensity", None), Auto | Spline):
        return []
    score = getattr(effect, "propensity", None)
    return [] if score is None else score.sections()


def _drawing(estimand: Any) -> str | None:
    return estimand.to_svg() if hasattr(estimand, "to_svg") and estimand.graph.drawable else None


def _failures(findings: Sequence[Finding]) -> dict[tuple[str, str], list[str]]:
    """The estimates that failed each check with each message; a wrong graph fails them all."""
    found: dict[tuple[str, str], list[str]] = {}
    for each in findings:
        for name, verdict in (each.verdicts or {}).items():
            if verdict.status == "failed":
                found.setdefault((name, verdict.message), []).append(each.name)
    return found


def _forests(findings: Sequence[Finding]) -> list[pd.DataFrame]:
    """A table for each set of effects that can share an axis."""
    alike: dict[tuple[str, str], dict[str, Effect]] = {}
    for each in findings:
        key = each.effect.scale, each.effect.estimand.outcome
        alike.setdefault(key, {})[each.name] = each.effect
    return [effect_table(effects) for effects in alike.values() if len(effects) > 1]


def _keywords(effect: Effect) -> str:
    keywords = effect.request.options.as_keywords()
    return ", ".join(f"{name}={value!r}" for name, value in keywords.items())


def _cell(value: Any, fixed: bool = False) -> str:
    """A value in a table; a `fixed` one has three decimals, however small it is.

    >>> [_cell(each) for each in (1566, 0.123456, float("nan"), True, ("a", "b"))]
    ['1,566', '0.1235', '', 'True', 'a, b']
    """
    if isinstance(value, tuple | list):
        return ", ".join(map(str, value))
    if pd.isna(value):
        return ""
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value)
    if fixed:
        return f"{value:z.3f}"
    return f"{value:,}" if isinstance(value, Integral) else number(float(value))
