"""`random::shuffle`."""

from . import definition  # noqa: F401
