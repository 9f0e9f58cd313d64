"""Tables in files. A reader for each format decides layout, and `cells` decides what cells say."""

from .file import File

__all__ = ["File"]
