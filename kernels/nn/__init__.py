"""The `nn` namespace: neural-network operators with tuned kernels."""

from . import attention, depthwise, embedding, losses, nms, normalization, pooling  # noqa: F401
