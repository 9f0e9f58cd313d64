"""From a graph, or a design, to the question that data can answer. It knows nothing of data."""

from causalgraph.identification.designs import Discontinuity, Panel
from causalgraph.identification.estimand import Estimand
from causalgraph.identification.identify import adjustment_problem, adjustment_sets, identify
from causalgraph.identification.longitudinal import Longitudinal
from causalgraph.identification.question import Question

__all__ = [
    "Discontinuity",
    "Estimand",
    "Longitudinal",
    "Panel",
    "Question",
    "adjustment_problem",
    "adjustment_sets",
    "identify",
]
