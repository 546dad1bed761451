"""The `aten` namespace: PyTorch's operators, with its schemas and its meaning, without PyTorch."""

from . import (  # noqa: F401
    activation,
    arithmetic,
    attention,
    builtins,
    comparison,
    convolution,
    creation,
    distance,
    embedding,
    fourier,
    indexing,
    linalg,
    loss,
    matmul,
    normalization,
    padding,
    pooling,
    reduction,
    resampling,
    sorting,
    special,
    storage,
    unary,
    views,
)

# isort: split
from . import interfaces  # noqa: F401  (It attaches to the operators above.)
from .random import random_key

__all__ = ["random_key"]
