"""How often the checks fail sound and flawed studies.

python -m benchmarks.refutation [--runs 100] [--only TEXT ...]
"""

import argparse
import warnings
from collections import Counter

import causalgraph as cg
from tests.simulations.refutation import CLASSIC, ESTIMAND, study


def case(*traits, rows=2000, method=None, share=0.5, **keywords):
    """A kind of study; it gets a `share` of the runs."""
    return traits, rows, method, keywords, share


SOUND = {
    "straight": case(share=1),
    "bent relations": case("bent", share=1),
    "a step of three standard deviations": case("steps", share=1),
    "uneven noise": case("uneven", "bent", share=1),
    "0/1 outcome, as a ratio": case("binary", scale="ratio", share=1),
    "category columns": case("categories", share=1),
    "40 clusters": case("clusters", cluster="cluster", share=1),
    "40 clusters, treated whole": case("clusters", "whole clusters", cluster="cluster", share=1),
    "sampling weights, on the treated": case(weights="weight", target="att", share=1),
    "300 rows": case(rows=300, share=1),
    "300 rows, bent, 0/1 outcome": case("bent", "binary", rows=300, share=1),
    "300 rows, a step of six in a corner": case("corner", rows=300, share=1),
    "a side outcome that shares the outcome's noise": case("correlated outcomes", share=1),
    "100,000 rows, bent": case("bent", rows=100_000, share=0.2),
    "poor overlap, trimmed": case("poor overlap", method=cg.DoublyRobust(trim=0.1)),
    "a dose": case("dose"),
    "`Weighting()`, bent": case("bent", method=cg.Weighting()),
    "`Weighting(Logit())`": case(method=cg.Weighting(cg.Logit())),
    "`Regression()`, bent": case("bent", method=cg.Regression()),
    "`Regression(Linear())`": case(method=cg.Regression(cg.Linear())),
    "`Stratification()`": case(method=cg.Stratification()),
    "`EntropyBalancing()`": case(method=cg.EntropyBalancing()),
    "`Conditioning()`": case("categories", method=cg.Conditioning()),
    "`Matching()`": case(method=cg.Matching()),
    '`Matching("propensity")`': case(method=cg.Matching("propensity")),
}
FLAWED = {
    "a hidden confounder that moves a side outcome": case("hidden", "side"),
    "the same in 600 rows": case("hidden", "side", rows=600),
    "a missing edge": case("missing edge"),
    "`Regression(Linear())` on bent confounding": case("bent", method=cg.Regression(cg.Linear())),
    "`Weighting(Logit())` on bent confounding": case("bent", method=cg.Weighting(cg.Logit())),
    "poor overlap": case("poor overlap"),
    "a hidden confounder that moves nothing else": case("hidden"),
}


def measure(traits, rows, method, keywords, runs):
    """How many studies failed the suite, the classic three and each check, or were refused."""
    counts = Counter()
    for seed in range(runs):
        try:
            effect = cg.estimate(ESTIMAND, study(rows, seed, *traits), method, **keywords)
        except cg.OverlapError:
            counts.update(["suite", "refused"])
            continue
        failed = cg.refute(effect, seed=seed).having("failed")
        counts.update([*failed, *["suite"] * bool(failed)])
        counts["classic"] += any(name in failed for name in CLASSIC)
    return counts


def rates(title, cases, runs, only):
    print(f"\n| {title} | studies | default suite | classic three | failed by |")
    print("|---|--:|--:|--:|---|")
    for name, (*scenario, share) in cases.items():
        if any(text in name for text in only):
            counts = measure(*scenario, count := max(round(runs * share), 1))
            shares = [f"{counts.pop(key, 0) / count:.0%}" for key in ("suite", "classic")]
            causes = ", ".join(f"{check} {times}" for check, times in counts.most_common())
            print(f"| {name} | {count} |", " | ".join(shares), f"| {causes} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--only", nargs="+", default=[""])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", cg.CausalGraphWarning)
    rates("sound study", SOUND, arguments.runs, arguments.only)
    rates("flawed study", FLAWED, arguments.runs, arguments.only)


if __name__ == "__main__":
    main()
