"""`nn::max_pool2d`."""

from . import definition  # noqa: F401
