"""Simulated studies of mediation, of plans over time and of a general formula.

A true effect is the mean over the same equations, run with the treatment set from outside.
"""

from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit

import causalgraph as cg

MEDIATIONS = ("number", "category", "two", "0/1 outcome", "0/1 confounder", "number confounder")
RULE = {"when": "l", "below": 0}
PERIOD = '"a[-1]" -> {l a}; "l[-1]" -> l; x -> {l a y}; l -> a -> y; l -> y; l <-> y'
_TRUTH_ROWS = 1_000_000


def _mediation(rng, kind, rows, worlds=None):
    """The rows; or with `worlds`, the outcome under one treatment and the mediators of another."""
    x, w, noise, other, luck, *spare = rng.normal(size=(7, rows))
    t = 1.0 * (rng.random(rows) < expit(0.5 * x + 0.5 * np.abs(w) - 0.4))
    a, b = worlds or (t, t)

    def confounder(t, noise):
        between = 0.7 * t + 0.4 * x + noise
        return {"0/1 confounder": 1.0 * (between > 0.3), "number confounder": between}.get(kind, 0)

    between = confounder(a, spare[0])
    m = 0.6 * b + 0.5 * x + 0.4 * np.abs(w) + 0.6 * confounder(b, spare[bool(worlds)]) + noise
    m2 = 1.0 * (other + 0.7 * b + 0.3 * noise > 0.3) * (kind == "two")
    if kind == "category":
        m = np.digitize(m, [0, 1])
    carried = np.array([0, 2, 1])[m] if kind == "category" else m
    y = 0.5 * a + carried * (0.5 + 0.5 * a + 0.4 * between) + m2 + between + x + np.abs(w) + luck
    y = 1.0 * (y > 1.5) if kind == "0/1 outcome" else y
    m = np.array(["low", "mid", "high"])[m] if kind == "category" else m
    return pd.DataFrame({"x": x, "w": w, "t": t, "l": between, "m": m, "m2": m2, "y": y})


@cache
def _parts(kind):
    means = [
        _mediation(np.random.default_rng(0), kind, _TRUTH_ROWS, worlds).y.mean()
        for worlds in ((0, 0), (1, 0), (1, 1))
    ]
    direct, indirect = np.diff(means)
    return {"direct": direct, "indirect": indirect, "proportion": indirect / (direct + indirect)}


def mediation_study(rng, kind="number", rows=2000):
    """A study with bent confounding and an interaction, its estimand, and the true parts."""
    edges = "{x w} -> {t m y}; t -> {m y}; m -> y"
    edges += "; t -> m2 -> y; m <-> m2" * (kind == "two")
    edges += "; {x t} -> l -> {m y}" * kind.endswith("confounder")
    through = ["m", "m2"] if kind == "two" else "m"
    estimand = cg.identify(cg.Graph(edges), "t", "y", through=through)
    return _mediation(rng, kind, rows), estimand, _parts(kind)


def _course(rng, units, periods, plan=None, habit=1.0):
    """Each period's covariate and treatment, and the last outcome. `l` answers to the treatment."""
    x, hidden, luck = rng.normal(size=(3, units))
    a, level, y, visits = np.zeros(units), np.zeros(units), x + hidden + luck, []
    for period in range(periods):
        level = 0.4 * level + 0.5 * a + 0.3 * x + 0.4 * hidden + rng.normal(size=units) - 0.3
        chance = expit(habit * (2 * a - 1) * bool(period) - 0.5 * level + 0.3 * np.abs(level) - 0.2)
        got = rng.random(units) < chance
        a = 1.0 * (got if plan is None else level < 0 if plan == "rule" else np.full(units, plan))
        y = y + (a * (1 - 0.5 * level) + 0.5 * np.abs(level)) * 2 / periods
        visits.append(
            pd.DataFrame({"id": range(units), "visit": period + 1, "x": x, "l": level, "a": a})
        )
    return visits, y


@cache
def plan_mean(plan, periods=5):
    """The true mean outcome under 0, 1 or the "rule"."""
    return _course(np.random.default_rng(0), _TRUTH_ROWS * 5 // max(periods, 5), periods, plan)[
        1
    ].mean()


def longitudinal_study(rng, units=2000, periods=5, dropout=False, habit=1.0):
    """One row for each unit and period, with feedback, and the estimand."""
    visits, y = _course(rng, units, periods, habit=habit)
    visits[-1]["y"], is_in = y, np.ones(units, bool)
    for period, visit in enumerate(visits):
        visits[period] = visit[is_in]
        if dropout:
            is_in = is_in & (rng.random(units) > expit(0.8 * visit.l - 0.5 * visit.a - 2.4))
    data = pd.concat(visits, ignore_index=True)
    return data, cg.Longitudinal(cg.Graph(PERIOD), "id", "visit", "a", "y")


def napkin_study(rng, rows=2000):
    """Pearl's napkin graph, its general estimand, and the true effect."""
    first, second, noise = rng.normal(size=(3, rows))
    w = 1 * (first + second + rng.normal(size=rows) > 0)
    z = 1 * (rng.random(rows) < 0.3 + 0.4 * w)
    t = 1 * (z + first + rng.normal(size=rows) > 0.5)
    data = pd.DataFrame({"w": w, "z": z, "t": t, "y": t * (1 + second) + 2 * second + noise})
    graph = cg.Graph("w -> z -> t -> y; w <-> t; w <-> y")
    return data, cg.identify(graph, "t", "y", strategy="general"), 1.0
