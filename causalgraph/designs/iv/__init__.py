"""Instruments: the effect on compliers, with an interval that survives a weak first stage."""

from causalgraph.designs.iv.fit import InstrumentEffect
from causalgraph.designs.iv.method import TwoStage

__all__ = ["InstrumentEffect", "TwoStage"]
