"""`linalg::matmul`."""

from . import definition  # noqa: F401
