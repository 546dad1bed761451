"""64-bit arithmetic inside a program that runs with `jax_enable_x64` off.

For integers, `with jax.enable_x64(True)` is enough. Floats need more, since JAX takes derivatives
after that block has closed, and its rules would then mix float32 into them. So their operations
go into a primitive whose every rule opens the block again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")

_DOUBLES = np.dtype(np.float64), np.dtype(np.complex128)
_WIDE = *_DOUBLES, np.dtype(np.int64), np.dtype(np.uint64)


def is_double(dtype: Any) -> bool:
    return np.dtype(dtype) in _DOUBLES


def is_wide(dtype: Any) -> bool:
    """Whether JAX would narrow `dtype` with `jax_enable_x64` off."""
    return np.dtype(dtype) in _WIDE


def in_64_bits(compute: Callable[[], T], has_doubles: bool) -> T:
    """`compute()`, as if `jax_enable_x64` were on. With `has_doubles` it must give arrays."""
    if jax.enable_x64.value:
        return compute()
    with jax.enable_x64(True):
        if not has_doubles:
            return compute()
        closed, shapes = jax.make_jaxpr(compute, return_shape=True)()
        results = _bind(lambda *values: jax.core.eval_jaxpr(closed.jaxpr, values), *closed.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def converted(array: Any, dtype: np.dtype) -> jax.Array:
    """`array` in exactly `dtype`. It stays known while tracing if it needs no change."""
    if array.dtype == dtype and isinstance(array, jax.Array) and not jax.typeof(array).weak_type:
        return array
    convert = functools.partial(jax.lax.convert_element_type, array, dtype)
    if not (is_wide(dtype) or is_wide(array.dtype)):
        return convert()
    return in_64_bits(convert, is_double(dtype) or is_double(array.dtype))


_wide_p = Primitive("in_64_bits")
_wide_p.multiple_results = True


def _bind(fn: Callable[..., Sequence[Any]], *operands: Any) -> list[Any]:
    with jax.enable_x64(True):
        return _wide_p.bind(*operands, jaxpr=jax.make_jaxpr(fn)(*operands))


def _run(*operands: Any, jaxpr: ClosedJaxpr) -> Sequence[Any]:
    with jax.enable_x64(True):
        return jaxpr_as_fun(jaxpr)(*operands)


def _lower(ctx: Any, *operands: Any, jaxpr: ClosedJaxpr) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(jaxpr_as_fun(jaxpr))(ctx, *operands)


def _restricted(
    jaxpr: ClosedJaxpr, operands: Sequence[Any], inputs: Sequence[int], outputs: Sequence[int]
) -> Callable[..., list[Any]]:
    """`jaxpr` as a function from the operands at `inputs` to the results at `outputs`."""

    def run(*values: Any) -> list[Any]:
        given = dict(enumerate(operands)) | dict(zip(inputs, values))
        results = jaxpr_as_fun(jaxpr)(*given.values())
        return [results[index] for index in outputs]

    return run


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    outputs = [i for i, aval in enumerate(jaxpr.out_avals) if jnp.issubdtype(aval, jnp.inexact)]

    def push(*values: Any) -> list[Any]:
        point, directions = values[: len(primals)], values[len(primals) :]
        fn = _restricted(jaxpr, point, moving, outputs)
        return jax.jvp(fn, tuple(point[index] for index in moving), directions)[1]

    pushed = dict(zip(outputs, _bind(push, *primals, *(tangents[index] for index in moving))))
    zeros = (ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals)
    return _wide_p.bind(*primals, jaxpr=jaxpr), [pushed.get(i, z) for i, z in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: ClosedJaxpr) -> list[Any]:
    unknown = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    known = {i: operand for i, operand in enumerate(operands) if i not in unknown}
    given = {i: c for i, c in enumerate(cotangents) if not isinstance(c, ad.Zero)}

    def pull(known: dict[int, Any], given: dict[int, Any]) -> Sequence[Any]:
        fn = _restricted(jaxpr, [known.get(i) for i in range(len(operands))], unknown, list(given))
        types = (operands[index].aval for index in unknown)
        return jax.linear_transpose(fn, *types)(list(given.values()))

    leaves, tree = jax.tree.flatten((known, given))
    rebuilt = functools.partial(jax.tree.unflatten, tree)
    pulled = dict(zip(unknown, _bind(lambda *values: pull(*rebuilt(values)), *leaves)))
    return [pulled.get(index) for index in range(len(operands))]


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, jaxpr: ClosedJaxpr) -> Any:
    if all(dim is None for dim in dims):
        return _wide_p.bind(*operands, jaxpr=jaxpr), [None] * len(jaxpr.out_avals)
    return _bind(jax.vmap(jaxpr_as_fun(jaxpr), tuple(dims)), *operands), [0] * len(jaxpr.out_avals)


_wide_p.def_impl(_run)
_wide_p.def_effectful_abstract_eval(lambda *_, jaxpr: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_wide_p, _lower)
ad.primitive_jvps[_wide_p] = _jvp
ad.primitive_transposes[_wide_p] = _transpose
batching.fancy_primitive_batchers[_wide_p] = _batch
