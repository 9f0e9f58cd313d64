"""Coverage of the partially linear model, and of two-way clustering.

python -m benchmarks.fixed_effects [coverage] [two_way]
"""

import numpy as np

import causalgraph as cg
from benchmarks.tables import covered, main, table
from tests.simulations.fixed_effects import (
    EFFECT,
    crossed_study,
    estimand,
    panel_study,
)

LINEAR = cg.PartiallyLinear(cg.Linear(), cg.Linear())


def _summary(found):
    values, errors = np.array([(each.value, each.se) for each in found]).T
    return (
        f"{len(found):,}",
        f"{(values.mean() - EFFECT) / values.std():.2f}",
        f"{errors.mean() / values.std():.2f}",
        covered([each.ci for each in found], EFFECT),
    )


_COLUMNS = ["studies", "bias / spread", "se / spread", "coverage"]


def coverage(draws=400):
    """Coverage with unit and period fixed effects, clustered by unit unless the noise is not."""
    straight = {
        "200 units": {},
        "two periods, many singletons, no clusters": {"periods": 2, "kept": 0.7, "lag": 0},
        "12 units": {"units": 12, "periods": 20},
        "4 of 50 units treated": {"units": 50, "periods": 10, "treated": 4},
    }
    bent = {
        "straight covariates": {},
        "a square and a product": {"bend": lambda x, w: x**2 + x * w},
        "a wave and a step, 0/1 treatment": {
            "bend": lambda x, w: np.sin(2 * x) + (w > 0.5),
            "binary": True,
        },
        "a kink, three periods": {"bend": lambda x, w: 2 * abs(x), "periods": 3, "units": 400},
        "a square, 20 units": {"bend": lambda x, w: x**2, "units": 20, "periods": 30},
    }

    def row(name, design, method, count):
        rng, asked = np.random.default_rng(1), estimand("unit period x w")
        options = {
            "categorical": ["unit", "period"],
            "cluster": None if "lag" in design else "unit",
        }
        studies = (panel_study(rng, **design) for _ in range(count))
        found = [cg.estimate(asked, data, method, **options) for data in studies]
        return type(method.outcome).__name__, name, *_summary(found)

    cases = [(*each, LINEAR, draws) for each in straight.items()]
    cases += [(*each, cg.PartiallyLinear(), draws) for each in bent.items()]
    table(["models", "design", *_COLUMNS], (row(*each) for each in cases))


def two_way(draws=300):
    """Coverage with shocks in two crossing groups."""
    designs = {
        "40 by 40": {},
        "100 by 10": {"first": 100, "second": 10},
        "15 by 15, no shocks": {"first": 15, "second": 15, "shared": 0},
    }
    methods = {"PartiallyLinear, Linear": LINEAR, "DoublyRobust": cg.DoublyRobust()}

    def row(name, design):
        rng, asked = np.random.default_rng(2), estimand("x")
        studies = (crossed_study(rng, **designs[design]) for _ in range(draws))
        found = [cg.estimate(asked, data, methods[name], cluster=["a", "b"]) for data in studies]
        return name, design, *_summary(found)

    table(["method", "clusters", *_COLUMNS], (row(m, d) for m in methods for d in designs))


if __name__ == "__main__":
    main(coverage, two_way)
