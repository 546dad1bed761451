"""Kernels that JAX can't trace, as named XLA FFI targets."""

from jdispatch.foreign.native.kernels import cpp_kernel, cuda_kernel, ffi_kernel
from jdispatch.foreign.numba.interpreter import interpret
from jdispatch.foreign.numba.kernels import numba_helper, numba_kernel
from jdispatch.foreign.numpy.kernels import numpy_kernel
from jdispatch.foreign.torch.kernels import torch_kernel

__all__ = [
    "cpp_kernel",
    "cuda_kernel",
    "ffi_kernel",
    "interpret",
    "numba_helper",
    "numba_kernel",
    "numpy_kernel",
    "torch_kernel",
]
