"""`array::argmax` and `argmin`."""

from . import definition  # noqa: F401
