"""`nn::attention`."""

from . import definition, masks  # noqa: F401
