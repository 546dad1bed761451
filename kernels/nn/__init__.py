"""The `nn` namespace: neural-network operators with tuned kernels."""

from . import (  # noqa: F401
    attention,
    depthwise,
    embedding,
    fused,
    losses,
    nms,
    normalization,
    pooling,
)
