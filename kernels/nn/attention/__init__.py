"""`nn::attention`."""

from . import definition, windowed  # noqa: F401
