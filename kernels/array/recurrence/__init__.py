"""`array::linear_recurrence`."""

from . import definition  # noqa: F401
