"""The `nn` namespace: neural-network operators with tuned kernels."""

from . import attention, losses, normalization  # noqa: F401
