"""Simulated follow-up studies. The truth comes from both potential event times of many rows."""

from functools import cache

import numpy as np
import pandas as pd

import causalgraph as cg
from tests.simulations.studies import expit

HORIZON = 3.0
ESTIMAND = cg.identify(cg.Graph("{x z g} -> {t status}; t -> status"), "t", "status")
KEYWORDS = {"duration": "years", "horizon": HORIZON, "event": 1, "censored": 0}


def weibull(rng, rate, shape=1.0):
    """Times whose cumulative hazard is `rate * time**shape`."""
    return (rng.exponential(size=len(rate)) / rate) ** (1 / shape)


# Each design gives the chance of treatment, the event's time under either arm, the time of a
# competing event, and that of censoring under either arm.
def linear(rng, x, z, g):
    rate = 0.15 * np.exp(0.5 * x + 0.4 * g)
    times = [weibull(rng, rate), weibull(rng, 0.6 * rate)]
    return expit(0.6 * x - 0.4 * z), times, np.inf, [rng.uniform(0, 8, len(x))] * 2


def nonlinear(rng, x, z, g):
    """Confounding that bends, and censoring that goes with the same risk."""
    bend = np.minimum(x**2, 4) - 1 + 0.8 * (z > 0.5) * g
    rate = 0.15 * np.exp(0.5 * bend + 0.3 * z)
    times = [weibull(rng, rate, 1.3), weibull(rng, 0.6 * rate, 1.3)]
    censored = weibull(rng, 0.15 * np.exp(0.35 * bend))
    return expit(0.6 * bend - 0.3), times, np.inf, [censored] * 2


def crossing(rng, x, z, g):
    """Early harm and late benefit, with censoring that depends on the arm and the covariates."""
    rate = np.exp(0.7 * x - 0.5 * np.abs(z))
    times = [weibull(rng, 0.08 * rate, 2.2), weibull(rng, 0.35 * rate, 0.5)]
    censored = [weibull(rng, 0.12 * np.exp(0.6 * x)), weibull(rng, 0.2 * np.exp(0.4 * x + 0.3 * g))]
    return expit(0.7 * x + 0.5 * np.abs(z) - 0.4), times, np.inf, censored


def competing(rng, x, z, g):
    rate = 0.1 * np.exp(0.6 * np.sin(2 * x) + 0.5 * z)
    times = [weibull(rng, rate), weibull(rng, 1.6 * rate, 0.8)]
    other = weibull(rng, 0.08 * np.exp(0.7 * x + 0.4 * g), 1.4)
    censored = weibull(rng, 0.15 * np.exp(0.6 * z))
    return expit(0.8 * np.sin(2 * x) + 0.5 * z), times, other, [censored] * 2


def visits(rng, x, z, g):
    """Yearly visits, so that nearly all times tie, and heavy dropout among those at most risk."""
    rate = 0.2 * np.exp(0.7 * x + 0.3 * x * g)
    times = [np.ceil(weibull(rng, rate)), np.ceil(weibull(rng, 0.7 * rate))]
    censored = np.ceil(weibull(rng, 0.25 * np.exp(0.7 * np.tanh(x) + 0.3 * z)))
    return expit(0.7 * x - 0.8), times, np.inf, [censored] * 2


def rare(rng, x, z, g):
    rate = 0.01 * np.exp(0.8 * x)
    censored = weibull(rng, 0.15 * np.exp(0.5 * x))
    return (
        expit(0.6 * x - 1),
        [weibull(rng, rate), weibull(rng, 1.5 * rate)],
        np.inf,
        [censored] * 2,
    )


DESIGNS = {each.__name__: each for each in (linear, nonlinear, crossing, competing, visits, rare)}


def _draw(design, rows, seed):
    rng = np.random.default_rng(seed)
    (x, z), g = rng.normal(size=(2, rows)), rng.integers(2, size=rows)
    chance, times, other, censored = DESIGNS[design](rng, x, z, g)
    frame = pd.DataFrame({"x": x, "z": z, "g": g, "t": 1 * (rng.random(rows) < chance)})
    return frame, np.array(times), other, censored


def study(design, rows, seed=0):
    """A frame whose `status` is 0 for censored, 1 for the event and 2 for a competing one."""
    frame, times, other, censored = _draw(design, rows, seed)
    event, censored = np.choose(frame.t, times), np.choose(frame.t, censored)
    years = np.minimum(np.minimum(event, other), censored)
    return frame.assign(years=years, status=np.select([years == event, years == other], [1, 2]))


@cache
def truth(design, rows=2_000_000):
    """The effect on everyone by scale, had nobody been censored before the horizon."""
    _, times, other, _ = _draw(design, rows, 10**6)
    has_event = (times <= other) & (times <= HORIZON)
    risks, lost = has_event.mean(axis=1), (has_event * (HORIZON - times)).mean(axis=1)
    # Cox's score is summed over a fine grid, on which whole years tie as they do in the data.
    slots = np.ceil(np.minimum(times, other) * 200).clip(max=200 * HORIZON + 1).astype(int)
    events = np.array([np.bincount(s, e, 602) for s, e in zip(slots, has_event, strict=True)])
    at_risk = np.array([np.bincount(s, minlength=602)[::-1].cumsum()[::-1] for s in slots])
    ratio = 1.0
    for _ in range(60):
        share = ratio * at_risk[1] / (at_risk[0] + ratio * at_risk[1])
        ratio *= events[1].sum() / (events.sum(axis=0) @ share)
    effects = risks[1] - risks[0], risks[1] / risks[0], lost[0] - lost[1], ratio
    return dict(zip(("difference", "ratio", "rmst", "hazard_ratio"), effects, strict=True))
