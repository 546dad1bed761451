"""`nn::fused_conv2d` and `nn::fused_linear`."""

from . import definition  # noqa: F401
