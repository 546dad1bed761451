"""Paddle's operators, with Paddle's meaning, as composites of `aten` and `nn`.

Arguments keep the names and the defaults that they have in a saved program.
"""

from . import activation, arithmetic, convolution, manipulation, norm, pooling, resizing, sparse

__all__ = [
    "activation",
    "arithmetic",
    "convolution",
    "manipulation",
    "norm",
    "pooling",
    "resizing",
    "sparse",
]
