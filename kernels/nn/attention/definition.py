"""`nn::attention`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd
from jdispatch.simd import task_count

from ..shared.rows import have_one_dtype, host_kernel, widened
from . import traced as _attention_jax
from .traced import BLOCK, backward_of, with_rank

Array = jax.Array
HEADS = "Float<*b t n h> query, Float<*b s k h> key, Float<*b s k h> value"
_LEAST_PRODUCTS = 1 << 12


@dataclasses.dataclass(frozen=True)
class GroupedHeads(jd.traits.Trait):
    """The heads of `query` fall into equal groups, one for each head of `key`."""

    def verify_call(self, schema: jd.Schema, arguments: Sequence[Any]) -> None:
        named = {argument.name: value for argument, value in zip(schema.arguments, arguments)}
        n, k = named["query"].shape[-2], named["key"].shape[-2]
        if k == 0 or n % k:
            raise jd.ShapeError(
                f"{schema.name}: `query` has {n} heads, which is not a multiple of the {k} of `key`"
            )


@dataclasses.dataclass(frozen=True)
class AllKeysOrNone(jd.traits.Trait):
    """`bias_keys` asks for the whole gradient of a `bias`, or for none of it."""

    def verify_call(self, schema: jd.Schema, arguments: Sequence[Any]) -> None:
        _, _, key, _, bias, *_, bias_keys = arguments
        if bias_keys != 0 and (bias is None or bias_keys != key.shape[-3]):
            raise jd.ShapeError(
                f"{schema.name}: `bias_keys` is {bias_keys}, but must be 0 or, if there is a "
                f"`bias`, the number of keys ({key.shape[-3]})"
            )


@jd.op(
    f"nn::attention({HEADS}, Real<*#b #n #t #s>? bias=None, Bool<*#b #n #t #s>? mask=None, *,"
    " float? scale=None, bool is_causal=False) -> Float<*b t n h>",
    traits=[jd.traits.Batched, GroupedHeads],
    preferred=True,
)
def attention(*arrays: Any, scale: float | None, is_causal: bool) -> Array:
    """`softmax(scale * query @ key.T + bias) @ value`, as `jax.nn.dot_product_attention`.

    There are `t` queries, `s` keys and `h` features. The `n` heads of `query` share the `k` heads
    of `key` and `value`: head `i` uses head `i // (n // k)`. `scale` defaults to `1 / sqrt(h)`.

    `bias` and `mask` broadcast to `[*b, n, t, s]`. A query sees a key where `mask` is true and, if
    `is_causal`, where the key's position is at most its own, both counted from the start.

    A query that sees no key gets the mean of all the values. One whose `bias` is `-inf` for every
    key gets NaN, and with no keys at all the result is 0. A hidden value that is not finite still
    gives NaN. Logits and softmax are in float32, or in float64 for float64 arguments.

    On a CPU, temporary memory grows linearly with `t` and `s`. So it does in the backward pass,
    unless the gradient of `bias` is wanted. The CUDA kernel `"cudnn"` takes half precision and no
    `mask`. It has not been run on a GPU, so it is used only when pinned or tuned.
    """
    return _attention_jax.whole(*arrays, scale=scale, is_causal=is_causal)


@jd.op(
    f"nn::attention_backward(Float<*b t n h> grad, {HEADS}, Real<*#b #n #t #s>? bias,"
    " Bool<*#b #n #t #s>? mask, *, float? scale=None, bool is_causal=False, int bias_keys=0)"
    " -> (Float<*b t n h> dquery, Float<*b s n h> dkey, Float<*b s n h> dvalue,"
    " Float<*b n t bias_keys> dbias)",
    traits=[jd.traits.Batched, GroupedHeads, AllKeysOrNone],
)
def attention_backward(*arrays: Any, **options: Any) -> tuple[Array, ...]:
    """The gradients of `attention`'s arguments, before their sums over shared heads and axes.

    `dbias` is the gradient of the logits of the first `bias_keys` keys: `s` of them, or none.
    """
    return backward_of(_attention_jax.whole)(*arrays, **options)


def _products(query: Any, key: Any, *others: Any, **options: Any) -> int:
    """How many multiplications the logits take."""
    return query.size * key.shape[-3]


def _is_long(query: Any, key: Any, *others: Any, **options: Any) -> bool:
    return bool(query.shape[-3] >= 4 * BLOCK and key.shape[-3] >= 4 * BLOCK)


def _is_worth_a_call(query: Any, key: Any, value: Any, bias: Any, mask: Any) -> bool:
    return have_one_dtype(query, key, value, bias) and _products(query, key) >= _LEAST_PRODUCTS


def _suits_strips(query: Any, key: Any, *others: Any, **options: Any) -> bool:
    return _is_worth_a_call(query, key, *others) and not _has_few_queries(query, key)


def _has_few_queries(query: Any, key: Any) -> bool:
    t, s = query.shape[-3], key.shape[-3]
    return bool(t < 4 or t * s <= 128)


def _suits_decoding(query: Any, key: Any, value: Any, bias: Any, mask: Any, **options: Any) -> bool:
    is_read = key.dtype == value.dtype and key.dtype in (jnp.float32, jnp.bfloat16)
    is_worth_it = _products(query, key) >= _LEAST_PRODUCTS and _has_few_queries(query, key)
    return is_read and is_worth_it and have_one_dtype(query, bias)


def _suits_cudnn(query: Any, key: Any, value: Any, bias: Any, mask: Any, **options: Any) -> bool:
    # cuDNN turns a mask into a bias, which is another thing for a query that sees no key.
    (t, _, h), s = query.shape[-3:], key.shape[-3]
    return (
        have_one_dtype(query, key, value, bias)
        and query.dtype in (jnp.float16, jnp.bfloat16)
        and mask is None
        and not options.get("bias_keys")
        and _products(query, key) > 0
        and (t, s) != (1, 1)
        and h % 8 == 0
        and h <= 128
        and (bias is None or t % 2 == s % 2 == 0)
    )


def _after_grad(function: Any) -> Any:
    return lambda grad, *arrays, **options: function(*arrays, **options)


def _forward_tasks(query: Any, key: Any, *others: Any, **options: Any) -> int:
    # A task copies each head's keys and values, so it needs many queries to use them on.
    *batch, t, n, _ = query.shape
    return task_count(_products(query, key) // 4, math.prod(batch) * n * -(-t // 256))


def _decoding_tasks(query: Any, key: Any, *others: Any, **options: Any) -> int:
    return task_count(2 * _products(query, key), math.prod(query.shape[:-1]))


def _backward_tasks(grad: Any, query: Any, key: Any, *others: Any, **options: Any) -> int:
    return task_count(_products(query, key) // 2, math.prod(query.shape[:-3]) * query.shape[-2])


# What is left without Numba, and for dtypes other than float32.
attention.register_kernel("cpu", name="blocked", when=_is_long)(_attention_jax.blocked)
attention_backward.register_kernel("cpu", name="blocked", when=_after_grad(_is_long))(
    backward_of(_attention_jax.blocked)
)

attention.register_kernel("cpu", name="strips", when=_suits_strips)(
    host_kernel("attention.cpu:forward", _forward_tasks)
)
attention.register_kernel("cpu", name="few_queries", when=_suits_decoding)(
    host_kernel(
        "attention.cpu_decoding:forward", _decoding_tasks, half_as_bits=True,
        specialize=lambda query, key, *_, **__: (bool(key.dtype == jnp.bfloat16),),
    )
)  # fmt: skip


def _is_half(query: Any, key: Any, value: Any, bias: Any, mask: Any, **options: Any) -> bool:
    return bool(query.dtype.itemsize == 2 and _is_worth_a_call(query, key, value, bias, mask))


@attention.register_kernel("cpu", name="widened", when=_is_half)
def _(query: Array, key: Array, value: Array, bias: Any, mask: Any, **options: Any) -> Array:
    """A CPU multiplies in float32 anyway. A long cache of bfloat16 is read as it is."""
    dtype, (query, bias) = query.dtype, jax.tree.map(widened, (query, bias))
    if not _suits_decoding(query, key, value, bias, mask):
        key, value = widened(key), widened(value)
    return attention(query, key, value, bias, mask, **options).astype(dtype)


attention_backward.register_kernel(
    "cpu",
    name="strips",
    when=lambda grad, query, *others, **options: (
        have_one_dtype(grad, query) and _suits_strips(query, *others)
    ),
)(host_kernel("attention.cpu:backward", _backward_tasks))

attention.register_kernel("cuda", name="cudnn", when=_suits_cudnn, opt_in=True)(
    _attention_jax.cudnn
)
attention_backward.register_kernel(
    "cuda", name="cudnn", when=_after_grad(_suits_cudnn), opt_in=True
)(backward_of(_attention_jax.cudnn))

attention.register_interface(jd.interfaces.Cost, lambda *arrays, **options: 4 * _products(*arrays))
attention_backward.register_interface(
    jd.interfaces.Cost, lambda grad, *arrays, **options: 10 * _products(*arrays)
)
attention.register_interface(jd.interfaces.Autocast, jd.interfaces.Autocast.LOWER)


@attention.register_vjp
def _(
    grad: Array,
    output: Array,
    query: Array,
    key: Array,
    value: Array,
    bias: Any,
    mask: Any,
    *,
    needs_grad: Sequence[Any],
    **options: Any,
) -> tuple[Array | None, ...]:
    wants_bias = bias is not None and needs_grad[3]
    dquery, dkey, dvalue, dbias = attention_backward(
        grad, query, key, value, bias, mask, bias_keys=key.shape[-3] if wants_bias else 0, **options
    )
    *leading, k, h = key.shape
    groups = (*leading, k, query.shape[-2] // k, h)
    if wants_bias:
        shared = [axis for axis, size in enumerate(with_rank(bias, dbias.ndim).shape) if size == 1]
        dbias = dbias.sum(shared, keepdims=True).reshape(bias.shape).astype(bias.dtype)
    return (
        dquery.astype(query.dtype),
        dkey.reshape(groups).sum(-2).astype(key.dtype),
        dvalue.reshape(groups).sum(-2).astype(value.dtype),
        dbias if wants_bias else None,
        None,
    )
