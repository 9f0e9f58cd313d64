"""Time each adjusting method and option, and inputs of awkward shapes, in CPU seconds.

python -m benchmarks.features [--only TEXT]
"""

import argparse
import warnings
from functools import partial

import numpy as np
from sklearn.linear_model import LogisticRegression

import causalgraph as cg
from benchmarks.timing import seconds
from tests.simulations.studies import estimand_for, standard

LOGIT = cg.Logit()


def estimating(method=None, **keywords):
    return lambda estimand, data: partial(cg.estimate, estimand, data, method, **keywords)


def after_estimating(job):
    return lambda estimand, data: partial(job, cg.estimate(estimand, data))


def changed(change, job=estimating()):  # noqa: B008
    return lambda estimand, data: job(estimand, change(data))


def cells(estimand, data):
    return partial(cg.estimate, estimand_for(["x3", "x7", "x11"]), data, cg.Conditioning())


FEATURES = {
    "`DoublyRobust()`, the default": estimating(),
    "`Weighting()`": estimating("weighting"),
    "`Regression()`": estimating("regression"),
    "`Stratification()`": estimating("stratification"),
    '`Stratification("adaptive")`': estimating(cg.Stratification("adaptive")),
    "`EntropyBalancing()`": estimating("entropy_balancing"),
    "`Conditioning()`, three columns": cells,
    '`Weighting(Logit(), trim="optimal")`': estimating(cg.Weighting(LOGIT, "optimal")),
    "`Weighting(Stepwise())`": estimating(cg.Weighting(cg.Stepwise())),
    "`Weighting(LogisticRegression())`": estimating(cg.Weighting(LogisticRegression())),
    "default, weights and clusters of 10": estimating(weights="w", cluster="cluster"),
    "default, `by=` two groups": estimating(by="x3"),
    'default, `missing="weight"`': changed(
        lambda d: d.assign(y=d["y"].mask(d.index % 10 == 0)), estimating(missing="weight")
    ),
    "default, 0/1 outcome as a ratio": changed(
        lambda d: d.assign(y=d["y"] > 2), estimating(scale="ratio")
    ),
    "default, heavy ties": changed(lambda d: d.round()),
    "default, a category of 500 levels": changed(
        lambda d: d.assign(x0=(d.index % 500).astype(str)), estimating(target="att")
    ),
    "default, 1% treated": lambda _, data: estimating(target="att")(*standard(len(data), 12, 0.01)),
    "default, 100 covariates": lambda _, data: estimating()(*standard(len(data), 100)),
    "`.balance()` and `.overlap()`": after_estimating(lambda e: (e.balance(), e.overlap())),
    "`refute`, the default suite": after_estimating(cg.refute),
    "`sensitivity`": after_estimating(cg.sensitivity),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="")
    only = parser.parse_args().only
    warnings.simplefilter("ignore", cg.CausalGraphWarning)
    studies = []
    for rows in (200, 10_000, 1_000_000):
        estimand, data = standard(rows, seed=3)
        studies.append((estimand, data.assign(w=1 + data.index % 3, cluster=np.arange(rows) // 10)))
    print("| job | 200 rows | 10,000 | 1,000,000 |\n|---|---|---|---|")
    for name, job in FEATURES.items():
        if only not in name:
            continue
        times = []
        for study in studies:
            try:
                times.append(f"{seconds(job(*study), 0.5):.2g}")
            except cg.CausalGraphError:
                times.append("refused")
        print(f"| {name} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
