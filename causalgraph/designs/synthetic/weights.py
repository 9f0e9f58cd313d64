"""Weights that are not negative, sum to 1, and bring a mix of columns closest to a target."""

from __future__ import annotations

import numpy as np

from causalgraph.data.block import Floats
from causalgraph.errors import MethodError

_TIE = 1e-9  # as a share of a column's squared gap
_MOST_STEPS = 500


def closest_mix(columns: Floats, target: Floats, ridge: float = 0.0) -> Floats:
    """Minimise the squared gap plus `ridge` times the sum of squared weights.

    Of mixes that fit equally well this gives the most even, so the columns' order never matters.

    >>> closest_mix(np.array([[0.0, 2.0, 2.0]]), np.array([1.0])).round(6).tolist()
    [0.5, 0.25, 0.25]
    """
    from scipy.optimize import lsq_linear, nnls

    gaps = columns - target[:, None]
    if len(gaps) > gaps.shape[1]:
        gaps = np.asarray(np.linalg.qr(gaps, mode="r"))
    # The nearer columns set the scale: far ones get little weight, and may be millions of times so.
    squares = np.einsum("ij,ij->j", gaps, gaps)
    apart = np.sort(squares[squares > 1e-20 * squares.max()])
    size = apart[len(apart) // 4] if len(apart) else 1.0
    gaps /= np.sqrt(size)
    if ridge > _TIE * size:
        return _ridged(gaps, ridge / size)
    (matrix, wanted), steps = _with_sum(gaps), _MOST_STEPS + 10 * len(squares)
    weights: Floats = nnls(matrix, wanted, maxiter=steps)[0]
    # SciPy 1.15's nnls can miss the minimum, so its optimality conditions are checked.
    gradient = (matrix @ weights - wanted) @ matrix / np.linalg.norm(matrix, axis=0)
    if np.where(weights > 0, abs(gradient), -gradient).max() > 1e-9:
        solved = lsq_linear(matrix, wanted, (0, np.inf), "bvls", tol=1e-14, max_iter=steps)
        weights = np.where(solved.active_mask, 0, solved.x)
    weights /= weights.sum()
    left = gaps @ weights
    lengths = np.sqrt(squares / size)
    slack = 1e-11 * (1 + lengths) * (1 + lengths @ weights)
    tied = (weights > 0) | (left @ gaps <= left @ left + slack)
    if tied.sum() > np.count_nonzero(weights):
        weights[tied] = _ridged(gaps[:, tied] - left[:, None], _TIE)
    return weights


def _with_sum(gaps: Floats) -> tuple[Floats, Floats]:
    """The problem with a row that asks for a sum of 1.

    Scaling the weights scales every other term alike, so rescaling its answer is exact.
    """
    wanted = np.zeros(len(gaps) + 1)
    wanted[-1] = 1
    return np.vstack([gaps, np.ones(gaps.shape[1])]), wanted


def _ridged(gaps: Floats, ridge: float) -> Floats:
    """Newton's method on the dual, which has an unknown for each row, however many columns."""
    matrix, wanted = _with_sum(gaps)
    penalty = ridge * np.eye(len(matrix))

    def loss(dual: Floats) -> float:
        weights = np.maximum(dual @ matrix, 0)
        return float((ridge * dual @ dual + weights @ weights) / 2 - dual[-1])

    dual: Floats = np.zeros(len(matrix))
    active, lowest = np.ones(matrix.shape[1], bool), 0.0
    for _ in range(_MOST_STEPS):
        chosen = matrix[:, active]
        trial = np.linalg.solve(chosen @ chosen.T + penalty, wanted).astype(float)
        if is_done := np.array_equal(trial @ matrix > 0, active):
            dual = trial
        else:
            step = trial - dual
            while (found := loss(dual + step)) > lowest:
                step /= 2
            dual, is_done, lowest = dual + step, found == lowest, found
        weights = np.maximum(dual @ matrix, 0)
        if is_done:
            return weights / weights.sum()  # type: ignore[no-any-return]
        active = weights > 0
    raise MethodError(
        "The synthetic weights did not converge. Look for extreme values in the outcome."
    )
