"""The `nn` namespace: neural-network operators with tuned kernels."""

from . import (  # noqa: F401
    attention,
    convolution,
    cross_entropy,
    embedding,
    fused,
    nms,
    normalization,
    pooling,
)
from .attention.flax import flax_attention

__all__ = ["flax_attention"]
