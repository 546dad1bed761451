"""What NumPy and Numba kernels share: arrays as they lie in host memory, and making the call."""

import dataclasses
import dis
import itertools
import math
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdispatch.errors import RegistrationError
from jdispatch.primitive.custom_call import CustomCall
from jdispatch.registry.foreign_kernel import KernelCall
from jdispatch.schema import NamedType, Schema, is_key, message

_SCALAR = NamedType("Scalar")


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for one array among a kernel's arguments or results."""

    index: int
    """Its place among the flat operands or the flat results."""
    shape: tuple[Any, ...]
    dtype: np.dtype
    batch_rank: int | None = None
    """How many of its leading axes are batch axes; `None` if it takes no part in the batch."""
    is_scalar: bool = False
    """Whether the schema declares it a `Scalar` or an `int`, not a tensor."""
    is_weak: bool = False

    @property
    def batch_shape(self) -> tuple[Any, ...]:
        return self.shape[: self.batch_rank or 0]

    @property
    def core_shape(self) -> tuple[Any, ...]:
        return self.shape[self.batch_rank or 0 :]


class HostCall:
    """A call with a `Slot` for each array. A PRNG key is its key data, and a symbolic size among
    the attributes is one more operand."""

    def __init__(self, call: KernelCall) -> None:
        self.call = call
        self.inputs: list[Slot] = []
        self.outputs: list[Slot] = []
        self._extra: list[Any] = []
        self._declared: list[jax.ShapeDtypeStruct] = []
        scalars = [_SCALAR in argument.type.walk() for argument in call.schema.arguments]
        scalars += [False] * (len(call.arguments) - len(scalars))
        arguments = [self._with_slots(*pair) for pair in zip(call.arguments, scalars)]
        self.arguments = tuple(_replace(a, jax.export.is_symbolic_dim, self.add) for a in arguments)
        self.results = _replace(call.results, is_array, self._output)

    def _with_slots(self, argument: Any, is_scalar: bool) -> Any:
        def slot(array: jax.ShapeDtypeStruct) -> Slot:
            core_rank = self.call.core_ranks[len(self.inputs)]
            batch_rank = None if core_rank is None else array.ndim - core_rank
            is_number = is_scalar and not array.shape
            self.inputs.append(
                Slot(len(self.inputs), *_in_memory(array), batch_rank, is_number, array.weak_type)
            )
            return self.inputs[-1]

        return _replace(argument, is_array, slot)

    def _output(self, array: jax.ShapeDtypeStruct) -> Slot:
        index, batch = len(self.outputs), self.call.batch_shape
        batch_rank = None if batch is None or index in self.call.summed else len(batch)
        self._declared.append(array)
        self.outputs.append(Slot(index, *_in_memory(array), batch_rank))
        return self.outputs[-1]

    def add(self, value: Any) -> Slot:
        """Appends an array or a symbolic size to the operands."""
        array = jax.eval_shape(lambda: jnp.asarray(value))
        self._extra.append(value)
        self.inputs.append(Slot(len(self.inputs), array.shape, array.dtype, None, not array.shape))
        return self.inputs[-1]

    @property
    def size_in_bytes(self) -> Any:
        slots = (*self.inputs, *self.outputs)
        return sum(math.prod(slot.shape) * slot.dtype.itemsize for slot in slots)

    def row_refusal(self) -> str | None:
        """Why the call can't be cut into rows, if it can't."""
        if self.call.batch_shape is None:
            return "it works row by row, which needs the trait `Batched` or `Elementwise`"
        batches = [slot.batch_shape for slot in self.outputs if slot.batch_rank is not None]
        if any(batch != tuple(self.call.batch_shape) for batch in batches):
            return "it works row by row, and a result does not start with the batch axes"
        return None

    def emit(
        self,
        target: str,
        operands: Sequence[jax.Array],
        attributes: Mapping[str, Any],
        *,
        zeroed: bool,
        copies: Any = None,
        keep_alive: Any = None,
        retained: Any = None,
    ) -> list[jax.Array]:
        """Traces the call. With `copies`, each summed result is the sum of that many."""
        call = self.call
        buffers = [*map(_to_memory, operands), *map(jnp.asarray, self._extra)]
        aliases = dict(call.aliases)
        summed = () if copies is None else call.summed
        results = []
        for slot in self.outputs:
            shape = (copies, *slot.shape) if slot.index in summed else slot.shape
            dtype = np.dtype(np.uint8) if _is_packed(slot.dtype) else slot.dtype
            results.append(jax.ShapeDtypeStruct(shape, dtype))
        if call.poison and not zeroed:
            poison(buffers, aliases, results)
        custom = CustomCall(
            target,
            results,
            attributes,
            aliases,
            call.ordered,
            keep_alive,
            retained,
            call.profile_name,
        )
        values = custom(*buffers) if call.platform == "cpu" else custom.on_host(*buffers)
        for index in summed:
            values[index] = _sum_copies(values[index])
        return [_from_memory(value, array.dtype) for value, array in zip(values, self._declared)]


def _sum_copies(copies: jax.Array) -> jax.Array:
    """By halves, which XLA fuses into one pass. Its own sum over a first axis is far slower."""
    while isinstance(count := copies.shape[0], int) and count > 0 and count % 2 == 0:
        copies = copies[: count // 2] + copies[count // 2 :]
    return copies.sum(0, dtype=copies.dtype)


def emit_with_flat_batch(
    emit: Callable[..., Sequence[jax.Array]], call: KernelCall, operands: Sequence[jax.Array]
) -> list[jax.Array]:
    """Runs `emit` with the batch axes broadcast and merged into one, and then restores them."""
    batch = tuple(call.batch_shape or ())
    rows = math.prod(batch)

    def merged(x: jax.Array, core_rank: int | None) -> jax.Array:
        if core_rank is None:
            return x
        core = x.shape[x.ndim - core_rank :]
        return jnp.broadcast_to(x, (*batch, *core)).reshape(rows, *core)

    operands = list(map(merged, operands, call.core_ranks))
    declared = list(filter(is_array, jax.tree.leaves(call.results)))
    result_shapes = [
        x.shape if index in call.summed else (rows, *x.shape[len(batch) :])
        for index, x in enumerate(declared)
    ]
    shapes = iter([*(x.shape for x in operands), *result_shapes])
    arguments, results = _replace(
        (call.arguments, call.results), is_array, lambda x: x.update(shape=next(shapes))
    )
    flat = dataclasses.replace(call, arguments=arguments, results=results, batch_shape=(rows,))
    return [value.reshape(x.shape) for value, x in zip(emit(flat, operands), declared)]


def poison(buffers: list[Any], aliases: dict[int, int], results: Sequence[Any]) -> None:
    """Gives each result that reuses no operand's buffer a further operand, full of garbage."""
    for index, result in enumerate(results):
        if index not in aliases.values() and not is_key(result.dtype):
            aliases[len(buffers)] = index
            buffers.append(jnp.full(result.shape, _garbage(result.dtype), result.dtype))


def check_function(maker: str, fn: Any) -> None:
    if hasattr(fn, "register_kernel"):
        raise RegistrationError(
            f"`{maker}` takes a function, not {fn!r}; put `@jd.{maker}` below `@jd.op`"
        )


def check_outputs_kept(schema: Schema, function: Any, outputs: Sequence[str]) -> None:
    """Raises if the function binds the name of an output to something else, which fills nothing."""
    code = getattr(getattr(function, "py_func", function), "__code__", None)
    for name in outputs:
        if code and _rebinds(code, name):
            text = (
                f"the kernel assigns to the name `{name}`, which leaves the output unwritten; "
                f"write `{name}[...] = ` to fill it, and give a view of it a name of its own"
            )
            raise RegistrationError(message(schema, text))


def _rebinds(code: types.CodeType, name: str) -> bool:
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for before, instruction in itertools.pairwise(instructions):
        # Since Python 3.13, one instruction may act on two variables.
        actions = re.findall("(STORE|LOAD)_(?:FAST|DEREF)", instruction.opname)
        names = instruction.argval if len(actions) > 1 else [instruction.argval]
        is_in_place = before.opname == "BINARY_OP" and before.argrepr.endswith("=")
        if ("STORE", name) in list(zip(actions, names))[is_in_place:] and not _is_reshape(
            instructions, before, name
        ):
            return True
    inner = (part for part in code.co_consts if isinstance(part, types.CodeType))
    return any(name in part.co_freevars and _rebinds(part, name) for part in inner)


def _is_reshape(instructions: Sequence[dis.Instruction], last: dis.Instruction, name: str) -> bool:
    """Whether the expression that ends with `last` is `name.reshape(...)` or `name.ravel()`."""

    def start(instruction: Any) -> tuple[int, int]:
        return instruction.positions.lineno, instruction.positions.col_offset

    calling = ("PRECALL", "CALL", "KW_NAMES", "CALL_KW")
    parts = [i.argval for i in instructions if start(i) == start(last) and i.opname not in calling]
    return parts in ([name, "reshape"], [name, "ravel"])


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def label(call: KernelCall, kind: str) -> str:
    """How errors name the operator and its kernel."""
    return f"{call.schema.full_name}: the {kind} kernel `{call.kernel_name}`"


def failure(label: str, exception: str) -> str:
    return f"{label} raised {exception}"


def _replace(tree: Any, applies: Any, replacement: Any) -> Any:
    """Replaces some leaves. A tree with none of them is kept, not rebuilt."""
    leaves, structure = jax.tree.flatten(tree)
    if not any(map(applies, leaves)):
        return tree
    return jax.tree.unflatten(structure, [replacement(x) if applies(x) else x for x in leaves])


def _is_packed(dtype: Any) -> bool:
    """Whether XLA puts several elements in a byte, where NumPy gives each its own."""
    return dtype not in (jax.dtypes.float0, np.bool_) and jax.dtypes.itemsize_bits(dtype) < 8


def _nibble(dtype: Any) -> np.dtype:
    return np.dtype(f"uint{jax.dtypes.itemsize_bits(dtype)}")


def _in_memory(array: jax.ShapeDtypeStruct) -> tuple[tuple[Any, ...], np.dtype]:
    if is_key(array.dtype):
        array = jax.eval_shape(jax.random.key_data, array)
    return array.shape, np.dtype(array.dtype)


def _to_memory(operand: jax.Array) -> jax.Array:
    dtype = jax.typeof(operand).dtype
    if is_key(dtype):
        return jax.random.key_data(operand)
    if _is_packed(dtype):
        return jax.lax.bitcast_convert_type(operand, _nibble(dtype)).astype(np.uint8)
    return operand


def _from_memory(value: jax.Array, dtype: Any) -> jax.Array:
    if is_key(dtype):
        return jax.random.wrap_key_data(value, dtype=dtype)
    if _is_packed(dtype):
        return jax.lax.bitcast_convert_type(value.astype(_nibble(dtype)), dtype)
    return value


def _garbage(dtype: np.dtype) -> Any:
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.nan
    return True if dtype.kind == "b" else jnp.iinfo(dtype).max // 3
