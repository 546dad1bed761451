"""`nn::depthwise_conv2d`."""

from . import definition  # noqa: F401
