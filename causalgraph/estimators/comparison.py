"""Several effects side by side, labelled by what differs between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from causalgraph.display.tables import EffectTable
from causalgraph.errors import MethodError
from causalgraph.estimators.effect import Effect, effect_table


def compare(effects: Iterable[Effect] | Mapping[Any, Effect]) -> EffectTable:
    """One frame of several effects, labelled by what differs between them or by a dict's keys.

    Its `.plot()` is a forest plot. If each is of another outcome, `p_adjusted` is Holm's p-value.

    >>> data = pd.DataFrame({"t": [0, 0, 0, 1, 1, 1], "y": [1, 2, 3, 4, 5, 6]})
    >>> estimand = cg.identify(cg.Graph("t -> y"), "t", "y")
    >>> table = cg.compare([cg.estimate(estimand, data, m) for m in ("weighting", "regression")])
    >>> table["value"].round(6).to_dict()
    {'weighting': 3.0, 'regression': 3.0}
    """
    given = effects.values() if isinstance(effects, Mapping) else effects
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not listed or not all(isinstance(each, Effect) for each in listed):
        raise MethodError("compare takes a list or dict of the effects that estimate returns.")
    if not isinstance(effects, Mapping):
        effects = dict(zip(_labels(listed), listed, strict=True))
    table = effect_table(effects)
    if adjusted := adjusted_p_values(listed):
        table.insert(5, "p_adjusted", adjusted)
        table.attrs["caption"] += " p_adjusted allows for the number of outcomes (Holm)."
    return table


def adjusted_p_values(effects: Sequence[Effect]) -> list[float]:
    """Holm's (1979) p-values, if the effects are of several outcomes, one each; else none."""
    if not 1 < len(effects) == len({each.estimand.outcome for each in effects}):
        return []
    p_values = np.nan_to_num([each.p_value for each in effects], nan=1.0)
    order = np.argsort(p_values)
    rising = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return rising.clip(0, 1)[np.argsort(order)].tolist()  # type: ignore[no-any-return]


def _labels(effects: Sequence[Effect]) -> list[str]:
    facets = [_facets(each) for each in effects]
    differing = [key for key in facets[0] if len({each[key] for each in facets}) > 1]
    if all(each.request.options.target == each.request.method.default_target() for each in effects):
        differing = [key for key in differing if key != "target"]  # it came with the method
    seen: Counter[str] = Counter()
    labels = []
    for each in facets:
        seen[name := ", ".join(filter(None, map(each.get, differing))) or each["method"]] += 1
        labels.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return labels


def _facets(effect: Effect) -> dict[str, str]:
    """What may tell an effect from others, each in a few words; nothing for an absent option."""
    options = effect.request.options
    named = {
        "outcome": effect.outcome_label,
        "method": effect.method.name,
        "part": effect.noun,
        "treatment": options.label(str(effect.estimand.treatment)),
        "target": options.target,
        "scale": effect.scale,
    }
    rest = {
        key: "" if value is None or value == () else f"{key}={value}"
        for key, value in options.as_keywords().items()
        if key not in (*named, "labels", "by")
    }
    return named | rest
