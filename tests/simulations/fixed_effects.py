"""Simulated panels for the partially linear model and for two-way clustering."""

import numpy as np
import pandas as pd

import causalgraph as cg

EFFECT = 1.0


def estimand(held):
    """The effect of t on y, given these columns."""
    return cg.identify(cg.Graph(f"{{{held}}} -> {{t y}}; t -> y"), "t", "y")


def panel_study(rng, units=200, periods=6, bend=lambda x, w: x + w, **twists):
    """An unbalanced panel in which units, periods and bend(x, w) move the treatment and outcome.

    A unit's noise is correlated over time unless `lag` is 0. `binary` makes the treatment 0 or 1,
    `kept` is the share of rows kept, and `treated` gives a policy to so many units, from halfway.
    """
    unit, period = np.divmod(np.arange(units * periods), periods)
    level, lag = rng.normal(size=units)[unit], twists.get("lag", 0.6)
    series = rng.normal(size=(4, units, periods))
    for at in range(1, periods):
        series[..., at] = lag * series[..., at - 1] + np.sqrt(1 - lag**2) * series[..., at]
    x, w, own, noise = series.reshape(4, -1)
    x = 0.7 * (x + level)
    t = 0.5 * bend(x, w) + level + period / periods + own
    if twists.get("binary"):
        t = 1 * (t > np.median(t))
    if treated := twists.get("treated"):
        t = 1 * ((unit < treated) & (period >= periods / 2))
    y = EFFECT * t + bend(x, w) + 2 * level + np.sin(period) + noise * np.exp(0.3 * own)
    data = pd.DataFrame({"unit": unit, "period": period, "x": x, "w": w, "t": t, "y": y})
    return data[rng.random(len(data)) < twists.get("kept", 0.9)]


def crossed_study(rng, first=40, second=40, rows=2000, shared=1.0):
    """Rows whose treatment and outcome have shocks of size `shared` in two crossing groups."""
    a, b = rng.integers(first, size=rows), rng.integers(second, size=rows)
    x, own, noise = rng.normal(size=(3, rows))
    push, shock = shared * (rng.normal(size=(2, first))[:, a] + rng.normal(size=(2, second))[:, b])
    t = 1 * (0.5 * x + 0.7 * push + 1.5 * own > 0)
    return pd.DataFrame({"a": a, "b": b, "x": x, "t": t, "y": EFFECT * t + x + shock + noise})


def large_study(rng, rows=1_000_000, firms=10_000, years=100):
    """Rows in random firms and years, with one more covariate."""
    firm, year = rng.integers(firms, size=rows), rng.integers(years, size=rows)
    x, own, noise = rng.normal(size=(3, rows))
    level = rng.normal(size=firms)[firm] + rng.normal(size=years)[year]
    t = 0.5 * x + level + own
    y = EFFECT * t + x + level + noise
    return pd.DataFrame({"firm": firm, "year": year, "x": x, "t": t, "y": y})
