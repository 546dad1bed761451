"""`array::sort`, `argsort`, `lexsort` and `partition`."""

from . import definition  # noqa: F401
