"""Chooses the kernel for a call, and says why each other one lost."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import InconclusiveDimensionOperation

from jdispatch.errors import KernelNotFoundError
from jdispatch.registry import tuning
from jdispatch.registry.carried import is_carried
from jdispatch.registry.foreign_kernel import ForeignKernel, KernelCall
from jdispatch.registry.kernel import CATCH_ALL, PLATFORMS, Kernel
from jdispatch.registry.objects import is_handle, traced_on
from jdispatch.registry.table import Table
from jdispatch.schema import describe, message, split_arguments


@dataclasses.dataclass(frozen=True)
class Choice:
    kernel: Kernel | None
    """`None` if no kernel can take the call. `reason` is then the error's message."""
    reason: str
    rejected: Mapping[str, str]
    """Each other kernel's name, and why it lost."""
    widens: bool = False
    """Whether the kernel runs `in_float32`."""

    def require(self) -> Kernel:
        if self.kernel is None:
            raise KernelNotFoundError(self.reason)
        return self.kernel


def refusal(kernel: Kernel, call: KernelCall) -> str | None:
    """Why `kernel` can't take `call`, or `None` if it can. Traces nothing."""
    if not kernel.runs_on(call.platform):
        return f"it does not run on {call.platform}"
    if kernel.when is not None:
        args, kwargs = split_arguments(call.schema, call.arguments)
        try:
            with traced_on(call.arguments):
                if not kernel.when(*args, **kwargs):
                    return "its `when` says no"
        except InconclusiveDimensionOperation:
            return "its `when` can't be decided for symbolic shapes"
        except Exception as error:
            error.add_note(
                f"in the `when` of {call.schema.full_name}'s kernel `{kernel.name}`, which gets "
                "each array's `shape`, `dtype`, `size` and `ndim`, but not its values"
            )
            raise
    if isinstance(kernel.fn, ForeignKernel):
        if kernel.kind != "numpy" and (name := _handle_among(kernel, call)):
            return f"a {kernel.kind} kernel can't take or return a `{name}`"
        return kernel.fn.refusal(dataclasses.replace(call, kernel_name=kernel.name))
    return None


def eligible(table: Table, call: KernelCall) -> list[Kernel]:
    """The kernels that can take `call`, in the order of choice. Those that are opt-in too."""
    return [kernel for kernel in _ranked(table) if refusal(kernel, call) is None]


def choose(
    table: Table,
    call: KernelCall,
    pin: str | None = None,
    is_portable: Callable[[Kernel], bool] | None = None,
) -> Choice:
    """The kernel for `call`. With `is_portable`, one that passes it wins over any that fails."""
    if pin is not None:
        return _pinned(table, call, pin)
    tuned = _tuned(table, call)
    if tuned and (not is_portable or is_portable(tuned.require())):
        return tuned
    rejected: dict[str, str] = {}
    chosen = fallback = None
    for kernel in _ranked(table):
        if chosen and kernel.runs_on(call.platform):
            rejected[kernel.name] = _outranked(kernel, chosen)
        elif why := refusal(kernel, call):
            rejected[kernel.name] = why
        elif kernel.opt_in:
            rejected[kernel.name] = "it runs only when pinned or tuned"
        elif is_portable and not is_portable(kernel):
            rejected[kernel.name] = "an export prefers a portable kernel"
            fallback = fallback or kernel
        else:
            chosen = kernel
    chosen = chosen or fallback
    if chosen is None:
        return _last_resort(table, call, rejected, may_leave=not is_portable)
    rejected.pop(chosen.name, None)
    return Choice(chosen, "first in order", rejected)


def _last_resort(
    table: Table, call: KernelCall, rejected: Mapping[str, str], may_leave: bool
) -> Choice:
    """An opaque kernel in float32; or else, if the call `may_leave` its GPU, a host kernel."""
    places = [call.platform, *["cpu"] * (may_leave and call.platform in PLATFORMS["gpu"])]
    for platform, widens in itertools.product(places, (False, True)):
        seen = dataclasses.replace(in_float32(call) if widens else call, platform=platform)
        is_away = platform != call.platform
        for kernel in eligible(table, seen) if is_away or widens else ():
            suits = kernel.kind in ("numpy", "numba") if is_away else kernel.is_foreign
            if suits and not kernel.opt_in:
                reasons = [_copies(call.platform, seen)] * is_away
                reasons += ["in float32, as none takes half precision"] * widens
                others = {name: why for name, why in rejected.items() if name != kernel.name}
                return Choice(kernel, "; ".join(reasons), others, widens)
    return Choice(None, _no_kernel(table, call, rejected), rejected)


def _copies(platform: str, call: KernelCall) -> str:
    there, back = (
        sum(
            x.size * x.dtype.itemsize
            for x in jax.tree.leaves(tree)
            if isinstance(x, jax.ShapeDtypeStruct)
        )
        for tree in (call.arguments, call.results)
    )
    return f"no {platform} kernel: copies {there} bytes to the host and {back} back"


def in_float32(call: KernelCall) -> KernelCall:
    """The call with float32 in place of float16 and bfloat16."""

    def widened(x: Any) -> Any:
        is_half = isinstance(x, jax.ShapeDtypeStruct) and x.dtype in (jnp.float16, jnp.bfloat16)
        return x.update(dtype=jnp.float32) if is_half else x

    arguments, results = jax.tree.map(widened, (call.arguments, call.results), is_leaf=is_handle)
    return dataclasses.replace(call, arguments=arguments, results=results)


def _handle_among(kernel: Kernel, call: KernelCall) -> str | None:
    """The class of a handle that the kernel can't be given. PyTorch's take a fixed one."""
    leaves = jax.tree.leaves(
        (call.arguments, call.results), lambda x: is_carried(x) or is_handle(x)
    )
    refused = (x for x in leaves if is_carried(x) or (is_handle(x) and kernel.kind != "torch"))
    return next((x.__class__.__name__ for x in refused), None)


def _pinned(table: Table, call: KernelCall, pin: str) -> Choice:
    why = refusal(table.kernels[pin], call) if pin in table.kernels else "it is not registered"
    others = {name: f"`{pin}` is pinned" for name in table.kernels if name != pin}
    if why:
        text = f"the pinned kernel `{pin}` can't run {_signature(call)} on {call.platform}: {why}"
        return Choice(None, message(table.schema, text), {pin: why, **others})
    return Choice(table.kernels[pin], "pinned", others)


def _tuned(table: Table, call: KernelCall) -> Choice | None:
    store = tuning.store()
    if table.schema.full_name not in store.operators:
        return None
    able = eligible(table, call)
    key = tuning.key_of(call, able)
    outcome = store.outcomes.get(key) if key else None
    winner = next((k for k in able if outcome and k.name == outcome.winner), None)
    if outcome is None or winner is None:
        return None
    rejected = {
        name: refusal(kernel, call) or outcome.rejected.get(name) or f"`{winner.name}` was faster"
        for name, kernel in table.kernels.items()
        if kernel is not winner
    }
    return Choice(winner, "tuned", rejected)


def _group(kernel: Kernel) -> int:
    return 3 if kernel.name == CATCH_ALL else {None: 2, "gpu": 1}.get(kernel.platform, 0)


def _ranked(table: Table) -> list[Kernel]:
    newest_first = reversed(list(table.kernels.values()))
    return sorted(newest_first, key=lambda kernel: (_group(kernel), -kernel.priority))


def _outranked(kernel: Kernel, winner: Kernel) -> str:
    if kernel.name == CATCH_ALL:
        return "the catch-all comes last"
    if _group(kernel) != _group(winner):
        return f"`{winner.name}` is registered for {winner.platform}, which is more specific"
    if kernel.priority != winner.priority:
        return f"`{winner.name}` has a higher priority"
    return f"`{winner.name}` is newer"


def _signature(call: KernelCall) -> str:
    return f"({', '.join(map(describe, call.arguments))})"


def _no_kernel(table: Table, call: KernelCall, rejected: Mapping[str, str]) -> str:
    platforms = sorted({kernel.platform or "any" for kernel in table.kernels.values()})
    lines = [
        f"no kernel can run {_signature(call)} on {call.platform}; "
        f"platforms with a kernel: {', '.join(platforms) or 'none'}. "
        f'Add one with `register_kernel("{call.platform}")`',
        *(f"  `{name}`: {why}" for name, why in rejected.items()),
    ]
    return message(table.schema, "\n".join(lines))
