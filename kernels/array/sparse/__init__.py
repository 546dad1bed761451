"""`array::gather_scatter`."""

from . import definition  # noqa: F401
