"""`nn::attention`."""

from . import cache, definition, masks  # noqa: F401
