"""`array::cumsum`, `cumprod`, `cummax`, `cummin` and `cumlogsumexp`."""

from . import definition  # noqa: F401
