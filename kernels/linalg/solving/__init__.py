"""`linalg::solve`, `inv`, `det`, `cholesky` and `triangular_solve`."""

from . import definition  # noqa: F401
