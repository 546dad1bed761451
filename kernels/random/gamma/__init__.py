"""`random::gamma`."""

from . import definition  # noqa: F401
