"""`nn::embedding_bag`."""

from . import definition  # noqa: F401
