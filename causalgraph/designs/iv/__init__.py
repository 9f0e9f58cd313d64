"""Instruments: two-stage least squares, with an interval that survives a weak first stage."""

from causalgraph.designs.iv.method import InstrumentEffect, TwoStage

__all__ = ["InstrumentEffect", "TwoStage"]
