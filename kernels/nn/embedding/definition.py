"""`nn::embedding_bag` and the operators of its backward pass."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jdispatch as jd
from jdispatch.simd import task_count

from ..shared.rows import FLOATS, have_one_dtype, larger, widened

Array = jax.Array
_NAME = "nn::embedding_bag"
_MODES = ("sum", "mean", "max")
_BAGS = "Integer<*b n> input, Float<v d> weight, Integer<*b k>? offsets"
_LEAST_ELEMENTS = 64
# The CPU kernel of the gradient counts entries, bags and rows in 32 bits.
_MOST_ENTRIES = (1 << 32) - 1
# XLA does as well on narrower tables, as long as the bags have one length.
_NARROWEST = 8
# The columns that the CPU kernel keeps in registers at once.
_WIDEST_SPAN = 256
# XLA's scatter adds one number after another, which loses digits. So many are added up apart.
_PART = 256


class _Bags:
    """Which bag each entry of `input` falls in. Arrays of entries are (..., entries, columns)."""

    def __init__(
        self,
        input: Array,
        rows: int,
        offsets: Array | None,
        include_last_offset: bool,
        padding_idx: int | None,
    ) -> None:
        input = _wide(input)
        counted = (input >= 0) & (input < rows)
        if padding_idx is not None:
            counted &= input != (padding_idx + rows if padding_idx < 0 else padding_idx)
        self.owners = None
        self.count = _count_bags(offsets, include_last_offset)
        if offsets is not None:
            length = input.shape[-1]
            starts = lax.cummax(jnp.clip(_wide(offsets), 0, length), offsets.ndim - 1)
            mark = _over_batch(lambda row, at: row.at[at].add(1, mode="drop"), input)
            begun = jnp.cumsum(mark(jnp.zeros_like(input, np.int32), starts), -1)
            self.owners = begun[..., None] - 1
            counted &= (self.owners[..., 0] >= 0) & (self.owners[..., 0] < self.count)
        self.input, self.counted = input, counted[..., None]

    def look_up(self, weight: Array) -> Array:
        """Each entry's row, or any row if it does not count."""
        if weight.shape[0] == 0:
            return widened(jnp.zeros((*self.input.shape, weight.shape[1]), weight.dtype))
        return widened(weight.at[self.input].get(mode="clip", wrap_negative_indices=False))

    def look_up_in_parts(self, weight: Array) -> Array:
        """As `look_up`, from copies of the table, so that the gradient is a sum of short sums."""
        rows, entries = weight.shape[0], self.input.size
        if not (isinstance(rows * entries, int) and entries > 2 * rows > 0):
            return self.look_up(weight)
        run = max(rows, _PART)
        copies = jnp.broadcast_to(widened(weight), (-(-entries // run), *weight.shape))
        parts = jnp.arange(entries, dtype=np.int32).reshape(self.input.shape) // run
        place = copies.at[parts, jnp.clip(self.input, 0, rows - 1).astype(np.int32)]
        return place.get(mode="promise_in_bounds")

    def reduce(self, entries: Array, how: str, identity: Any) -> Array:
        """The "sum", "max" or "min" of the entries that count, for each bag."""
        entries = jnp.where(self.counted, entries, identity)
        if self.owners is None and how == "max":
            return lax.reduce(
                entries, np.array(identity, entries.dtype), larger, [entries.ndim - 2]
            )
        if self.owners is None:
            return getattr(jnp, how)(entries, -2, initial=identity)
        segment = getattr(jax.ops, f"segment_{how}")
        length = entries.shape[-2]

        def one_row(entries: Array, owners: Array) -> Array:
            if how == "sum" and isinstance(length, int) and length > _PART:
                parts = owners + 1 + jnp.arange(length, dtype=owners.dtype) // _PART
                count = self.count + 2 + length // _PART
                entries = segment(entries, parts, count)
                owners = jax.ops.segment_max(owners, parts, count)
            return segment(entries, owners, self.count)

        return _over_batch(one_row, self.input)(entries, self.owners[..., 0])

    def spread(self, bags: Array) -> Array:
        """For each entry, the value of its bag."""
        if self.owners is None:
            return bags[..., None, :]
        return jnp.take_along_axis(bags, self.owners, -2, mode="fill", fill_value=0)

    def sizes(self) -> Array:
        return self.reduce(self.counted.astype(np.int32), "sum", 0)


def _count_bags(offsets: Any, include_last_offset: bool) -> Any:
    """How many bags each row of `input` holds."""
    if offsets is None:
        return 1
    if include_last_offset and offsets.shape[-1] == 0:
        raise jd.ShapeError(f"{_NAME}: `include_last_offset` needs at least one offset")
    return offsets.shape[-1] - include_last_offset


def _wide(indices: Array) -> Array:
    """The indices in a dtype that holds any table's size."""
    return indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices


def _over_batch(fn: Any, input: Array) -> Any:
    for _ in input.shape[:-1]:
        fn = jax.vmap(fn)
    return fn


def _pool(bags: _Bags, weight: Array, mode: str, scales: Array | None, choose: bool) -> Array:
    """`choose` is the form to differentiate: a maximum is a choice of one entry."""
    entries = bags.look_up_in_parts(weight) if choose else bags.look_up(weight)
    if scales is not None:
        entries = jnp.where(bags.counted, entries, 0) * widened(scales)[..., None]
    if mode == "max":
        fixed = lax.stop_gradient(entries) if choose else entries
        largest = bags.reduce(fixed, "max", -np.inf)
        if not choose:
            return jnp.where(bags.sizes() > 0, largest, 0)
        places, length = (
            lax.broadcasted_iota(np.int32, fixed.shape, fixed.ndim - 2),
            fixed.shape[-2],
        )
        ties = jnp.where((fixed == bags.spread(largest)) | jnp.isnan(fixed), places, length)
        entries = jnp.where(places == bags.spread(bags.reduce(ties, "min", length)), entries, 0)
    total = bags.reduce(entries, "sum", 0)
    return total / jnp.maximum(bags.sizes(), 1).astype(total.dtype) if mode == "mean" else total


@jd.op(
    f"nn::embedding_bag({_BAGS}=None, *, str mode='mean', Float<*b n>? per_sample_weights=None,"
    " bool include_last_offset=False, int? padding_idx=None) -> Float",
    traits=[jd.traits.Batched],
)
def embedding_bag(
    input: Array,
    weight: Array,
    offsets: Array | None,
    *,
    mode: str,
    per_sample_weights: Array | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Array:
    """The "sum", "mean" or "max" of rows of `weight`, as `torch.nn.functional.embedding_bag`.

    Without `offsets`, the last axis of `input` is one bag, and the result is (..., columns). With
    them, bag `i` runs from `offsets[..., i]` to the next offset or to the end, and the result is
    (..., bags, columns). With `include_last_offset` the last offset only ends a bag.
    `per_sample_weights` scales each entry, in the mode "sum" alone.

    Entries equal to `padding_idx` are left out, also from the count of a mean, and an empty bag
    gives zeros. Compiled code can't raise, so an index outside the table (-1, say) is padding too,
    and an offset is clamped between the one before it and the end. In a maximum NaN wins, and the
    gradient goes to the first entry that attains it. The gradient of `weight` is dense.
    """
    bags = _Bags(input, weight.shape[0], offsets, include_last_offset, padding_idx)
    dtype = jnp.result_type(weight, *jax.tree.leaves(per_sample_weights))
    scales = None if per_sample_weights is None else per_sample_weights.astype(dtype)
    return _pool(bags, weight.astype(dtype), mode, scales, choose=False).astype(dtype)


@jd.op(
    f"nn::embedding_bag_backward(Float<*b m d> grad, {_BAGS}, *, str mode,"
    " Float<*b n>? per_sample_weights, bool include_last_offset, int? padding_idx)"
    " -> Float<v d> dweight",
    traits=[jd.traits.Batched(summed=("dweight",))],
)
def embedding_bag_backward(
    grad: Array,
    input: Array,
    weight: Array,
    offsets: Array | None,
    *,
    mode: str,
    per_sample_weights: Array | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Array:
    """The gradient of `embedding_bag`'s table, given that of its result with an axis of bags."""
    bags = _Bags(input, weight.shape[0], offsets, include_last_offset, padding_idx)
    dtype = jnp.result_type(grad, weight, *jax.tree.leaves(per_sample_weights))
    scales = None if per_sample_weights is None else per_sample_weights.astype(dtype)
    if grad.size == 0:
        return jnp.zeros_like(weight, dtype)
    result, pull = jax.vjp(
        lambda weight: _pool(bags, weight, mode, scales, choose=True), widened(weight.astype(dtype))
    )
    return pull(grad.astype(result.dtype).reshape(result.shape))[0].astype(dtype)


@jd.op(
    f"nn::embedding_bag_sample_backward(Float<*b m d> grad, {_BAGS}, *,"
    " bool include_last_offset, int? padding_idx) -> Float<*b n>",
    traits=[jd.traits.Batched],
)
def sample_backward(
    grad: Array,
    input: Array,
    weight: Array,
    offsets: Array | None,
    *,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Array:
    """The gradient of `embedding_bag`'s `per_sample_weights`, given the same `grad`."""
    bags = _Bags(input, weight.shape[0], offsets, include_last_offset, padding_idx)
    dtype = jnp.result_type(grad, weight)
    if grad.size == 0:
        return jnp.zeros_like(input, dtype)
    grads = widened(grad.astype(dtype))
    grads = grads if offsets is None else bags.spread(grads)
    products = jnp.where(bags.counted, bags.look_up(weight.astype(dtype)) * grads, 0)
    return products.sum(-1).astype(dtype)


def _checked_count(
    weight: Any,
    offsets: Any,
    *,
    include_last_offset: bool,
    padding_idx: int | None,
    mode: str = "sum",
    per_sample_weights: Any = None,
) -> Any:
    """Checks what the schemas can't, and returns the number of bags in each row of `input`."""
    if mode not in _MODES:
        raise jd.ArgumentError(f"{_NAME}: `mode` must be one of {_MODES}, not {mode!r}")
    if per_sample_weights is not None and mode != "sum":
        raise jd.ArgumentError(f"{_NAME}: `per_sample_weights` needs mode='sum', not {mode!r}")
    if padding_idx is not None and not -weight.shape[0] <= padding_idx < weight.shape[0]:
        raise jd.ArgumentError(
            f"{_NAME}: `padding_idx` is {padding_idx}, but `weight` has {weight.shape[0]} rows"
        )
    return _count_bags(offsets, include_last_offset)


def _floats(*arrays: Any, per_sample_weights: Any = None, **_: Any) -> list[Any]:
    return jax.tree.leaves((arrays, per_sample_weights))


@embedding_bag.register_shape_rule
def _pooled(input: Any, weight: Any, offsets: Any, **options: Any) -> Any:
    count = _checked_count(weight, offsets, **options)
    shape = (*input.shape[:-1], *(() if offsets is None else (count,)), weight.shape[1])
    return jax.ShapeDtypeStruct(shape, jnp.result_type(*_floats(weight, **options)))


def _gradient_type(shape: Any, grad: Any, weight: Any, offsets: Any, **options: Any) -> Any:
    if (count := _checked_count(weight, offsets, **options)) != grad.shape[-2]:
        raise jd.ShapeError(f"{_NAME}: `grad` has {grad.shape[-2]} bags, but there are {count}")
    return jax.ShapeDtypeStruct(shape, jnp.result_type(*_floats(grad, weight, **options)))


@embedding_bag_backward.register_shape_rule
def _(grad: Any, input: Any, weight: Any, offsets: Any, **options: Any) -> Any:
    return _gradient_type(weight.shape, grad, weight, offsets, **options)


@sample_backward.register_shape_rule
def _(grad: Any, input: Any, weight: Any, offsets: Any, **options: Any) -> Any:
    return _gradient_type(input.shape, grad, weight, offsets, **options)


def _elements(*arguments: Any, **_: Any) -> Any:
    """How many numbers a call of any of the three looks up."""
    input, weight = arguments[-3:-1]
    return input.size * weight.shape[1]


def _fits(*arguments: Any, **options: Any) -> bool:
    *grad, input, weight, offsets = arguments
    return (
        have_one_dtype(*_floats(*grad, weight, **options))
        and weight.dtype.name in FLOATS
        and all(x.dtype != np.uint64 for x in (input, offsets) if x is not None)
        and isinstance(weight.shape[1], int)
        and (offsets is not None or weight.shape[1] >= _NARROWEST)
        and _elements(*arguments) >= _LEAST_ELEMENTS
        and all(x.size <= _MOST_ENTRIES for x in grad and jax.tree.leaves((input, offsets)))
        and weight.shape[0] <= _MOST_ENTRIES
    )


def _reduces(input: Any, weight: Any, offsets: Any, **options: Any) -> bool:
    is_plain_look_up = offsets is None and input.shape[-1] == 1
    return not is_plain_look_up and _fits(input, weight, offsets, **options)


def _tasks_by_bags(*arguments: Any, **_: Any) -> int:
    input, _weight, offsets = arguments[-3:]
    bags = math.prod(input.shape[:-1]) if offsets is None else offsets.size
    return task_count(_elements(*arguments), bags)


def _tasks_by_rows(grad: Any, input: Any, weight: Any, offsets: Any, **_: Any) -> int:
    # Every task looks through all the indices, which has to stay a small part of the work.
    work = _elements(input, weight, offsets) + weight.size
    return task_count(work, 1 << max(2, work // (64 * input.size)).bit_length() - 1)


def _tasks_by_columns(grad: Any, input: Any, weight: Any, offsets: Any, **_: Any) -> int:
    return task_count(4 * _elements(input, weight, offsets), max(2, weight.shape[1] // 128))


def _constants(input: Any, weight: Any, offsets: Any, *, mode: str, **_: Any) -> tuple[Any, ...]:
    spans = -(-weight.shape[1] // _WIDEST_SPAN)
    return -(-weight.shape[1] // spans), mode == "max", mode == "mean"


def _kernel(name: str, tasks: Any, zeroed: bool = False, **options: Any) -> Any:
    source = f"{__package__}.cpu:{name}"
    return jd.numba_kernel(source, tasks=tasks, zeroed=zeroed, boundscheck=False, **options)


def _cost(*arguments: Any, **options: Any) -> jd.interfaces.Cost:
    """Of the table, only the rows that are looked up are read."""
    input, weight, offsets = arguments[-3:]
    pooled = _pooled(input, weight, offsets, **options)
    size = (_elements(*arguments) + pooled.size) * weight.dtype.itemsize
    return jd.interfaces.Cost(2 * _elements(*arguments), size + input.size * input.dtype.itemsize)


# XLA writes every looked-up row to memory before it reduces them.
embedding_bag.register_kernel("cpu", name="registers", when=_reduces)(
    _kernel("forward", _tasks_by_bags, specialize=_constants)
)
embedding_bag_backward.register_kernel(
    "cpu", name="by_rows", when=lambda *a, mode, **k: mode != "max" and _fits(*a, **k)
)(_kernel("weight_gradient", _tasks_by_rows, copies=False))
embedding_bag_backward.register_kernel(
    "cpu", name="by_columns", when=lambda *a, mode, **k: mode == "max" and _fits(*a, **k)
)(_kernel("max_gradient", _tasks_by_columns, copies=False))
sample_backward.register_kernel("cpu", name="dots", when=_fits)(
    _kernel("sample_gradient", _tasks_by_bags, zeroed=True)
)
embedding_bag.register_interface(jd.interfaces.Cost, _cost)
sample_backward.register_interface(jd.interfaces.Cost, _cost)
embedding_bag_backward.register_interface(jd.interfaces.Cost, lambda *a, **_: 2 * _elements(*a))


@embedding_bag.register_vjp
def _(
    grad: Array,
    output: Array,
    input: Array,
    weight: Array,
    offsets: Array | None,
    *,
    mode: str,
    per_sample_weights: Array | None,
    **layout: Any,
) -> tuple[None, Array, None, Array | None]:
    arguments = grad[..., None, :] if offsets is None else grad, input, weight, offsets
    dweight = embedding_bag_backward(
        *arguments, mode=mode, per_sample_weights=per_sample_weights, **layout
    )
    dscales = None
    if per_sample_weights is not None:
        dscales = sample_backward(*arguments, **layout).astype(per_sample_weights.dtype)
    return None, dweight.astype(weight.dtype), None, dscales
