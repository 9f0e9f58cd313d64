"""Simulated studies of instruments and of the front door."""

import numpy as np
import pandas as pd

import causalgraph as cg

EFFECT = 1.0
ONE_SD = 0.34134475  # the chance that a standard normal lies between 0 and 1


def instrument_study(rng, rows=1000, strength=100, count=1, rho=0.8, clusters=0, **twists):
    """A study whose first stage has an F of about `strength` + 1, and its estimand.

    `uneven` makes the noise grow with the first instrument, `rare` makes that a rare 0/1 column,
    `leak` gives it a direct effect, and `covariates` adds that many.
    """
    group = rng.integers(clusters or 1, size=rows)
    z = rng.normal(size=(count, clusters))[:, group] if clusters else rng.normal(size=(count, rows))
    if share := twists.get("rare"):
        z[0] = ((np.arange(rows) < share * rows) - share) / np.sqrt(share * (1 - share))
    noise, size = rng.normal(size=(2, rows)), rows
    if clusters:
        noise = np.sqrt(0.7) * noise + np.sqrt(0.3) * rng.normal(size=(2, clusters))[:, group]
        size = rows / (0.7 + 0.3 * rows / clusters)
    x = rng.normal(size=(twists.get("covariates", 1), rows))
    u = rho * noise[0] + np.sqrt(1 - rho**2) * noise[1]
    u *= np.sqrt(0.2 + z[0] ** 2) if twists.get("uneven") else 1
    t = np.sqrt(strength / size) * z.sum(axis=0) + x[0] + noise[0]
    y = EFFECT * t + x.sum(axis=0) + u + twists.get("leak", 0) * z[0]
    zs = {f"z{i}": each + 0.3 * x[0] for i, each in enumerate(z)}
    xs = {f"x{i}": each for i, each in enumerate(x)}
    z_names, x_names = " ".join(zs), " ".join(xs)
    graph = cg.Graph(f"{{{x_names}}} -> {{{z_names} t y}}; {{{z_names}}} -> t -> y; t <-> y")
    return pd.DataFrame({"t": t, "y": y, "g": group, **zs, **xs}), cg.identify(graph, "t", "y")


def frontdoor_study(rng, kind, rows=2000):
    """A study with a hidden cause, its estimand, and the true effect in those rows' population."""
    hidden, c, noise, other = rng.normal(size=(4, rows))
    group = rng.integers(30, size=rows)
    if kind == "30 clusters":
        noise = 0.8 * noise + 0.6 * rng.normal(size=30)[group]
        hidden = 0.8 * hidden + 0.6 * rng.normal(size=30)[group]
    c = c * (kind == "number, bent covariate")
    t = hidden + 0.5 * c + rng.logistic(size=rows)
    t = t / 2 if kind == "dose" else 1.0 * (t > 0)
    m, edges = t + noise, ""
    if kind == "three levels":
        m = np.digitize(m, [0, 1])
        mean, truth = np.array([0, 2, 1])[m] * (1 + hidden), ONE_SD
        m = np.array(["low", "mid", "high"])[m]
    elif kind == "number, bent covariate":
        m = m + np.sin(2 * c)
        mean, truth, edges = m + c**2, 1.0, "c -> {t m y}"
    elif kind == "number, squared":
        mean, truth = m**2, 1.0
    elif kind == "two mediators":
        other = 1.0 * (other + t > 1)
        mean, truth, edges = m + 2 * other, 1 + 2 * ONE_SD, "t -> m2 -> y"
    elif kind == "0/1 outcome":
        mean, truth = m - 0.5, 0.22717  # 2 Phi(0.5 / sqrt(3)) - 1
    else:
        mean, truth = m * (1 + hidden / 2), 1.0
    y = mean + hidden + rng.normal(size=rows)
    y = 1.0 * (y > 0) if kind == "0/1 outcome" else y
    data = pd.DataFrame({"t": t, "m": m, "m2": other, "c": c, "y": y, "g": group})
    return data, cg.identify(cg.Graph(f"t -> m -> y; t <-> y; {edges}"), "t", "y"), truth


def conditional_study(rng, bend, rows=2000):
    """An instrument that is valid given x and w. It and the outcome both follow bend(x, w)."""
    x, w, hidden, own, noise = rng.normal(size=(5, rows))
    z = 0.5 * x + bend(x, w) + rng.normal(size=rows)
    t = 0.4 * z + hidden + own
    y = EFFECT * t + x + w + bend(x, w) + hidden + noise
    graph = cg.Graph("{x w} -> {z y}; z -> t -> y; t <-> y")
    return pd.DataFrame({"x": x, "w": w, "z": z, "t": t, "y": y}), cg.identify(graph, "t", "y")


def offer_study(rng, rows=2000, uptake=1.0, one_sided=False, clusters=0):
    """A 0/1 offer that follows bent covariates, with an effect that varies with them.

    It returns the data, the estimand and the effect on the compliers among these rows' population.
    """

    def people(rng, count):
        x, w, keen = rng.normal(size=(3, count))
        always = np.zeros(count, bool) if one_sided else keen + 0.3 * w > 1.2
        complies = ~always & (keen + 0.5 * x > -0.3) & (rng.random(count) < uptake)
        return x, w, keen, always, complies, 1 + x + 0.5 * keen

    *_, complies, gain = people(rng, 50_000)
    truth = gain[complies].mean()
    x, w, keen, always, complies, gain = people(rng, rows)
    z = np.abs(x).clip(max=2) + 0.5 * (w > 0) - 1 > rng.logistic(size=rows)
    t, group = always | (z & complies), rng.integers(clusters or 1, size=rows)
    shock = rng.normal(size=clusters)[group] * (0.5 + 0.3 * z) if clusters else 0
    y = gain * t + 2 * np.abs(x) + x * w + keen + shock + rng.normal(size=rows)
    data = pd.DataFrame({"x": x, "w": w, "z": 1 * z, "t": 1 * t, "y": y, "g": group})
    graph = cg.Graph("{x w} -> {z t y}; z -> t -> y; t <-> y")
    return data, cg.identify(graph, "t", "y"), truth
