"""The `nn` namespace: neural-network operators with tuned kernels."""

from . import (  # noqa: F401
    attention,
    cross_entropy,
    depthwise,
    embedding,
    fused,
    nms,
    normalization,
    pooling,
)
