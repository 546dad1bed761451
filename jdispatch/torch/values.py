"""PyTorch's tensors and attributes, as NumPy and the `aten` operators spell them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from jdispatch.errors import UnsupportedError
from jdispatch.foreign.torch.internals import FakeTensor
from jdispatch.importing import TensorType


def to_dtype(dtype: torch.dtype) -> np.dtype:
    try:
        return jnp.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise UnsupportedError(f"JAX has no dtype like {dtype}") from None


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
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    # As bytes, because PyTorch hands NumPy no bfloat16 or float8.
    array = flat.view(torch.uint8).numpy().view(to_dtype(tensor.dtype))
    return array.reshape(tensor.shape)


def to_type(tensor: torch.Tensor) -> TensorType:
    sizes = (size if isinstance(size, int) else size.node.maybe_as_int() for size in tensor.shape)
    return TensorType(to_dtype(tensor.dtype), tuple(-1 if n is None else n for n in sizes))


def to_attribute(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return to_dtype(value)
    if isinstance(value, torch.device | torch.layout | torch.memory_format):
        return str(value).removeprefix("torch.")
    return value
