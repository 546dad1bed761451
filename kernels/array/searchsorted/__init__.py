"""`array::searchsorted`."""

from . import definition  # noqa: F401
