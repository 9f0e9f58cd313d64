"""Who benefits: the test's error rate, and the intervals' coverage.

python -m benchmarks.targeting [--draws 150] [--only even]
"""

import argparse
import warnings

import numpy as np
import pandas as pd

import causalgraph as cg
from tests.simulations.targeting import ESTIMAND, study, true_gain

# The shape of the effect, how the study is drawn, and the keywords of its estimate.
DESIGNS = {
    "even": ("even", {}, {}),
    "even, 300 rows": ("even", {"n": 300}, {}),
    "even, 0/1 outcome": ("even", {"binary": True}, {}),
    "even, 60 clusters": ("even", {"clusters": 60}, {"cluster": "site"}),
    "even, weights": ("even", {"weighted": True}, {"weights": "w"}),
    **{shape: (shape, {}, {}) for shape in ("weak", "line", "corner", "wave")},
}


def score(shape, design, keywords, draws):
    new = study(shape, 20_000, seed=10**6, binary=design.get("binary", False))
    cost, some, found = new.effect.mean(), new[:500], []
    for seed in range(draws):
        try:
            effect = cg.estimate(ESTIMAND, study(shape, seed=seed, **design), **keywords)
        except cg.OverlapError:
            continue
        result = cg.heterogeneity(effect)
        policy, predicted = result.policy(cost), result.predict(some)
        gain = true_gain(policy, new, cost)
        found.append(
            {
                "rejects": result.varies,
                "error": np.sqrt(np.mean((predicted.value - some.effect) ** 2)),
                "rows covered": some.effect.between(predicted.low, predicted.high).mean(),
                "policy covered": policy.ci[0] - 1e-9 <= gain <= policy.ci[1] + 1e-9,
                "gain": gain,
                "best gain": (new.effect - cost).clip(0).mean(),
            }
        )
    return {**pd.DataFrame(found).mean(), "refused": draws - len(found)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=150)
    parser.add_argument("--only", default="", help="the designs whose names hold this")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", cg.CausalGraphWarning)
    chosen = {name: each for name, each in DESIGNS.items() if arguments.only in name}
    scores = {name: score(*each, arguments.draws) for name, each in chosen.items()}
    print(pd.DataFrame(scores).T.round(3).to_string())
