"""Runs a kernel that lacks half precision in float32."""

from collections.abc import Sequence
from typing import Any

import jax

from jdispatch.registry.foreign_kernel import ForeignKernel, KernelCall
from jdispatch.registry.selection import in_float32


def emit_in_float32(kernel: ForeignKernel, call: KernelCall, operands: Sequence[Any]) -> list[Any]:
    wide = in_float32(call)
    return _cast(kernel.emit(wide, _cast(operands, wide.arguments)), call.results)


def _cast(arrays: Sequence[Any], types: Any) -> list[Any]:
    structs = [x for x in jax.tree.leaves(types) if isinstance(x, jax.ShapeDtypeStruct)]
    return [x if x.dtype == to.dtype else x.astype(to.dtype) for x, to in zip(arrays, structs)]
