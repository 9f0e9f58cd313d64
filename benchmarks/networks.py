"""Bias, coverage and false alarms on networks.

python -m benchmarks.networks [coverage | check] [studies] [units]
"""

import sys
import warnings

import numpy as np

import causalgraph as cg
from causalgraph.refutation.check import Trial
from tests.simulations.networks import DIRECT, ESTIMAND, SPILLOVER, study

DESIGNS = {
    "hubs, independent noise": ("hubs", {"shared": 0}),
    "hubs": ("hubs", {}),
    "preferential attachment": ("attachment", {}),
    "homophily": ("homophily", {}),
    "hubs and homophily": ("hubs homophily", {}),
    "hubs and homophily, exposure=0.3": ("hubs homophily", {"exposure": 0.3, "degree": 10}),
    "households of 5": ("households", {}),
}


def coverage(studies=400, n=2000, designs=DESIGNS, method=None):
    print("| network | effect | bias | spread | mean se | coverage | units used |")
    print("|---|---|---|---|---|---|---|")
    for name, (kind, options) in designs.items():
        found = {"direct": [], "spillover": []}
        for seed in range(studies):
            data, ties = study(kind, n, seed, **options)
            network = cg.Network(ESTIMAND, ties, "id", options.get("exposure", "any"))
            effect = cg.estimate(network, data, method)
            for part, e, truth in zip(
                found.values(), (effect, effect.spillover), (DIRECT, SPILLOVER), strict=True
            ):
                part.append((e.value - truth, e.se, e.ci[0] <= truth <= e.ci[1], e.n / n))
        for part, rows in found.items():
            bias, se, covered, used = np.mean(rows, axis=0)
            figures = f"{bias:+.3f} | {np.std(rows, axis=0)[0]:.3f} | {se:.3f} | {covered:.1%}"
            print(f"| {name} | {part} | {figures} | {used:.0%} |", flush=True)


def check(studies=150, n=2000, designs=DESIGNS):
    print("| network | fails with no spillover | fails with a spillover of 0.4 |\n|---|---|---|")
    for name, (kind, options) in designs.items():
        failed = {0: 0, 0.4: 0}
        for spillover in failed:
            for seed in range(studies):
                data, ties = study(kind, n, seed, spillover=spillover, **options)
                effect = cg.estimate(ESTIMAND, data, cg.Regression(cg.Linear()))
                verdict = cg.checks.Interference(ties, "id").run(effect, Trial(0, 0.05))
                failed[spillover] += (verdict.status == "failed") / studies
        print(f"| {name} | {failed[0]:.1%} | {failed[0.4]:.1%} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", cg.CausalGraphWarning)
    jobs = {"coverage": coverage, "check": check}
    for job in sys.argv[1:2] or jobs:
        jobs[job](*map(int, sys.argv[2:]))
