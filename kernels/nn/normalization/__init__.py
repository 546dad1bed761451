"""`nn::rms_norm` and `nn::layer_norm`."""

from . import definition  # noqa: F401
