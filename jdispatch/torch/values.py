"""PyTorch's tensors and attributes, as NumPy and the `aten` operators spell them."""

from typing import Any

import numpy as np
import torch

from jdispatch.errors import UnsupportedError
from jdispatch.foreign.torch.internals import FakeTensor
from jdispatch.foreign.torch.tensors import as_array, to_dtype
from jdispatch.importing import TensorType


def to_array(name: str, tensor: torch.Tensor) -> np.ndarray:
    """A copy, which later changes to the PyTorch model don't reach."""
    if isinstance(tensor, FakeTensor):
        raise UnsupportedError(
            f"the export could not follow how `{name}` is made, and kept no values of it. "
            "If the model reads a tensor's `.data`, write `.detach()` instead"
        )
    if tensor.is_meta or tensor.layout != torch.strided:
        kind = "on the meta device, so it has no values" if tensor.is_meta else tensor.layout
        raise UnsupportedError(f"`{name}` is {kind}; only dense tensors with values convert")
    return np.array(as_array(tensor), order="C")


def to_type(tensor: torch.Tensor) -> TensorType:
    sizes = (size if isinstance(size, int) else size.node.maybe_as_int() for size in tensor.shape)
    return TensorType(to_dtype(tensor.dtype), tuple(-1 if n is None else n for n in sizes))


def to_attribute(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return to_dtype(value)
    if isinstance(value, torch.device | torch.layout | torch.memory_format):
        return str(value).removeprefix("torch.")
    return value
