"""Discontinuities: local polynomials on each side of a cutoff (Calonico, Cattaneo and Titiunik)."""

from causalgraph.designs.discontinuity.effect import DiscontinuityEffect
from causalgraph.designs.discontinuity.method import LocalPolynomial

__all__ = ["DiscontinuityEffect", "LocalPolynomial"]
