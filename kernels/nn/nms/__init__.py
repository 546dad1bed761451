"""`nn::nms`."""

from . import definition  # noqa: F401
