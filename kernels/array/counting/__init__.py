"""`array::bincount` and `nonzero`."""

from . import definition  # noqa: F401
