"""Bias and calibration of structural models.

python -m benchmarks.structural [studies] [rows]
"""

import sys

import numpy as np

import causalgraph as cg
from tests.simulations.structural import TRUE

EFFECT = 2.0  # of t on y: 1 directly, and 1 through m


def effects(model, rows):
    treated, control = (model.sample(rows, {"t": t}) for t in (1, 0))
    return [(treated[node] - control[node]).mean() for node in "yc"]


def accuracy(studies=400, rows=1000):
    truth, found, covered, errors = effects(TRUE, 2_000_000), [], [], []
    for seed in range(int(studies)):
        data, treated = (TRUE.sample(int(rows), do, seed) for do in (None, {"t": 1}))
        model = cg.StructuralModel.fit(TRUE.graph, data)
        found.append(effects(model, 20_000))
        low, high = model.sample(20_000, {"t": 1})["y"].quantile([0.025, 0.975])
        fresh = TRUE.sample(int(rows), {"t": 1}, seed + 10**6)["y"]
        effect = cg.estimate(cg.identify(TRUE.graph, "t", "y"), data)
        covered.append([fresh.between(low, high).mean(), effect.ci[0] <= EFFECT <= effect.ci[1]])
        error = (model.counterfactual(data, {"t": 1})["y"] - treated["y"])[data["t"] == 0]
        errors.append([error.mean(), (error**2).mean()])
    print("| quantity | truth | found |\n|---|---|---|")
    for node, true, values in zip("yc", truth, np.transpose(found), strict=True):
        error = values.std() / len(values) ** 0.5
        print(f"| fitted effect of t on {node} | {true:.3f} | {values.mean():.3f} ± {error:.3f} |")
    (bias, square), (held, interval) = np.mean(errors, axis=0), np.mean(covered, axis=0)
    print(f"| mean error of an untreated row's counterfactual y | 0 | {bias:.3f} |")
    print(f"| its root mean square | 0 | {square**0.5:.3f} |")
    print(f"| true y under do(t = 1) in the fitted model's 95% range | 95% | {held:.1%} |")
    print(f"| coverage of cg.estimate on the simulated studies | 95% | {interval:.1%} |")


if __name__ == "__main__":
    accuracy(*sys.argv[1:])
