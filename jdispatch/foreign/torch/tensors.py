"""NumPy's arrays and a schema's attributes, as PyTorch spells them, and back."""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from jdispatch.errors import UnsupportedError

# PyTorch warns once in a process of an array that is read-only, as all of XLA's are.
with warnings.catch_warnings(action="ignore"):
    torch.from_numpy(np.broadcast_to(np.zeros(1), 1))


def to_dtype(dtype: torch.dtype) -> np.dtype:
    found = getattr(jnp, str(dtype).removeprefix("torch."), None)
    if found is None:
        raise UnsupportedError(f"JAX has no dtype like {dtype}")
    return np.dtype(found)


def to_torch_dtype(dtype: Any) -> torch.dtype:
    found = getattr(torch, np.dtype(dtype).name, None)
    if not isinstance(found, torch.dtype):
        raise UnsupportedError(f"PyTorch has no dtype like {dtype}")
    return found


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """A tensor on the array's own memory."""
    try:
        return torch.from_numpy(array)
    except TypeError:  # bfloat16 and the float8s, which are no dtypes of NumPy's own.
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(to_torch_dtype(array.dtype))


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """An array on the tensor's own memory, if that is on the host."""
    try:
        return tensor.numpy()
    except (RuntimeError, TypeError):
        dtype = to_dtype(tensor.dtype)
    if dtype.isbuiltin == 1:
        return tensor.numpy(force=True)
    tensor = tensor.detach().cpu().resolve_neg()
    return tensor.view(to_torch_dtype(f"i{dtype.itemsize}")).numpy().view(dtype)


def to_torch_attribute(value: Any, declared: str) -> Any:
    """An attribute whose type a schema spells `declared`."""
    if isinstance(value, np.dtype):
        return to_torch_dtype(value)
    if isinstance(value, str) and "Device" in declared:
        return torch.device("cpu")
    if isinstance(value, str) and ("Layout" in declared or "MemoryFormat" in declared):
        return getattr(torch, value)
    return value
