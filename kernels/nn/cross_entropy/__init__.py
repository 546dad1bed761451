"""`nn::cross_entropy`."""

from . import definition  # noqa: F401
