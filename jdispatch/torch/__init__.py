"""PyTorch models as JAX functions, and the reverse. Importing this imports PyTorch."""

from jdispatch.errors import UnsupportedError
from jdispatch.importing import Fields
from jdispatch.torch.model import Model, from_exported, from_module
from jdispatch.torch.reverse import to_torch

__all__ = ["Fields", "Model", "UnsupportedError", "from_exported", "from_module", "to_torch"]
