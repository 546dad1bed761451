"""Kernels in Numba, which run with no Python and no GIL. Numba is imported only to compile one."""

import dataclasses
import importlib
import inspect
import math
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jdispatch.base.tracebacks import boundary
from jdispatch.errors import RegistrationError
from jdispatch.foreign import host
from jdispatch.foreign.host import HostCall
from jdispatch.foreign.numba import installation, interpreter
from jdispatch.foreign.numba.arranging import Arranger, Unsupported
from jdispatch.foreign.numba.layout import Layout
from jdispatch.foreign.numba.record import record
from jdispatch.registry import contexts
from jdispatch.registry.fingerprint import fingerprint
from jdispatch.registry.foreign_kernel import ForeignKernel, KernelCall
from jdispatch.registry.traits import as_names
from jdispatch.schema import Schema, check_order, message, split_arguments

_LEAST_CHUNKS, _MOST_CHUNKS = 8, 64
_BYTES_A_CHUNK = 4096
_SHIPPED = "jdispatch_kernels."


@boundary
def numba_kernel(
    fn: Callable[..., Any] | str | None = None,
    per_row: bool = False,
    *,
    tasks: Callable[..., int] | None = None,
    copies: bool = True,
    flat_batch: bool = False,
    specialize: Callable[..., tuple[Any, ...]] | None = None,
    zeroed: bool = True,
    fastmath: bool | Iterable[str] | None = None,
    boundscheck: bool | None = None,
    dtypes: Iterable[Any] | None = None,
    half_as_bits: bool = False,
) -> Any:
    """Makes a CPU kernel of a function that Numba can compile. Works bare and with options.

    The function gets every argument by position, then the outputs to fill, and returns nothing.

    Args:
        fn: A plain function, an `njit` one, or `"package.module:function"` to import when needed.
        per_row: Call it for each element of the batch axes, on XLA's thread pool.
        tasks: Gets the arguments as `when` does and returns a count. The function is called that
            many times on the thread pool, with the task's number and the count in front.
        copies: Whether each task gets its own copy of a summed result. Turn it off if the tasks
            write to different parts of it.
        flat_batch: Merge the batch axes into exactly one, so that all ranks share one compilation.
        specialize: Gets the arguments as `when` does and returns a tuple of plain values. `fn` is
            then a factory that takes them and returns the kernel, in which they are compile-time
            constants. Each distinct tuple costs one compilation.
        zeroed: Whether outputs arrive zeroed. Turn it off if every element is written.
        fastmath: As for `numba.njit`. Off by default.
        boundscheck: Whether an index out of range raises. On by default.
        dtypes: Pass the kernel over unless the first array's dtype is one of these.
        half_as_bits: Take float16 and bfloat16 arrays, which Numba lacks, as uint16 ones.
    """
    if per_row and tasks is not None:
        raise RegistrationError("a Numba kernel takes `per_row` or `tasks`, not both")
    for name, rule in {"tasks": tasks, "specialize": specialize}.items():
        if rule is not None and not callable(rule):
            raise RegistrationError(f"`{name}` must be a function of the arguments, not {rule!r}")
    options = _options(fastmath=fastmath, boundscheck=boundscheck)
    allowed = None if dtypes is None else _dtypes(dtypes)

    @boundary
    def decorate(fn: Callable[..., Any] | str) -> NumbaKernel:
        host.check_function("numba_kernel", fn)
        return NumbaKernel(
            fn,
            per_row,
            tasks,
            copies,
            flat_batch,
            specialize,
            zeroed,
            options,
            allowed,
            half_as_bits,
        )

    return decorate if fn is None else decorate(fn)


def numba_helper(
    fn: Callable[..., Any] | None = None,
    *,
    fastmath: bool | Iterable[str] | None = None,
    boundscheck: bool | None = None,
    inline: bool | str = False,
    borrows: bool = False,
) -> Any:
    """Marks a plain function as one that Numba kernels may call, and returns it.

    It takes `fastmath` and `boundscheck` from its caller unless it sets them. `inline=True` makes
    LLVM inline it; `inline="always"` makes Numba do so before typing, which compiles more slowly.
    With `borrows=True` it counts no references to arrays, and may neither make nor return one.
    """
    inlining = {"inline": inline} if isinstance(inline, str) else {"forceinline": inline}
    options = _options(fastmath=fastmath, boundscheck=boundscheck, **inlining)
    options |= {"_nrt": False} if borrows else {}

    def decorate(fn: Any) -> Any:
        if not inspect.isfunction(fn):
            raise RegistrationError(f"`numba_helper` takes a plain function, not {fn!r}")
        vars(fn)["__jdispatch_helper__"] = options
        return fn

    return decorate if fn is None else decorate(fn)


def _dtypes(dtypes: Any) -> tuple[np.dtype, ...]:
    try:
        return tuple(map(np.dtype, dtypes if not isinstance(dtypes, str) else [dtypes]))
    except TypeError:
        text = f"`dtypes` is a list such as `[np.float32, np.float64]`, not {dtypes!r}"
        raise RegistrationError(text) from None


def _options(**options: Any) -> dict[str, Any]:
    if isinstance(options["fastmath"], Iterable):
        options["fastmath"] = set(as_names(options["fastmath"]))
    return {name: value for name, value in options.items() if value is not None}


@dataclasses.dataclass(eq=False, repr=False)
class NumbaKernel(ForeignKernel):
    source: Any
    per_row: bool
    tasks: Callable[..., int] | None
    copies: bool
    flat_batch: bool
    specialize: Callable[..., tuple[Any, ...]] | None
    zeroed: bool
    options: dict[str, Any]
    dtypes: tuple[np.dtype, ...] | None
    half_as_bits: bool

    kind = "numba"

    def __post_init__(self) -> None:
        self.needs_batch = self.per_row or self.flat_batch
        is_name = isinstance(self.source, str) and re.fullmatch(r"[\w.]+:\w+", self.source)
        if not is_name and self.specialize is None:
            self.function = _python_function(self.source)

    @property
    def sums_copies(self) -> bool:
        return self.per_row or (self.tasks is not None and self.copies)

    def check(self, schema: Schema) -> None:
        if self.function is None or schema.is_vararg:
            return
        leading = ["task", "n_tasks"] if self.tasks else []
        inputs = [argument.name for argument in schema.arguments]
        outputs = [f"out{n or ''}" for n in range(len(schema.functional_returns))]
        names = [*leading, *inputs, *outputs]
        signature = inspect.signature(self.function, follow_wrapped=False)
        parameters = signature.parameters.values()
        kinds = {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}
        if len(parameters) != len(names) or any(p.kind in kinds for p in parameters):
            text = (
                "a Numba kernel takes every argument by position and then each output, "
                f"({', '.join(names)}), but `{self.function.__name__}` takes {signature}"
            )
            raise RegistrationError(message(schema, text))
        taken = list(signature.parameters)[len(leading) :]
        check_order(schema, inputs, taken, "kernel")
        host.check_outputs_kept(schema, self.function, taken[len(inputs) :])

    def fingerprint(self) -> str:
        return self._digest(exact=True)

    def lasting_fingerprint(self) -> str:
        return self._digest(exact=False)

    def _digest(self, exact: bool) -> str:
        source = self.source
        if self._unusable() is None:
            source = self._resolved()
            is_function = inspect.isfunction(getattr(source, "py_func", source))
            source = record(source, self.options).digest(exact) if is_function else source
        rules = self.per_row, self.tasks, self.copies, self.flat_batch, self.specialize
        types = self.dtypes, self.half_as_bits
        return fingerprint((source, *rules, *types, self.zeroed, installation.is_disabled()))

    def python_code(self) -> Any:
        source: Any = self.source
        if isinstance(source, str):
            module, _, name = source.partition(":")
            source = getattr(sys.modules.get(module), name, None)
        internals = sys.modules.get("jdispatch.foreign.numba.internals")
        extensions = [e.code for e in internals.extensions() if e.is_editable] if internals else []
        return source, self.tasks, self.specialize, *extensions

    def refusal(self, call: KernelCall) -> str | None:
        if why := self._unusable():
            return why
        frame = HostCall(call)
        first = next((slot.dtype for slot in frame.inputs if not slot.is_scalar), None)
        if self.dtypes is not None and first is not None and first not in self.dtypes:
            return f"it takes {', '.join(map(str, self.dtypes))}, not {first}"
        if self.needs_batch and (why := frame.row_refusal()):
            return why
        if self.sums_copies and set(call.summed) & set(call.aliases.values()):
            return "its threads can't share a summed result that is also written to"
        try:
            self._arranger(frame).nodes()
        except Unsupported as unsupported:
            return f"Numba can't hold {unsupported}"
        return None

    def _unusable(self) -> str | None:
        if installation.is_disabled() and self._is_shipped:
            return "Numba is disabled (NUMBA_DISABLE_JIT)"
        return installation.problem()

    @property
    def _is_shipped(self) -> bool:
        """Such a kernel is never run as Python: that would be slow, and help nobody's debugging."""
        name = (
            self.source if isinstance(self.source, str) else getattr(self.source, "__module__", "")
        )
        return str(name).startswith(_SHIPPED)

    def _arranger(self, frame: HostCall) -> Arranger:
        return Arranger(frame, self.per_row, self.zeroed, self.sums_copies, self.half_as_bits)

    def emit(self, call: KernelCall, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        if self.flat_batch:
            return host.emit_with_flat_batch(self._emit, call, operands)
        return self._emit(call, operands)

    def _emit(self, call: KernelCall, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        frame = HostCall(call)
        arranger = self._arranger(frame)
        count, chunks, copies = self._split(frame)
        arguments = arranger.nodes(with_tables=True)
        counter = None if count is None else arranger.count(count)
        layout = Layout(arguments, counter, self.tasks is not None)
        label = host.label(call, "Numba")
        numbers = np.array([chunks, *arranger.numbers], np.int64)
        attributes = {"label": label, "numbers": numbers}
        target = self._target(call, layout, label)
        copies = copies if self.sums_copies else None
        return frame.emit(target, operands, attributes, zeroed=self.zeroed, copies=copies)

    def _split(self, frame: HostCall) -> tuple[Any, int, Any]:
        """How many calls there are, in how many chunks, with how many copies of summed results."""
        call = frame.call
        if self.tasks is not None:
            args, kwargs = split_arguments(call.schema, call.arguments)
            count = self.tasks(*args, **kwargs)
            if jax.export.is_symbolic_dim(count):
                return count, _MOST_CHUNKS, count
            if not isinstance(count, int | np.integer) or count < 0:
                text = f"`tasks` of the kernel `{call.kernel_name}` gave {count!r}, not a count"
                raise RegistrationError(message(call.schema, text))
            return int(count), max(1, min(int(count), 16 * _MOST_CHUNKS)), int(count)
        if not self.per_row:
            return None, 1, None
        rows, size = math.prod(call.batch_shape or ()), frame.size_in_bytes
        if any(map(jax.export.is_symbolic_dim, (rows, size))):
            return rows, _MOST_CHUNKS, _MOST_CHUNKS
        summed = sum(math.prod(frame.outputs[i].shape) * 8 for i in call.summed)
        # Even small rows may be slow, but adding up the copies must stay a small part of the work.
        chunks = min(rows, _MOST_CHUNKS, max(_LEAST_CHUNKS, size // _BYTES_A_CHUNK))
        chunks = max(1, min(chunks, size // (16 * summed)) if summed else chunks)
        return rows, chunks, chunks

    def _resolved(self) -> Any:
        if not isinstance(self.source, str):
            return self.source
        module, _, name = self.source.partition(":")
        try:
            return getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError) as error:
            raise RegistrationError(f"can't load the kernel {self.source!r}: {error}") from error

    def _target(self, call: KernelCall, layout: Layout, label: str) -> str:
        source = self._resolved()
        if self.specialize is not None:
            args, kwargs = split_arguments(call.schema, call.arguments)
            constants = self.specialize(*args, **kwargs)
            if not isinstance(constants, tuple | list):
                text = f"`specialize` of the kernel `{call.kernel_name}` must return a tuple"
                raise RegistrationError(message(call.schema, f"{text}, not {constants!r}"))
            source = source(*constants)
        if self.function is None:
            function = _python_function(source)
            dataclasses.replace(self, source=function, specialize=None).check(call.schema)
        if (contexts.interpreting.value or installation.is_disabled()) and not self._is_shipped:
            return interpreter.target(source, layout, label)
        from jdispatch.foreign.numba import targets  # It needs llvmlite.

        return targets.target(source, self.options, layout, label)


def _python_function(source: Any) -> Any:
    function = getattr(source, "py_func", source)
    if not inspect.isfunction(function):
        raise RegistrationError(
            "`numba_kernel` takes a plain function, an `njit` one or "
            f'"package.module:function", not {source!r}'
        )
    return function
