"""Simulated studies of panels."""

import numpy as np
import pandas as pd

import causalgraph as cg

DESIGN = cg.Panel("unit", "time", "t", "y")
WITH_X = cg.Panel("unit", "time", "t", "y", ["x"])


def frame(y, start, effect, **by_unit):
    """Rows from period-by-unit outcomes without treatment. `effect` holds each row's own."""
    periods, units = y.shape
    on = np.arange(periods)[:, None] >= start
    columns = {"unit": np.arange(units), "time": np.arange(periods)[:, None], "t": on * 1}
    columns |= {"y": y + effect * on, "effect": effect * on, "start": start, **by_unit}
    return pd.DataFrame({name: np.broadcast_to(v, y.shape).ravel() for name, v in columns.items()})


def noise(rng, periods, units, heavy=False):
    """Noise of variance 1 that carries half of itself into the next period."""
    shocks = rng.standard_t(4, (periods, units)) / 2**0.5 if heavy else None
    values = rng.normal(size=(periods, units)) if shocks is None else shocks
    for period in range(1, periods):
        values[period] = 0.5 * values[period - 1] + 0.75**0.5 * values[period]
    return values


def parallel(
    seed, treated=100, untreated=100, periods=8, starts=(3, 4, 6), *,
    louder=1, heavy=False, covariate=0, gaps=0, sizes=None, drift=0,
):  # fmt: skip
    """Parallel trends, with an effect that grows. With `sizes`, the counts are of clusters.

    `louder` scales the treated units' noise, `covariate` lets x drive trends and treatment, `gaps`
    is the share of rows lost, and `drift` breaks the trends by so much in each period.
    """
    rng, count = np.random.default_rng(seed), treated + untreated
    start = np.append(np.resize(starts, treated), np.full(untreated, periods))
    cluster = np.arange(count).repeat(np.resize(sizes or 1, count))
    y = noise(rng, periods, len(cluster), heavy)
    if sizes:
        y += 0.4 * noise(rng, periods, count)[:, cluster]
    start, clock = start[cluster], np.arange(periods)[:, None]
    is_treated = start < periods
    x = rng.normal(size=len(start)) + 0.6 * is_treated
    y = y * np.where(is_treated, louder, 1) + 3 * rng.normal(size=len(start)) + np.sin(clock)
    y += clock * (covariate * x + drift * is_treated)
    data = frame(y, start, 1 + 0.2 * (clock - start), x=x, cluster=cluster)
    return data[rng.random(len(data)) >= gaps]


def surveys(seed, treated=15, untreated=15, starts=(3, 4), rows=(10, 80), shock=0.2, covariate=0):
    """Repeated cross-sections of groups of different sizes over six periods; an effect of 1.

    `shock` moves a whole group in a period. With `covariate`, x drives trends, and the treated
    groups' x is higher and rises.
    """
    rng, count = np.random.default_rng(seed), treated + untreated
    start = np.append(np.resize(starts, treated), np.full(untreated, 6))
    sizes = 1 + rng.poisson(np.exp(rng.uniform(*np.log(rows), count)), (6, count))
    time, unit = np.divmod(np.arange(sizes.size).repeat(sizes.ravel()), count)
    t, x = (
        1 * (time >= start[unit]),
        rng.normal(size=len(unit)) + (unit < treated) * (5 + time) / 10,
    )
    y = 3 * rng.normal(size=count)[unit] + np.sin(time) + shock * noise(rng, 6, count)[time, unit]
    y += t + covariate * x * (1 + time) + rng.normal(size=len(unit))
    return pd.DataFrame({"unit": unit, "time": time, "t": t, "y": y, "x": x, "effect": 1.0 * t})


def factors(
    seed, treated=1, donors=30, before=20, after=8, *,
    stagger=0, heavy=False, louder=1, growth=0, flaw=None,
):  # fmt: skip
    """Units that load on two common trends, the treated drawn as the donors are.

    The effect starts at 3 and rises by `growth`, and `louder` scales the treated units' noise.
    """
    rng, periods, units = np.random.default_rng(seed), before + after, treated + donors
    trends = np.column_stack([np.ones(periods), rng.normal(0, 0.5, (periods, 2)).cumsum(axis=0)])
    loads = rng.uniform(0, 2, (3, units))
    scale = np.where(np.arange(units) < treated, louder, 1)
    y = trends @ loads + scale * noise(rng, periods, units, heavy)
    start = np.append(before + stagger * np.arange(treated), np.full(donors, periods))
    if flaw == "own trend":
        y[:, :treated] += 0.8 * np.arange(periods)[:, None]
    if flaw == "anticipation":
        y[before - 5 :, :treated] += 4
    if flaw == "shocked donor":
        y[:, -1] = y[:, 0] + 0.5 * rng.normal(size=periods) + 12 * (np.arange(periods) >= before)
    return frame(y, start, 3.0 + growth * (np.arange(periods)[:, None] - start))


def truth(data):
    """The mean effect in the treated rows that have an untreated unit beside them."""
    compared = data.time <= data.time[data.t == 0].max()
    return data.effect[compared & (data.t == 1)].mean()


SYNTHETIC = (cg.SyntheticControl(), cg.SyntheticDiD())
