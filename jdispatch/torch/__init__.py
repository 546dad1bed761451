"""Runs programs exported from PyTorch as JAX functions. Importing this imports PyTorch."""

from jdispatch.errors import UnsupportedError
from jdispatch.torch.model import Model, from_exported, from_module
from jdispatch.torch.trees import Fields

__all__ = ["Fields", "Model", "UnsupportedError", "from_exported", "from_module"]
