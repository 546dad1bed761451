"""The JAX primitive that calls a PyTorch function. Each transformation changes the function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jdispatch.base import compat
from jdispatch.errors import KernelNotFoundError
from jdispatch.foreign.numpy.kernels import NumpyKernel
from jdispatch.foreign.torch import internals
from jdispatch.foreign.torch.functions import Function, Plain, Pull, Push
from jdispatch.foreign.torch.tensors import as_array, as_tensor
from jdispatch.primitive import avals
from jdispatch.registry.foreign_kernel import KernelCall
from jdispatch.schema import parse_schema

_call_p = Primitive("torch_call")
_call_p.multiple_results = True


def call(function: Function, operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """Runs `function` on JAX arrays. `results` have the shapes and dtypes of what it gives."""
    types = tuple((tuple(result.shape), np.dtype(result.dtype)) for result in results)
    whole = [avals.conform(x, avals.replicated(jax.typeof(x))) for x in operands]
    return _call_p.bind(*avals.vary_alike(whole), function=function, types=types)


def push(
    function: Function, operands: Sequence[Any], tangents: dict[int, Any], results: Sequence[Any]
) -> list[Any]:
    """The tangent of each floating-point result, given those of the operands at some positions."""
    outputs = tuple(index for index, result in enumerate(results) if avals.is_inexact(result))
    derivative = Push(function, len(operands), tuple(tangents), outputs)
    return call(derivative, [*operands, *tangents.values()], [results[i] for i in outputs])


def _structs(types: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(*type) for type in types]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, function: Function, types: Any) -> Any:
    given = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}
    results = call(function, primals, _structs(types))
    pushed = iter(push(function, primals, given, results))
    return results, [
        next(pushed) if avals.is_inexact(y) else ad.Zero(jax.typeof(y).to_tangent_aval())
        for y in results
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, function: Push, types: Any) -> list[Any]:
    point, tangents = operands[: function.count], operands[function.count :]
    if any(map(ad.is_undefined_primal, point)) or not isinstance(function, Push):
        raise NotImplementedError(f"{function.plain.operator} is not linear")
    unknown = {i: t.aval for i, t in zip(function.inputs, tangents) if ad.is_undefined_primal(t)}
    given = {i: c for i, c in zip(function.outputs, cotangents) if not isinstance(c, ad.Zero)}
    if not given:
        return [None] * len(operands)
    pull = Pull(function.inner, function.count, tuple(unknown), tuple(given))
    pulled = dict(zip(unknown, call(pull, [*point, *given.values()], list(unknown.values()))))
    return [*[None] * len(point), *(pulled.get(index) for index in function.inputs)]


def _batch(axis: Any, operands: Any, dims: Sequence[Any], *, function: Function, types: Any) -> Any:
    if all(dim is None for dim in dims):
        return call(function, operands, _structs(types)), [None] * len(types)
    mapped, axes = function.mapped([dim is not None for dim in dims])
    operands = [
        batching.bdim_at_front(x, dim, axis.size) if is_mapped else x
        for x, dim, is_mapped in zip(operands, dims, axes)
    ]
    results = _structs(((axis.size, *shape), dtype) for shape, dtype in types)
    return call(mapped, operands, results), [0] * len(types)


def _abstract_eval(*operands: Any, function: Function, types: Any) -> list[Any]:
    return [compat.result_aval(shape, dtype, operands) for shape, dtype in types]


class _HostKernel(NumpyKernel):
    language = "PyTorch"


def _lower(ctx: Any, *operands: Any, function: Function, types: Any) -> Any:
    results, plain = _structs(types), function.plain
    if ctx.module_context.lowering_parameters.for_export:
        raise KernelNotFoundError(
            f"{plain.operator}: it can't be exported, since its kernel `{plain.kernel}` calls "
            "PyTorch. Give it a JAX kernel; for a converted model, define an operator with "
            "PyTorch's name and schema before converting"
        )

    def emit(*arrays: Any) -> Sequence[Any]:
        if not any(result.size for result in results):
            return [jnp.zeros_like(result) for result in results]
        name = plain.operator
        taken = ", ".join(f"Tensor x{index}" for index in range(len(arrays)))
        described = KernelCall(
            schema=parse_schema(f"{name}({taken}) -> ({', '.join(['Tensor'] * len(results))})"),
            kernel_name=plain.kernel,
            platform="cpu",
            arguments=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays),
            results=tuple(results),
            aliases={},
            batch_shape=None,
            core_ranks=(None,) * len(arrays),
            summed=(),
            ordered=False,
            poison=False,
        )
        kernel = _HostKernel(_on_host(function, types), False, False)
        plain.compiled.append(kernel)
        return kernel.emit(described, arrays)

    ctx = ctx.replace(avals_in=[avals.varying_over(aval) for aval in ctx.avals_in])
    with jax.enable_x64(True), compat.check_vma(False):
        return mlir.lower_fun(emit)(ctx, *operands)


def _on_host(function: Function, types: Any) -> Callable[..., Any]:
    """It runs once a call, so each step counts."""
    dtypes, version = [dtype for _, dtype in types], internals.version_of
    flat = function.run if isinstance(function, Plain) else function

    def run(*arrays: np.ndarray) -> Any:
        tensors = [*map(as_tensor, arrays)]
        results = flat(tensors)
        for tensor in tensors:
            if version(tensor):
                raise RuntimeError("it wrote to an argument, which is JAX's: work on a `.clone()`")
        if len(results) != len(dtypes):
            raise RuntimeError(f"it returned {len(results)} tensors, not {len(dtypes)}")
        if len(results) > 1:
            return [*map(_narrowed, map(as_array, results), dtypes)]
        array = as_array(results[0])
        return array if array.dtype is dtypes[0] else _narrowed(array, dtypes[0])

    return run


def _narrowed(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`array` in the declared width, if it is of the declared kind."""
    if array.dtype == dtype:
        return array
    kinds = jnp.integer, jnp.floating, jnp.complexfloating
    if not any(jnp.issubdtype(array.dtype, k) and jnp.issubdtype(dtype, k) for k in kinds):
        return array
    narrow = array.astype(dtype)
    if jnp.issubdtype(dtype, jnp.integer) and (narrow != array).any():
        raise OverflowError(f"a result holds numbers beyond {dtype}: set jax_enable_x64")
    return narrow


_call_p.def_impl(functools.partial(compat.apply_primitive, _call_p))
_call_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_call_p, _lower, "cpu")
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
batching.fancy_primitive_batchers[_call_p] = _batch
