"""Causal studies from a declared DAG: identify, estimate, refute and report.

The public names are listed in `__init__.pyi` and load on first use, so importing is instant.
"""

import gc

import lazy_loader

__version__ = "0.1.0"

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    """Load a public name, with the garbage collector paused unless the program manages it.

    An import makes little garbage, and searching the new objects for it takes a tenth of the time.
    """
    if name not in __all__ or not gc.isenabled() or gc.get_freeze_count():
        return _load(name)
    gc.disable()
    try:
        return globals().setdefault(name, _load(name))
    finally:
        # This pair moves them to the oldest generation, or the next collection would search them.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
