"""Terms, and fits of a response on them. Nothing here knows of causality."""

from causalgraph.models.auto import Auto, Spline
from causalgraph.models.model import Linear, Logit
from causalgraph.models.stepwise import Stepwise

__all__ = ["Auto", "Linear", "Logit", "Spline", "Stepwise"]
