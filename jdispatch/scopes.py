"""Context managers that change how the operator calls inside them are dispatched."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from jdispatch.errors import ArgumentError
from jdispatch.namespaces import resolve
from jdispatch.registry import contexts


@contextlib.contextmanager
def use_kernel(op: Any, name: str) -> Iterator[None]:
    """Pins the kernel `name` of `op` in this thread, inside `jit` too.

    A call that the pinned kernel can't take is an error.
    """
    operator = resolve(op)
    operator._require_kernel(name)
    pins = {**dict(contexts.pins.value), operator.name: name}
    with contexts.pins(tuple(sorted(pins.items()))):
        yield


@contextlib.contextmanager
def autocast(dtype: Any) -> Iterator[None]:
    """Casts each operator's floating-point tensors as its `jd.interfaces.Autocast` policy says.

    `dtype` is the lower precision, such as `jnp.bfloat16`. `None` turns autocast off.
    """
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ArgumentError(f"autocast takes a floating-point dtype, not {jnp.dtype(dtype)}")
    with contexts.autocast_dtype(None if dtype is None else jnp.dtype(dtype)):
        yield
