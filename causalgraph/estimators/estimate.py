"""From an estimand and data to an effect."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from causalgraph.data.source import open_source
from causalgraph.errors import CausalGraphWarning, MethodError, OverlapWarning, listing
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.groups import with_groups
from causalgraph.estimators.methods import method_for
from causalgraph.estimators.request import Method, Options, Request
from causalgraph.identification import Question


def estimate(
    estimand: Question,
    data: object,
    method: Method | str | None = None,
    *,
    target: str | None = None,
    scale: str = "difference",
    treated: Any = None,
    control: Any = None,
    categorical: Sequence[str] = (),
    event: Any = None,
    amounts: Sequence[str] = (),
    missing_codes: Mapping[str, Sequence[Any]] | None = None,
    missing: str = "error",
    weights: str | None = None,
    cluster: str | None = None,
    by: str | None = None,
    level: float = 0.95,
    seed: int = 0,
) -> Effect:
    """Estimate an effect, with its interval, or say why the data cannot give it.

    `data` is a pandas, Polars, Arrow or Dask frame, or a path. `method` is a method or its
    snake-case name; the default suits the estimand, and is `DoublyRobust` for a backdoor one.

    `target` is whom the effect is about: "ate" (everyone), "att" (the treated), "atc" (the
    untreated) or "ato" (the overlap). `scale` is "difference", "ratio" or "odds_ratio". `treated`
    and `control` name the levels compared, and `categorical` the number columns that are codes.
    `missing` is "error", "drop" or "weight". `weights`, `cluster` and `by` name columns of
    sampling weights, cluster labels and subgroups.

    >>> data = pd.DataFrame(
    ...     {"x": [1, 1, 1, 2, 2, 2], "t": [1, 0, 0, 1, 0, 0], "y": [5, 1, 3, 9, 4, 6]}
    ... )
    >>> estimand = cg.identify(cg.Graph("x -> {t y}; t -> y"), "t", "y")
    >>> round(cg.estimate(estimand, data, cg.Conditioning(), target="att").value, 6)
    3.5
    """
    if not isinstance(estimand, Question):
        raise MethodError(
            "The first argument must be an estimand, from cg.identify(graph, treatment, outcome) "
            f"or a design such as cg.Panel, not a {type(estimand).__name__}."
        )
    chosen = method_for(estimand.strategy, method)
    target = chosen.default_target() if target is None else target
    if target not in chosen.targets:
        raise MethodError(
            f"{type(chosen).__name__} cannot give target={target!r}. It gives "
            f"{listing(map(repr, chosen.targets))}."
            + " Weighting and DoublyRobust give 'ato'."
            * (target == "ato")
        )
    options = Options(
        treated,
        control,
        categorical,
        missing,
        weights,
        cluster,
        event,
        missing_codes,
        amounts,
        target,
        scale,
        by,
        level,
        seed,
    )
    request = Request(estimand, open_source(data), chosen, options)
    effect = request.answer() if by is None else with_groups(request, by)
    warn_of(effect.caveats)
    return effect


def warn_of(caveats: Iterable[str]) -> None:
    """Raise each caveat as a warning, at the line that called the public function."""
    for caveat in caveats:
        kind = OverlapWarning if "Overlap is thin" in caveat else CausalGraphWarning
        warnings.warn(caveat, kind, stacklevel=3)
