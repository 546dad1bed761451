"""Convolutions in one to three dimensions."""

from . import definition, depthwise, interface  # noqa: F401
