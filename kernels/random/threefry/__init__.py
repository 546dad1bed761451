"""`random::threefry` and `threefry_bits`."""

from . import definition  # noqa: F401
