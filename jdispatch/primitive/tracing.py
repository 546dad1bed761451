"""Runs a traceable kernel on abstract values, and looks into the jaxpr that comes out."""

import collections
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray, Tracer
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun, jaxprs_in_params

from jdispatch.base import compat
from jdispatch.errors import ArgumentError, ShapeError
from jdispatch.primitive import avals
from jdispatch.primitive.call import Call
from jdispatch.primitive.custom_call import custom_call_p
from jdispatch.primitive.template import Template
from jdispatch.registry import contexts
from jdispatch.registry.kernel import Kernel
from jdispatch.schema import Role, Schema, describe, message

FOREIGN_CALLS = frozenset({custom_call_p.name, "ffi_call", "jdispatch_native", "torch_call"})
CALLBACKS = frozenset({"pure_callback", "io_callback", "buffer_callback"})
OPAQUE = FOREIGN_CALLS | CALLBACKS | {"pallas_call", "mpmd_map", "core_map"}
"""The names of the primitives that JAX and XLA can't look into."""


@dataclasses.dataclass(frozen=True)
class Traced:
    jaxpr: ClosedJaxpr
    results: Template

    def __call__(self, *operands: Any) -> list[Any]:
        return jaxpr_as_fun(self.jaxpr)(*operands)


def unpack(schema: Schema, returned: Any, source: str) -> tuple[Any, ...]:
    """What a kernel returns, as a tuple with an entry for each functional return."""
    count = len(schema.functional_returns)
    if count == 1 or schema.is_varret:
        return (returned,)
    if count == 0 and returned is None:
        return ()
    if isinstance(returned, tuple | list) and len(returned) == count:
        return tuple(returned)
    text = f"{source} returned {describe(returned)}, but the schema has {count} results"
    if count > len(schema.returns):
        text += ", counting the new value of each written argument"
    raise ShapeError(message(schema, text))


def pack(schema: Schema, results: Sequence[Any]) -> Any:
    """The inverse of `unpack`. It is a named tuple if they are the returns, and all have names."""
    if len(results) < 2:
        return results[0] if results else None
    names = tuple(result.name for result in schema.returns)
    return _named(names, results) if len(names) == len(results) and all(names) else tuple(results)


def _named(names: tuple[str, ...], results: Sequence[Any]) -> Any:
    return _named_tuple(names)(*results)


@functools.cache
def _named_tuple(names: tuple[str, ...]) -> Any:
    cls: Any = cast(Any, collections.namedtuple)("Results", names, rename=True)
    # Pickle would look for the class by its name, which all of them share.
    cls.__reduce__ = lambda results: (_named, (names, tuple(results)))
    return cls


def split_results(schema: Schema, results: Sequence[Any], source: str) -> tuple[Template, list]:
    """The template and the arrays of `results`, which has an entry for each functional return."""
    returns = schema.functional_returns
    results = list(results)
    for index, (declared, result) in enumerate(zip(returns, results)):
        if isinstance(result, tuple) and str(declared.type).endswith("]"):
            results[index] = list(result)
        if declared.role is Role.ATTRIBUTE and any(
            isinstance(leaf, Tracer) for leaf in jax.tree.leaves(result)
        ):
            text = (
                f"{source} computes its `{declared.type}` result from array data, which is not "
                "known at trace time; declare that result as `Scalar`"
            )
            raise ShapeError(message(schema, text))
    template, arrays = Template.split([declared.role for declared in returns], results)
    for array in arrays:
        if not isinstance(array, int | float | complex) and not hasattr(array, "dtype"):
            text = f"{source} returned {describe(array)} where the schema has an array"
            raise ShapeError(message(schema, text))
    return template, arrays


def run_kernel(call: Call, kernel: Kernel, *operands: Any) -> tuple[Template, list[Any]]:
    """Calls a traceable kernel in the current trace."""
    source = f"kernel `{kernel.name}`"

    def unpinned(*args: Any, **kwargs: Any) -> Any:
        # A kernel may call its own operator on other arguments, which its pin would refuse.
        assert callable(kernel.fn)
        with contexts.pins(tuple(pin for pin in contexts.pins.value if pin[0] != call.entry.name)):
            return kernel.fn(*args, **kwargs)

    results = unpack(call.schema, call.apply(unpinned, operands), source)
    template, arrays = split_results(call.schema, results, source)
    with call.settings.reopened():
        return template, [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in arrays]


@compat.cache
def trace_kernel(call: Call, kernel: Kernel, operands: tuple[ShapedArray, ...]) -> Traced:
    """A traceable kernel's jaxpr. Inside `shard_map` it is traced as if there were one device."""
    templates = []

    def flat(*arrays: Any) -> list[Any]:
        template, results = avals.gathering(
            lambda *values: run_kernel(call, kernel, *values), *arrays
        )
        templates.append(template)
        return results

    with compat.check_vma(False):
        jaxpr = trace(call, f"kernel `{kernel.name}`", flat, *map(avals.varying_over, operands))
    return Traced(jaxpr, templates[0])


def trace(call: Call, source: str, fn: Callable[..., Any], *types: Any) -> ClosedJaxpr:
    """The jaxpr of `fn`, which runs the user's code that `source` names."""
    try:
        with call.settings.reopened():
            jaxpr = jax.make_jaxpr(lambda *args: fn(*args))(*types)
    except jax.errors.UnexpectedTracerError as error:
        raise _captured(call, source) from error
    if any(isinstance(constant, Tracer | jax.Ref) for constant in jaxpr.consts):
        raise _captured(call, source)
    return jaxpr


def refuse_captured_tracers(call: Call, source: str, fn: Any) -> None:
    """The check that `trace` makes, for a function that is never traced."""
    captured = gc.get_referents(*(getattr(fn, "__closure__", None) or ()))
    if any(isinstance(value, Tracer) for value in captured):
        raise _captured(call, source)


def _captured(call: Call, source: str) -> ArgumentError:
    text = f"{source} closes over a traced value or a Ref; pass it as an argument of the operator"
    return ArgumentError(message(call.schema, text))


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation of `jaxpr`, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def uses(jaxpr: Any, primitives: frozenset[str]) -> bool:
    return any(eqn.primitive.name in primitives for eqn in equations(jaxpr))
