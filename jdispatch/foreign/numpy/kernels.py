"""Kernels in plain Python, which get NumPy views of XLA's buffers."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdispatch.base.tracebacks import boundary
from jdispatch.errors import RegistrationError
from jdispatch.foreign import host, xla_abi
from jdispatch.foreign.host import HostCall, Slot
from jdispatch.foreign.numpy import handler as numpy_handler
from jdispatch.foreign.numpy import plans
from jdispatch.foreign.numpy.handler import Plan
from jdispatch.registry import carried
from jdispatch.registry.fingerprint import fingerprint
from jdispatch.registry.foreign_kernel import ForeignKernel, KernelCall
from jdispatch.registry.objects import is_handle
from jdispatch.schema import Schema, check_signature, split_arguments


@boundary
def numpy_kernel(
    fn: Callable[..., Any] | None = None, *, zeroed: bool = True, per_block: bool = False
) -> Any:
    """Makes a CPU kernel of a function over NumPy arrays. Works bare and with options.

    The function takes the schema's arguments, with read-only views for arrays that are valid only
    during the call. It returns its results, or fills them in if it has a further parameter `out`.

    Args:
        zeroed: Whether `out` arrives zeroed. Turn it off if every element is written.
        per_block: Flatten the batch axes into one, and call the function on blocks of it from
            several threads. It pays where NumPy releases the GIL.
    """

    @boundary
    def decorate(fn: Callable[..., Any]) -> NumpyKernel:
        host.check_function("numpy_kernel", fn)
        if not callable(fn):
            raise RegistrationError(f"`numpy_kernel` takes a function, not {fn!r}")
        return NumpyKernel(fn, zeroed, per_block)

    return decorate if fn is None else decorate(fn)


class NumpyKernel(ForeignKernel):
    kind = "numpy"
    language = "NumPy"

    def __init__(self, function: Callable[..., Any], zeroed: bool, per_block: bool) -> None:
        self.function, self.zeroed, self.per_block = function, zeroed, per_block
        self.needs_batch = per_block
        self.live_options = zeroed, per_block
        """All that sets it apart besides the function, which programs call as it then is."""
        self._leases: set[plans.Lease] = set()

    def check(self, schema: Schema) -> None:
        extra = ("out",) if self._fills_out(schema) else ()
        check_signature(schema, self.function, "kernel", extra_keywords=extra)
        host.check_outputs_kept(schema, self.function, extra)

    def fingerprint(self) -> str:
        return fingerprint((self.function, self.zeroed, self.per_block))

    @functools.cached_property
    def target(self) -> str:
        # Worked out once: the function itself is called, so a later change can't make it stale.
        name = f"jdispatch_numpy_{self.fingerprint()[:32]}"
        xla_abi.register_target(name, "cpu", execute=numpy_handler.handler)
        return name

    def refusal(self, call: KernelCall) -> str | None:
        if carried.among(call.results) and self._fills_out(call.schema):
            return "it takes `out`, but a handle can only be returned"
        if self.per_block and call.summed:
            return "it works block by block, and a result is a sum over the batch"
        return HostCall(call).row_refusal() if self.per_block else None

    def emit(self, call: KernelCall, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        frame = HostCall(call)
        args, kwargs = split_arguments(call.schema, frame.arguments)
        plan = Plan(
            label=host.label(call, self.language),
            function=self.function,
            args=args,
            kwargs=kwargs,
            inputs=_with_numbers(frame.inputs, jax.tree.leaves(carried.among(frame.arguments))),
            outputs=frame.outputs,
            results=frame.results,
            written=frozenset(call.aliases.values()),
            fills_out=self._fills_out(call.schema),
            zeroed=self.zeroed,
            per_block=self.per_block,
        )
        has_handles = any(map(numpy_handler.is_object, jax.tree.leaves(frame.arguments, is_handle)))
        lease = self.lease(plan, has_handles)
        return frame.emit(
            self.target,
            operands,
            {"plan": np.int64(lease.key)},
            zeroed=self.zeroed or not plan.fills_out,
            keep_alive=lease if has_handles else None,
            retained=lease,
        )

    def lease(self, plan: Plan, has_handles: bool = False) -> plans.Lease:
        """Lets the handler find `plan`."""
        content = fingerprint((self.target, plan.content))
        identity = (
            content,
            id(self.function),
            jax.tree.structure((plan.args, plan.kwargs, plan.results), is_handle),
        )
        # With a handle, no program from another process or an earlier time may hold the key.
        lease = plans.lease(plan, identity, None if has_handles else int(content[:15], 16))
        if not has_handles:
            self._leases.add(lease)
        return lease

    def has_plan(self, key: int) -> bool:
        """Whether `key` names one of its plans that another process can have too."""
        return any(lease.key == key for lease in self._leases)

    def _fills_out(self, schema: Schema) -> bool:
        try:
            parameters = inspect.signature(self.function).parameters
        except ValueError:  # Some built-in functions have no signature.
            return False
        return "out" in parameters and all(a.name != "out" for a in schema.arguments)


def _with_numbers(inputs: list[Slot], of_handles: list[Slot]) -> list[Slot]:
    """Marks the weakly typed tensors that would widen a result as scalars.

    Only a Python number is weak to NumPy. Where that makes no difference, a tensor stays an array.
    """
    tensors = [slot for slot in inputs if slot not in of_handles]
    strong = {s.dtype for s in tensors if not s.is_weak and jnp.issubdtype(s.dtype, jnp.number)}

    def widens(slot: Slot) -> bool:
        is_inexact = jnp.issubdtype(slot.dtype, jnp.inexact)
        return any(
            dtype != slot.dtype and (jnp.issubdtype(dtype, jnp.inexact) or not is_inexact)
            for dtype in strong
        )

    return [
        dataclasses.replace(slot, is_scalar=True)
        if slot.is_weak and not slot.shape and slot in tensors and widens(slot)
        else slot
        for slot in inputs
    ]
