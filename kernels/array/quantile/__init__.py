"""`array::median` and `quantile`."""

from . import definition  # noqa: F401
