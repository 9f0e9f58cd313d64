"""What every estimator returns: a vector of estimates with their influence function.

An estimate's error is, to first order, the sum of its rows' influences. A smooth function of
estimates has the influence function that the delta method gives, so contrasts, ratios and their
standard errors are written once.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from causalgraph.data.block import ByRow, Floats, Mask
from causalgraph.data.sample import Sample
from causalgraph.data.sums import combinations_of
from causalgraph.errors import MethodError


@dataclass(frozen=True, eq=False)
class Estimates:
    """Some estimates, and each row's influence on each of them.

    `weights` gives each row's weight in each of the groups that the estimates average over, such
    as the arms, and `groups` marks the groups that each estimate uses. They tell the covariance
    how many rows or clusters an estimate really rests on. By default there is one group: all rows.
    """

    values: Floats
    sample: Sample
    influence: ByRow  # [estimate, row]
    weights: ByRow = lambda block: block.w[None]  # [group, row], on any scale
    groups: Mask | None = None  # [estimate, group]; by default, every estimate uses all

    def transform(self, values: Floats, jacobian: Floats) -> Estimates:
        """Functions of these estimates, from their values and their derivatives."""
        influence = self.influence
        groups = None if self.groups is None else (jacobian != 0) @ self.groups
        return Estimates(
            values,
            self.sample,
            lambda block: combinations_of(jacobian, influence(block)),
            self.weights,
            groups,
        )

    def led_by(self, value: float, gradient: Floats) -> Estimates:
        """One function of these estimates, such as a contrast, followed by those that it uses."""
        used = gradient != 0
        jacobian = np.vstack([gradient, np.eye(len(gradient))[used]])
        return self.transform(np.append(value, self.values[used]), jacobian)


def contrast(means: Floats, scale: str, is_binary: bool) -> tuple[float, Floats]:
    """The second mean against the first, as a logarithm for ratios, and its gradient.

    >>> contrast(np.array([0.2, 0.5]), "difference", True)
    (0.3, array([-1.,  1.]))
    """
    pair, signs, unused = means[:2], np.array([-1.0, 1.0]), np.zeros(len(means) - 2)
    if scale == "difference":
        return float(signs @ pair), np.append(signs, unused)
    if scale == "odds_ratio" and not is_binary:
        raise MethodError(
            "scale='odds_ratio' needs an outcome coded 0 and 1. Use scale='ratio' or 'difference'."
        )
    rest = 1 - pair if scale == "odds_ratio" else np.ones(2)
    if min(*pair, *rest) <= 1e-9 * max(*pair, 1e-300):
        raise MethodError(
            f"scale={scale!r} has no meaning here: the adjusted means are {pair[1]:.4g} and "
            f"{pair[0]:.4g}, and both must be above 0, and for odds below 1. Use "
            "scale='difference'."
        )
    return float(signs @ np.log(pair / rest)), np.append(signs / (pair * rest), unused)
