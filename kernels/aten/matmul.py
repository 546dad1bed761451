"""Matrix products."""

import jax.numpy as jnp
from jax import Array, lax

import jdispatch as jd

from .arguments import require_rank
from .dtypes import COMPLEX, FLOAT, INTEGER, cast, require, require_same, working


def _check(x: Array, other: Array, contracted: int) -> None:
    require_same(first=x, second=other)
    require("the factors", x.dtype, INTEGER, FLOAT, COMPLEX)
    if 0 in (x.ndim, other.ndim) or x.shape[-1] != other.shape[contracted]:
        raise jd.ShapeError(f"tensors of shapes {x.shape} and {other.shape} can't be multiplied")


def _product(x: Array, other: Array, rank: int | None = None) -> Array:
    """`x @ other`, not yet rounded from the working type."""
    if rank is not None:
        require_rank("the first factor", x, rank)
        require_rank("the second factor", other, rank)
        if x.shape[:-2] != other.shape[:-2]:
            raise jd.ShapeError(f"the batches of {x.shape} and {other.shape} differ in size")
    _check(x, other, -min(other.ndim, 2))
    return jnp.matmul(x, other, preferred_element_type=working(x.dtype))


@jd.op("aten::matmul(Tensor self, Tensor other) -> Tensor")
def matmul(x: Array, other: Array) -> Array:
    return cast(_product(x, other), x.dtype)


@jd.op("aten::mm(Tensor self, Tensor mat2) -> Tensor")
def mm(x: Array, other: Array) -> Array:
    return cast(_product(x, other, rank=2), x.dtype)


@jd.op("aten::bmm(Tensor self, Tensor mat2) -> Tensor")
def bmm(x: Array, other: Array) -> Array:
    return cast(_product(x, other, rank=3), x.dtype)


def _add_scaled(x: Array, product: Array, beta: Array, alpha: Array) -> Array:
    beta, alpha = cast(beta, product.dtype), cast(alpha, product.dtype)
    # With `beta` zero, NaNs and infinities in `self` are ignored.
    addend = beta * jnp.where(beta == 0, 0, cast(x, product.dtype))
    # Broadcast last, a bias is still seen as one, and is fused beside a residual.
    return cast(jnp.broadcast_to(addend, product.shape) + alpha * product, x.dtype)


_SCALES = "*, Scalar beta=1, Scalar alpha=1"


@jd.op(f"aten::addmm(Tensor self, Tensor mat1, Tensor mat2, {_SCALES}) -> Tensor")
def addmm(x: Array, mat1: Array, mat2: Array, *, beta: Array, alpha: Array) -> Array:
    require_same(self=x, mat1=mat1)
    return _add_scaled(x, _product(mat1, mat2, rank=2), beta, alpha)


@jd.op(f"aten::baddbmm(Tensor self, Tensor batch1, Tensor batch2, {_SCALES}) -> Tensor")
def baddbmm(x: Array, batch1: Array, batch2: Array, *, beta: Array, alpha: Array) -> Array:
    require_same(self=x, batch1=batch1)
    return _add_scaled(x, _product(batch1, batch2, rank=3), beta, alpha)


@jd.op("aten::linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor")
def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    require_rank("weight", weight, 1, 2)
    require_same(input=x, weight=weight, bias=bias)
    _check(x, weight, -1)
    # For one row of bfloat16, and not for two, XLA's CPU backend copies the weight to float32.
    is_doubled = x.dtype == jnp.bfloat16 and all(size == 1 for size in x.shape[:-1])
    rows = jnp.stack([x, x]) if is_doubled else x
    contraction = ((rows.ndim - 1,), (weight.ndim - 1,)), ((), ())
    out = lax.dot_general(rows, weight, contraction, preferred_element_type=working(x.dtype))
    out = out[0] if is_doubled else out
    return cast(out if bias is None else out + cast(bias, out.dtype), x.dtype)
