"""`nn::attention`."""

from . import definition  # noqa: F401
