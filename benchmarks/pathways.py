"""Bias and coverage of mediation, plans and a general formula.

python -m benchmarks.pathways [mediation | plans | general] [studies] [rows]
"""

import sys
import warnings

import numpy as np

import causalgraph as cg
from tests.simulations import pathways as studies


def generator(seed, design):
    return np.random.default_rng([seed, *design.encode()])


def row(name, effects, truth):
    errors = np.array([effect.value - truth for effect in effects])
    covered = np.mean([effect.ci[0] <= truth <= effect.ci[1] for effect in effects])
    se, spread = np.sqrt(np.mean([effect.se**2 for effect in effects])), errors.std()
    print(f"| {name} | {errors.mean() / spread:.2f} | {se / spread:.2f} | {covered:.1%} |")


def mediation(count=400, rows=2000, kinds=studies.MEDIATIONS):
    for kind in kinds:
        found = {"direct": [], "indirect": [], "proportion": []}
        for seed in range(count):
            data, estimand, truth = studies.mediation_study(generator(seed, kind), kind, rows)
            effect = cg.estimate(estimand, data)
            for name, each in found.items():
                each.append(getattr(effect, name).inference)
        for name, each in found.items():
            row(f"{kind} | {name}", each, truth[name])


def plans(count=400, rows=2000, designs=((1, False), (1, True), ("rule", True))):
    for plan, dropout in designs:
        found, treated = [], studies.RULE if plan == "rule" else plan
        for seed in range(count):
            rng = generator(seed, f"{plan}{dropout}")
            data, design = studies.longitudinal_study(rng, rows, dropout=dropout)
            found.append(cg.estimate(design, data, treated=treated).inference)
        name = f"{'the rule' if plan == 'rule' else 'always'}{', with dropout' * dropout}"
        row(name, found, studies.plan_mean(plan) - studies.plan_mean(0))


def general(count=1000, rows=2000):
    drawn = [studies.napkin_study(np.random.default_rng(seed), rows) for seed in range(count)]
    row("napkin", [cg.estimate(estimand, data) for data, estimand, _ in drawn], drawn[0][2])


if __name__ == "__main__":
    warnings.simplefilter("ignore", cg.CausalGraphWarning)
    jobs = {each.__name__: each for each in (mediation, plans, general)}
    for job in sys.argv[1:2] or jobs:
        jobs[job](*map(int, sys.argv[2:]))
