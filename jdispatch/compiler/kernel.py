"""`compiled_kernel`: a JAX function as a CPU kernel of native code."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jdispatch.base import compat
from jdispatch.base.tracebacks import boundary
from jdispatch.errors import RegistrationError, ShapeError
from jdispatch.primitive import avals
from jdispatch.primitive.call import run_user_code
from jdispatch.primitive.tracing import split_results, unpack
from jdispatch.registry.fingerprint import fingerprint
from jdispatch.registry.foreign_kernel import ForeignKernel, KernelCall
from jdispatch.schema import Schema, check_signature, describe, message


@boundary
def compiled_kernel(fn: Callable[..., Any], *, exact: bool = False) -> "CompiledKernel":
    """Makes a CPU kernel that runs the JAX function `fn` as one native function.

    It is passed over for a call that can't be compiled, and `explain` says why. If `exact`, it
    is also passed over if it has a function or a sum that XLA would round in another way.
    """
    if not callable(fn) or isinstance(fn, ForeignKernel):
        raise RegistrationError(
            f"`compiled_kernel` takes a function that JAX can trace, not {fn!r}"
        )
    return CompiledKernel(fn, exact)


@dataclasses.dataclass(eq=False, repr=False)
class CompiledKernel(ForeignKernel):
    function: Any
    exact: bool = False
    _last: threading.local = dataclasses.field(default_factory=threading.local)
    """A call is emitted right after it is checked, and need not be traced and planned again."""

    kind = "compiled"

    def check(self, schema: Schema) -> None:
        check_signature(schema, self.function, "kernel")

    def fingerprint(self) -> str:
        return fingerprint(self.function) + "exact" * self.exact

    def refusal(self, call: KernelCall) -> str | None:
        found = self._native(call)
        self._last.pair = call, found
        return found if isinstance(found, str) else None

    def emit(self, call: KernelCall, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        checked, found = vars(self._last).pop("pair", (None, None))
        return (found if checked == call else self._native(call))(*operands)

    def _native(self, call: KernelCall) -> Any:
        """The compiled function, or why there is none."""
        from jdispatch.compiler import native

        if call.ordered:
            return "compiled code has no side effects"
        found = native.obstacle() or _compiled(_traced(self.function, call), call.profile_name)
        return found if isinstance(found, str) or not self.exact else found.inexactness() or found


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def _traced(fn: Callable[..., Any], call: KernelCall) -> Any:
    tree: Any
    leaves, tree = jax.tree.flatten(call.arguments)
    source = f"kernel `{call.kernel_name}`"

    def flat(*arrays: Any) -> list[Any]:
        supply = iter(arrays)
        values = tree.unflatten([next(supply) if _is_array(x) else x for x in leaves])
        results = unpack(call.schema, run_user_code(call.schema, fn, values), source)
        template, found = split_results(call.schema, results, source)
        found = list(map(jax.numpy.asarray, found))
        shown = (template.fill([avals.struct(jax.typeof(x)) for x in found]), call.results)
        got, expected = (", ".join(map(describe, side)) for side in shown)
        if got != expected:
            text = f"{source} returned {got}, but the operator's result is {expected}"
            raise ShapeError(message(call.schema, text))
        return found

    return compat.without_hijax(jax.make_jaxpr(flat)(*filter(_is_array, leaves)))


def _compiled(jaxpr: Any, name: str) -> Any:
    from jdispatch.compiler import native, survey

    try:
        return survey.obstacle(jaxpr.jaxpr) or native.Native.of(jaxpr, name)
    except native.Unsupported as unsupported:
        return str(unsupported)
