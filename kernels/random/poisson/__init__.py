"""`random::poisson`."""

from . import definition  # noqa: F401
