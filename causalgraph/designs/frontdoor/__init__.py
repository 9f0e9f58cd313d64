"""The front door: an effect traced through the mediators that carry all of it."""

from causalgraph.designs.frontdoor.method import Frontdoor, FrontdoorEffect

__all__ = ["Frontdoor", "FrontdoorEffect"]
