"""How often each method's 95% interval covers the truth, and its standard error over the spread.

python -m benchmarks.coverage [--runs 1000] [--only TEXT] [--methods NAME ...]
"""

import argparse
import warnings
from functools import partial

import numpy as np

import causalgraph as cg
from tests.simulations.studies import SIMULATED, estimand_for, kang_schafer, simulated
from tests.simulations.untuned import UNTUNED

METHODS = {
    "doubly_robust": cg.DoublyRobust,
    "weighting": cg.Weighting,
    "regression": cg.Regression,
    "stratification": cg.Stratification,
    "entropy_balancing": cg.EntropyBalancing,
    "conditioning": cg.Conditioning,
    "matching": cg.Matching,
    "score_matching": partial(cg.Matching, "propensity"),
}
CLUSTERED = {"cluster": "cluster"}
# Each: the rows, the study, and the keywords of `estimate`.
SCENARIOS = {
    "straight, 2,000": (2000, simulated, {}),
    "straight, 2,000, on the treated": (2000, simulated, {"target": "att"}),
    "straight, 300": (300, simulated, {}),
    "bent, 300": (300, partial(simulated, bent=True), {}),
    "bent, 2,000": (2000, partial(simulated, bent=True), {}),
    "bent, 2,000, on the treated": (2000, partial(simulated, bent=True), {"target": "att"}),
    "bent, 10,000": (10_000, partial(simulated, bent=True), {}),
    "10 clusters": (1000, partial(simulated, clusters=10), CLUSTERED),
    "12 clusters, 5 treated whole": (
        1000,
        partial(simulated, clusters=12, by_cluster=True),
        CLUSTERED,
    ),
    "2% outcome, 1,000": (1000, partial(simulated, risk=0.02), {}),
    "3% treated, 2,000": (2000, partial(simulated, treated=0.025), {}),
    "3% treated, 2,000, on the treated": (
        2000,
        partial(simulated, treated=0.025),
        {"target": "att"},
    ),
    "Kang and Schafer, 1,000": (1000, kang_schafer, {}),
    **{f"untuned: {name}": scenario for name, scenario in UNTUNED.items()},
}


def measure(method, rows, study, keywords, runs):
    """The coverage, the mean standard error over the spread, bias over the spread, and refusals."""
    if isinstance(method, cg.Conditioning):  # it needs cells, so its covariates are coarse
        if getattr(study, "func", study) is not simulated:
            return None
        study = partial(study, discrete=True)
    population = study(1_000_000, 10**6)
    untuned = [name for name in population if name.startswith("x")]
    estimand = estimand_for(untuned) if untuned else SIMULATED
    on_treated = keywords.get("target") == "att"
    truth = population["effect"][(population["t"] == 1) | (not on_treated)].mean()
    found = []
    for seed in range(runs):
        try:
            effect = cg.estimate(estimand, study(rows, seed), method, **keywords)
        except cg.CausalGraphError:
            continue
        found.append((effect.value, effect.se, effect.ci[0] <= truth <= effect.ci[1]))
    if len(found) < runs / 2:
        return None
    values, errors, covered = np.array(found).T
    spread = values.std()
    return (
        covered.mean(),
        errors.mean() / spread,
        (values.mean() - truth) / spread,
        runs - len(found),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--only", nargs="+", default=[""])
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS))
    parser.add_argument("--bias", action="store_true", help="also show bias over the spread")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", cg.CausalGraphWarning)
    print("| study, rows |", " | ".join(arguments.methods), "|")
    print("|---" * (len(arguments.methods) + 1) + "|")
    for name, scenario in SCENARIOS.items():
        if not any(text in name for text in arguments.only):
            continue
        cells = []
        for method in arguments.methods:
            if (found := measure(METHODS[method](), *scenario, arguments.runs)) is None:
                cells.append("refused")
                continue
            covered, ratio, bias, refused = found
            extra = f" {bias:+.2f}" * arguments.bias + f", {refused} refused" * bool(refused)
            cells.append(f"{100 * covered:.1f} ({ratio:.2f}){extra}")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
