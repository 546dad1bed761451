"""Context managers that change how the operator calls inside them are dispatched."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp

from jdispatch.api.namespaces import resolve
from jdispatch.base.tracebacks import boundary
from jdispatch.errors import ArgumentError
from jdispatch.registry import contexts


@boundary
def use_kernel(op: Any, name: str) -> contextlib.AbstractContextManager[None]:
    """Pins the kernel `name` of `op` in this thread, inside `jit` too.

    A call that the pinned kernel can't take is an error.
    """
    if not isinstance(name, str):
        raise ArgumentError(
            f'a kernel is pinned by its name, as in `jd.use_kernel(op, "cpu")`, not by {name!r}; '
            "`op.kernels` has the names"
        )
    operator = resolve(op)
    operator._require_kernel(name)

    def pinned() -> Any:
        pins = {**dict(contexts.pins.value), operator.name: name}
        return contexts.pins(tuple(sorted(pins.items())))

    return _inside(pinned)


@boundary
def autocast(dtype: Any) -> contextlib.AbstractContextManager[None]:
    """Casts each operator's floating-point tensors as its `jd.interfaces.Autocast` policy says.

    `dtype` is the lower precision, such as `jnp.bfloat16`. `None` turns autocast off.
    """
    if dtype is not None:
        with contextlib.suppress(TypeError):
            dtype = jnp.dtype(dtype)
        if not isinstance(dtype, jnp.dtype) or not jnp.issubdtype(dtype, jnp.floating):
            raise ArgumentError(
                f"autocast takes a floating-point dtype, not {dtype}: `jd.autocast(jnp.bfloat16)`"
            )
    return _inside(lambda: contexts.autocast_dtype(dtype))


@contextlib.contextmanager
def _inside(context: Callable[[], Any]) -> Iterator[None]:
    with context():
        yield
