"""Direct and spillover effects, for units whose outcomes depend on their neighbours' treatment."""

from causalgraph.designs.network.effects import NetworkEffect
from causalgraph.designs.network.question import Network

__all__ = ["Network", "NetworkEffect"]
