"""Single values so far out that a model's extrapolation to them swamps the estimate."""

from __future__ import annotations

import numpy as np

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.errors import Caveat, Message

_SUSPICIOUS = 3  # times the error of plain means


def far_values(sample: Sample, error: float) -> tuple[Caveat, ...]:
    """A caveat for each row that holds most of a column's variance, if `error` is oddly large."""
    names = [name for name in sample.covariates if name not in sample.levels]
    plain = np.sqrt(sample.outcome_variance * (1 / sample.counts[:2]).sum())
    if not names or error < _SUSPICIOUS * plain:
        return ()
    centres = np.array([sample.centres[name] for name in names])[:, None]

    def squares(block: Block) -> Floats:
        return (np.array([block.columns[name] for name in names]) - centres) ** 2  # type: ignore[no-any-return]

    most = 0.5 * sample.sum(lambda block: squares(block).sum(axis=1, keepdims=True))

    def far(block: Block) -> list[tuple[str, float, int]]:
        found = np.argwhere(squares(block) > most)
        return [(names[i], block.columns[names[i]][at], block.row[at]) for i, at in found]

    return tuple(
        Caveat(
            Message(
                f"Row {row + 1 if sample.index is None else sample.index[row]} has {name} = "
                f"{value:g}, far from all others, and the interval is wide. Correct it if it is a "
                "code or a slip.",
                f"One value of {sample.label(name)} is far out, and the interval is wide.",
            )
        )
        for name, value, row in sample.sum(far)
    )
