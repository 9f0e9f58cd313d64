"""Terms, and fits of a response on them. Nothing here knows of causality."""

from causalgraph.models.auto import Auto
from causalgraph.models.model import Linear, Logit
from causalgraph.models.spline import Spline
from causalgraph.models.stepwise import Stepwise

__all__ = ["Auto", "Linear", "Logit", "Spline", "Stepwise"]
