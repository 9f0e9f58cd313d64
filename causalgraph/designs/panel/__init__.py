"""Effects from units that are followed over time."""

from causalgraph.designs.panel.diff_in_diff import DiffInDiff
from causalgraph.designs.panel.synthetic import SyntheticControl, SyntheticDiD

__all__ = ["DiffInDiff", "SyntheticControl", "SyntheticDiD"]
