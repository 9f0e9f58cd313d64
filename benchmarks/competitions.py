"""The default estimate on studies that others designed.

python -m benchmarks.competitions [FOLDER] [--every N] [--first N] [--runs 1000] [--model NAME]
    [--rows]

A folder holds `covariates.parquet`, which all its studies share, and `studies.parquet`. That has a
row for each study and covariate row, in order, with the columns `study`, `z` (the treatment), `y`
and `effect` (the row's true effect). The ACIC 2016 competition has this form. Without a folder, the
studies are drawn from Kang and Schafer's (2007) design.
"""

import argparse
import warnings
from pathlib import Path

import pandas as pd

import causalgraph as cg
from tests.simulations.studies import estimand_for, kang_schafer

MODELS = {"auto": cg.Auto(), "spline": cg.Spline()}


def from_folder(folder, first, every):
    """Each study's covariate names, and its rows with the columns t, y and effect."""
    covariates = pd.read_parquet(folder / "covariates.parquet").add_prefix("covariate ")
    studies = pd.read_parquet(folder / "studies.parquet").rename(columns={"z": "t"})
    for label in sorted(studies["study"].unique())[first::every]:
        rows = studies.loc[studies["study"] == label, ["t", "y", "effect"]]
        yield list(covariates), covariates.join(rows.set_axis(covariates.index))


def from_kang_schafer(runs):
    return ((["a", "b", "c", "flag"], kang_schafer(1000, seed)) for seed in range(runs))


def measure(names, data, method, target):
    """One estimate against the mean true effect of its target, in SDs of the outcome."""
    truth = data["effect"][(data["t"] == 1) | (target == "ate")].mean()
    estimand, spread = estimand_for(names), data["y"].std()
    try:
        effect = cg.estimate(estimand, data, method, target=target)
    except cg.OverlapError:
        return {"refused": 1}
    low, high = effect.ci
    return {
        "refused": 0,
        "error": abs(effect.value - truth) / spread,
        "covers": float(low <= truth <= high),
        "width": (high - low) / spread,
    }


def report(studies, method, target):
    found = pd.DataFrame([measure(*study, method, target) for study in studies])
    found = found.reindex(columns=["refused", "error", "covers", "width"])
    error, means = found["error"], found.mean()
    print(
        f"| {target} | {len(found)} | {found['refused'].sum()} | {(error**2).mean() ** 0.5:.4f} "
        f"| {error.max():.3f} | {means['covers']:.1%} | {means['width']:.3f} |",
        flush=True,
    )


def measure_rows(names, data):
    """The treated rows' own effects against the truth, in SDs of the outcome."""
    treated = data[data["t"] == 1]
    found = cg.heterogeneity(cg.estimate(estimand_for(names), data, target="att")).predict(treated)
    return {
        "error by row": ((found["value"] - treated["effect"]) ** 2).mean() ** 0.5 / data["y"].std(),
        "rows covered": treated["effect"].between(found["low"], found["high"]).mean(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take every Nth study")
    parser.add_argument("--first", type=int, default=0, help="skip this many studies")
    parser.add_argument("--runs", type=int, default=1000, help="of Kang and Schafer's design")
    parser.add_argument("--model", choices=list(MODELS), default="auto")
    parser.add_argument("--rows", action="store_true", help="score a folder's effects by row")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", cg.CausalGraphWarning)
    if arguments.folder and arguments.rows:
        studies = from_folder(arguments.folder, arguments.first, arguments.every)
        print(pd.DataFrame([measure_rows(*study) for study in studies]).mean().to_string())
        return
    method = cg.DoublyRobust(*[MODELS[arguments.model]] * 2)
    print("| target | studies | refused | RMSE | worst | covers | width |")
    print("|---" * 7 + "|")
    if arguments.folder:
        report(from_folder(arguments.folder, arguments.first, arguments.every), method, "att")
        return
    for target in ("ate", "att"):
        report(from_kang_schafer(arguments.runs), method, target)


if __name__ == "__main__":
    main()
