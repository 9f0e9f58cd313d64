"""One peer's run of one job, in the peers' own environment. Prints its seconds and result."""

import json
import logging
import sys
import warnings

import numpy as np
import pandas as pd

from benchmarks.timing import timed

ON_THE_TREATED = ("score", "distance")


def dowhy(job, data, covariates, edges):
    import networkx as nx
    from dowhy import CausalModel

    data = data.astype({"t": bool})
    model = CausalModel(data, "t", "y", graph=nx.DiGraph(edges))
    estimand = model.identify_effect(optimize_backdoor=True)
    weighting = "propensity_score_weighting", {"weighting_scheme": "ips_normalized_weight"}
    name, options = {
        "weighting": weighting,
        "refute": weighting,
        "robust": ("doubly_robust", {}),
        "regression": ("linear_regression", {}),
        "score": ("propensity_score_matching", {}),
        "distance": ("distance_matching", {}),
        "strata": ("propensity_score_stratification", {}),
    }[job]

    def estimate():
        # Scores that an earlier run wrote into the frame would spare this one its fit.
        model._data = data[[*covariates, "t", "y"]]
        model._estimator_cache = {}
        return model.estimate_effect(
            estimand,
            method_name=f"backdoor.{name}",
            target_units="att" if job in ON_THE_TREATED else "ate",
            method_params=dict(options),
        )

    if job != "refute":
        return lambda: estimate().value
    effect = estimate()
    refuters = ["placebo_treatment_refuter", "random_common_cause", "data_subset_refuter"]
    return lambda: [
        model.refute_estimate(estimand, effect, each, num_simulations=100).new_effect
        for each in refuters
    ][-1]


def antecedent(job, data, covariates, edges):
    import antecedent as peer

    estimator = {
        "weighting": "propensity.weighting",
        "robust": "aipw",
        "regression": "linear.adjustment.ate",
        "score": "propensity.matching",
        "distance": "distance.matching",
        "strata": "propensity.stratification",
    }[job]
    target = peer.population.Treated() if job in ON_THE_TREATED else None
    query, data = peer.AverageEffect("t", "y", target_population=target), data.astype(float)
    options = {"estimator": estimator, "refute": False, "bootstrap": 0, "threads": 1}
    return lambda: peer.analyze(data, graph=edges, query=query, **options).ate


def causalinference(job, data, covariates, edges):
    from causalinference import CausalModel

    def stepwise():
        model = CausalModel(*(data[names].to_numpy() for names in ("y", "t", covariates)))
        model.est_propensity_s()
        return model.propensity["loglike"]

    return stepwise


def doubleml(job, data, covariates, edges):
    from doubleml import DoubleMLData, DoubleMLIRM
    from lightgbm import LGBMClassifier, LGBMRegressor

    learners = [each(n_jobs=1, verbose=-1) for each in (LGBMRegressor, LGBMClassifier)]
    return lambda: DoubleMLIRM(DoubleMLData(data, "y", "t"), *learners).fit().coef


def pyfixest(job, data, covariates, edges):
    from pyfixest import feols

    return lambda: feols("y ~ t + x | firm + year", data, vcov={"CRV1": "firm"}).coef()["t"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    peer, job, path = sys.argv[1:]
    data = pd.read_parquet(path)
    covariates = [name for name in data if name not in ("t", "y")]
    if job == "distance":  # on whitened columns the peers' Euclidean distance is Mahalanobis's
        data[covariates] = data[covariates].to_numpy() @ np.linalg.cholesky(
            np.linalg.inv(data[covariates].cov())
        )
    edges = [("t", "y"), *((name, end) for name in covariates for end in "ty")]
    peers = dowhy, antecedent, causalinference, doubleml, pyfixest
    prepare = {each.__name__: each for each in peers}[peer]
    seconds, value = timed(prepare(job, data, covariates, edges))
    print(json.dumps([seconds, float(np.ravel(value)[0])]))
