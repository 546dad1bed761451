"""`array::unique`."""

from . import definition  # noqa: F401
