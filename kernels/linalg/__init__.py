"""The `linalg` namespace: many small matrices at once, one in each lane of a vector."""

from . import orthogonal, products, solving  # noqa: F401
