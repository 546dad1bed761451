"""`array::top_k`."""

from . import definition  # noqa: F401
