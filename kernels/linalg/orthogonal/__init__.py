"""`linalg::qr`, `eigh` and `svd`."""

from . import definition  # noqa: F401
