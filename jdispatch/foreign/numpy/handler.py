"""The XLA FFI handler of every NumPy kernel. It runs once a call, so each step counts."""

import ctypes
import dataclasses
import dis
import functools
import gc
import math
import operator
import sys
import threading
import traceback
from _thread import interrupt_main
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jdispatch.foreign import failures, host, xla_abi
from jdispatch.foreign.host import Slot
from jdispatch.foreign.numpy.blocks import in_parallel, thread_count
from jdispatch.foreign.numpy.plans import by_key as _plans
from jdispatch.foreign.numpy.results import Mistake, check_filled, deliver, match
from jdispatch.registry import carried, tokens
from jdispatch.registry.objects import is_handle
from jdispatch.schema import PLAIN, is_key

# The address space as one buffer: indexing it is several times faster than a ctypes struct.
_BASE = 8
_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_PYBUF_READ, _PYBUF_WRITE = 0x100, 0x200
_READ_ONLY, _WRITABLE = (_memory(_BASE, 2**60, access) for access in (_PYBUF_READ, _PYBUF_WRITE))
_WORDS = _READ_ONLY.cast("Q")


def _word(struct: Any, path: str) -> int:
    """With this, the field of the struct at `address` is `_WORDS[(address >> 3) + word]`."""
    return (xla_abi.offset(struct, path) - _BASE) // 8


_EXTENSION = _word(xla_abi.CallFrame, "extension_start")
_ARGS = _word(xla_abi.CallFrame, "args.args")
_RETS = _word(xla_abi.CallFrame, "rets.rets")
_ATTRS = _word(xla_abi.CallFrame, "attrs.attrs")
_VALUE = _word(xla_abi.Scalar, "value")
_DATA = _word(xla_abi.Buffer, "data")
_DIMS = _word(xla_abi.Buffer, "dims")
_ITEM = -_BASE // 8

# Handing the GIL to another thread costs about as much as sorting this many bytes.
_BYTES_A_BLOCK = 1 << 19


@dataclasses.dataclass(eq=False)
class Plan:
    """How to call one function for one set of static arguments, at any sizes."""

    label: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    results: tuple[Any, ...]
    written: frozenset[int]
    fills_out: bool
    zeroed: bool
    per_block: bool

    def __post_init__(self) -> None:
        self._inputs = [(slot.dtype, len(slot.shape)) for slot in self.inputs]
        self._outputs = [(slot.dtype, len(slot.shape)) for slot in self.outputs]
        self._scalars = [slot.index for slot in self.inputs if slot.is_scalar]
        is_zeroed = self.fills_out and self.zeroed
        self._zeroed = [s.index for s in self.outputs if is_zeroed and s.index not in self.written]
        self._positional = [_getter(value) for value in self.args]
        self._named = [(name, _getter(value)) for name, value in self.kwargs.items()]
        result = self.results[0] if len(self.results) == 1 else self.results
        self._out = _getter(result)
        self._is_single = isinstance(result, Slot)
        self._makers = {
            position: tokens.Maker(functools.partial(self._remake, position))
            for position, result in enumerate(self.results)
            if carried.is_carried(result)
        }
        self._copies = bool(self._makers)  # An instance may well keep what it was made from.

    @property
    def content(self) -> Any:
        """All that tells two plans of one function apart."""
        slots = [(len(s.shape), s.dtype, s.batch_rank, s.is_scalar) for s in self.inputs]
        slots += [(len(s.shape), s.dtype, s.batch_rank, False) for s in self.outputs]
        trees = jax.tree.map(_stand_in, (self.args, self.kwargs, self.results), is_leaf=is_handle)
        return self.label, trees, slots, self.written, self.fills_out

    def __call__(self, frame: int) -> str | None:
        """Runs the kernel on the frame's buffers. Returns what went wrong, if anything did."""
        inputs = _views(_WORDS[(frame >> 3) + _ARGS], self._inputs, _READ_ONLY)
        outputs = _views(_WORDS[(frame >> 3) + _RETS], self._outputs, _WRITABLE)
        try:
            for index in self._zeroed:
                outputs[index].fill(0)
            if self._copies:
                self._run_on_copies(inputs, outputs)
            else:
                (self._run_blocks if self.per_block else self._run)(inputs, outputs)
        except Mistake as mistake:
            return f"{self.label} {mistake}"
        except BaseException as error:  # Whatever escaped from here would be read as success.
            inputs += outputs
            del outputs
            return _failure(self.label, error, inputs)
        inputs += outputs
        del outputs
        if _any_held(inputs) and not self._collect(inputs):
            return (
                f"{self.label} kept one of its arrays, or a view of one, beyond the call. "
                "That memory is XLA's and must not be read again: keep a `.copy()` instead"
            )
        return None

    def _collect(self, views: list[Any]) -> bool:
        """Whether only garbage held the views, as when a solver closes over one in a cycle."""
        gc.collect(1)
        if not _any_held(views):
            return True
        # The garbage has grown old. Finding that takes tens of milliseconds, so it is done once.
        gc.collect()
        self._copies = not _any_held(views)
        return self._copies

    def _run_on_copies(self, inputs: list[Any], outputs: list[Any]) -> None:
        inputs = [view.copy() for view in inputs]
        for copy in inputs:
            copy.flags.writeable = False
        filled = [view.copy() for view in outputs] if self.fills_out else outputs
        (self._run_blocks if self.per_block else self._run)(inputs, filled)
        if self.fills_out:
            for output, copy in zip(outputs, filled):
                output[...] = copy

    def _arguments(self, inputs: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        if self._scalars:
            inputs = inputs.copy()
            for index in self._scalars:
                if not inputs[index].ndim:
                    inputs[index] = inputs[index].item()
        args = [getter(inputs) for getter in self._positional]
        return args, {name: getter(inputs) for name, getter in self._named} if self._named else {}

    def _remake(self, position: int, origin: Sequence[Any]) -> Any:
        arrays = (jax.random.key_data(x) if is_key(x.dtype) else x for x in origin)
        args, kwargs = self._arguments([np.array(x, s.dtype) for x, s in zip(arrays, self.inputs)])
        returned = self.function(*args, **kwargs)
        return returned if len(self.results) == 1 else returned[position]

    def _run(self, inputs: list[Any], outputs: list[Any]) -> None:
        args, kwargs = self._arguments(inputs)
        if self.fills_out:
            returned = self.function(*args, **kwargs, out=self._out(outputs))
            if returned is not None:
                check_filled(returned, outputs)
        elif self._is_single:
            deliver(self.function(*args, **kwargs), outputs[0], 0)
        else:
            self._deliver_all(self.function(*args, **kwargs), outputs)

    def _deliver_all(self, returned: Any, outputs: list[Any]) -> None:
        expected = self.results[0] if len(self.results) == 1 else self.results or None
        values: dict[int, Any] = {}
        match(returned, expected, values)
        for position, maker in self._makers.items():
            index = carried.parts(self.results[position])[1].index
            values[index] = maker.add(values[index])
        for index, value in values.items():
            # A view of a written argument would change under the copy of another result.
            if any(np.may_share_memory(value, outputs[i]) for i in self.written - {index}):
                values[index] = value.copy()
        for index, value in values.items():
            deliver(value, outputs[index], index)

    def _run_blocks(self, inputs: list[Any], outputs: list[Any]) -> None:
        arrays, slots = [*inputs, *outputs], [*self.inputs, *self.outputs]
        ranks = {i: s.batch_rank for i, s in enumerate(slots) if s.batch_rank is not None}
        batch = np.broadcast_shapes(*(arrays[i].shape[:rank] for i, rank in ranks.items()))
        rows, size = math.prod(batch), sum(array.nbytes for array in arrays)
        for i, rank in ranks.items():
            core = arrays[i].shape[rank:]
            if arrays[i].shape[:rank] != batch:
                arrays[i] = np.broadcast_to(arrays[i], batch + core)
            arrays[i] = arrays[i].reshape(rows, *core)
        count = max(1, min(rows, size // _BYTES_A_BLOCK, 2 * thread_count()))

        def run(block: int) -> None:
            part = slice(rows * block // count, rows * (block + 1) // count)
            parts = [array[part] if i in ranks else array for i, array in enumerate(arrays)]
            self._run(parts[: len(inputs)], parts[len(inputs) :])

        try:
            in_parallel(run, count)
        finally:
            arrays.clear()  # The pool may hold on to `run` for a moment.
            inputs = outputs = []


def is_object(leaf: Any) -> bool:
    """Whether an argument counts by its identity, not its value."""
    return not isinstance(leaf, (Slot, *PLAIN))


def _stand_in(leaf: Any) -> Any:
    if isinstance(leaf, Slot):
        return "array", leaf.index
    return ("handle", id(leaf)) if is_object(leaf) else ("value", leaf)


def _views(buffers: int, kinds: list[tuple[np.dtype, int]], memory: memoryview) -> list[Any]:
    views = []
    position = (buffers >> 3) + _ITEM
    for dtype, rank in kinds:
        buffer = _WORDS[position] >> 3
        dims = (_WORDS[buffer + _DIMS] >> 3) + _ITEM
        start = (_WORDS[buffer + _DATA] or _BASE) - _BASE
        views.append(np.ndarray(_WORDS[dims : dims + rank].tolist(), dtype, memory, start))
        position += 1
    return views


def _getter(tree: Any) -> Callable[[list[Any]], Any]:
    """A function that puts arrays in the place of the tree's slots."""
    if isinstance(tree, Slot):
        return operator.itemgetter(tree.index)
    if carried.is_carried(tree):
        _, token, origin = carried.parts(tree)
        get_origin = _getter(origin)
        return lambda arrays: tokens.find(arrays[token.index], get_origin(arrays))
    leaves, structure = jax.tree.flatten(tree, lambda x: carried.is_carried(x) or is_handle(x))
    if not any(isinstance(leaf, Slot) or carried.is_carried(leaf) for leaf in leaves):
        return lambda arrays: tree
    getters = list(map(_getter, leaves))
    return lambda arrays: jax.tree.unflatten(structure, [getter(arrays) for getter in getters])


def _any_held(views: list[Any]) -> bool:
    """Whether anything but the list refers to a view. A view of a view counts, as its base."""
    return bool(views) and max(map(sys.getrefcount, views)) > _UNHELD


_UNHELD = max(map(sys.getrefcount, [np.empty(0)]))


class _Interrupted(str):
    """The text of a failure that Ctrl-C caused."""


def _failure(label: str, error: BaseException, views: list[Any]) -> str:
    """The text for XLA. The exception is kept for the caller, unless it leads to XLA's memory."""
    text = host.failure(label, _describe(error))
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
    links, seen = [error], set()
    while links:
        if id(link := links.pop()) not in seen:
            seen.add(id(link))
            traceback.clear_frames(link.__traceback__)
            links += filter(None, (link.__cause__, link.__context__))
    if _any_held(views):
        gc.collect(1)
    if not _any_held(views):
        failures.remember(text, error)
    views.clear()
    return _Interrupted(text) if isinstance(error, KeyboardInterrupt) else text


def _describe(error: BaseException) -> str:
    """The exception's type and message, then the kernel's own frames."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
    summary = "".join(traceback.format_exception_only(error))
    if "read-only" in summary:
        summary += "Its inputs are read-only: work on a `.copy()`.\n"
    return (summary + "".join(traceback.format_list(frames))).rstrip()


class _Thread(threading.local):
    is_known = False


_thread = _Thread()


class _Interrupting(int):
    """An error for XLA that, once ctypes is done with it, signals Ctrl-C again.

    The signal then waits until the failed program has returned, whoever called it.
    """

    __del__ = interrupt_main


def _uninterrupted_entry(fn: Any) -> Any:
    """Has a pending signal raise inside `fn`'s `try`, and not as `fn` is entered.

    There ctypes would swallow the exception, and XLA would go on with unwritten results. Python
    looks for signals at a `RESUME` unless its argument says that it follows a `yield from`.
    """
    start = next(i.offset for i in dis.get_instructions(fn) if i.opname == "RESUME")
    code = bytearray(fn.__code__.co_code)
    code[start + 1] = 2
    fn.__code__ = fn.__code__.replace(co_code=bytes(code))
    return fn


@xla_abi.Handler
@_uninterrupted_entry
def handler(frame: int) -> int | None:
    try:
        if _WORDS[(frame >> 3) + _EXTENSION] and xla_abi.is_metadata_query(frame):
            xla_abi.answer_metadata_query(frame)
            return None
        if not _thread.is_known:
            # Or Python would build and destroy a thread state around each call on XLA's threads.
            ctypes.pythonapi.PyGILState_Ensure()
            _thread.is_known = True
        attribute = _WORDS[(_WORDS[(frame >> 3) + _ATTRS] >> 3) + _ITEM]
        plan = _plans.get(_WORDS[(_WORDS[(attribute >> 3) + _VALUE] >> 3) + _ITEM])
        problem = plan(frame) if plan else "the program's NumPy kernel is not in this process"
        if problem is None:
            return None
    except BaseException as error:  # Such as Ctrl-C between two of the lines above.
        problem = _failure("a NumPy kernel", error, [])
    created = xla_abi.create_error(frame, problem)
    is_signal = (
        type(problem) is _Interrupted and threading.current_thread() is threading.main_thread()
    )
    return _Interrupting(created) if is_signal else created
