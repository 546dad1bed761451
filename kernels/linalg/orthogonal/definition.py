"""`linalg::qr`, `eigh` and `svd`."""

from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

from ..lanes import BATCHED, are_small, register_lanes
from ..solving.definition import triangular_solve
from . import cpu

Array = jax.Array
_REDONE = 16


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


def _inverse(x: Array) -> Array:
    """`1 / x`, but 0 for 0: a direction that the matrix does not determine has no derivative."""
    return jnp.where(x == 0, 0, 1 / jnp.where(x == 0, 1, x))


def _signs(rows: Array) -> Array:
    """That of the first entry of the greatest magnitude in each row."""
    if not rows.size:
        return jnp.ones((*rows.shape[:-1], 1), rows.dtype)
    return jnp.sign(jnp.take_along_axis(rows, abs(rows).argmax(-1, keepdims=True), -1))


@jd.op("linalg::qr(Float<*b m n> a) -> (Float<*b m min(m,n)> q, Float<*b min(m,n) n> r)", BATCHED)
def qr(a: Array) -> tuple[Array, Array]:
    """Orthonormal columns and an upper triangle whose product is `a`, as `jnp.linalg.qr`."""
    q, r = jnp.linalg.qr(a)
    return q, r


@jd.op(
    "linalg::qr_draft(Float<*b m n> a)"
    " -> (Float<*b m min(m,n)> q, Float<*b min(m,n) n> r, Bool<*b> is_doubtful)",
    BATCHED,
)
def qr_draft(a: Array) -> tuple[Array, Array, Array]:
    """A step of `qr`: the factors, and for which matrices a sign may not be LAPACK's."""
    return *jnp.linalg.qr(a), jnp.zeros(a.shape[:-2], bool)


register_lanes(qr_draft, cpu.qr, flops=4)
qr.register_interface(jd.interfaces.Cost, lambda a: 4 * a.size * min(a.shape[-2:]))


@qr.register_kernel("cpu", name="lanes", when=are_small)
def _(a: Array) -> tuple[Array, Array]:
    """LAPACK does the doubtful ones again, in large turns and then in small ones."""
    flat = a.reshape(-1, *a.shape[-2:])
    *factors, is_doubtful = qr_draft(flat)
    [places] = jd.ops.array.nonzero(is_doubtful, len(flat))

    def again(size: int, first: Array, state: Any) -> Any:
        def step(turn: Array, factors: list[Array]) -> list[Array]:
            at = jax.lax.dynamic_slice_in_dim(places, first + turn * size, size)
            return [old.at[at].set(x) for old, x in zip(factors, jnp.linalg.qr(flat[at]))]

        turns = (count - first + _REDONE - 1) // size
        return first + turns * size, jax.lax.fori_loop(0, turns, step, state)

    count, done = is_doubtful.sum(dtype="int32"), jnp.int32(0)
    for size in sorted({max(len(flat) // 16, _REDONE), _REDONE}, reverse=True):
        done, factors = again(size, done, factors)
    q, r = (x.reshape(*a.shape[:-2], *x.shape[1:]) for x in factors)
    return q, r


@qr.register_jvp
def _(tangents: tuple[Array], output: tuple[Array, Array], a: Array) -> tuple[Array, Array]:
    (q, r), [da] = output, tangents
    k = q.shape[-1]
    inverse = triangular_solve(r[..., :k], jnp.zeros_like(r[..., :k]) + jnp.eye(k, dtype=a.dtype))

    @jd.accelerate
    def linear(q: Array, r: Array, inverse: Array, da: Array) -> tuple[Array, Array]:
        moved = _product(da[..., :k], inverse)
        inside = _product(q.mT, moved)
        turn = jnp.tril(inside, -1) - jnp.tril(inside, -1).mT
        return moved + _product(q, turn - inside), jnp.triu(_product(q.mT, da) - _product(turn, r))

    return linear(q, r, inverse, da)


@jd.op("linalg::eigh(Float<*b n n> a) -> (Float<*b n> values, Float<*b n n> vectors)", BATCHED)
def eigh(a: Array) -> tuple[Array, Array]:
    """The eigenvalues, ascending, and eigenvectors of a symmetric matrix, as `jnp.linalg.eigh`.

    It takes the mean of `a` and its transpose. The vectors are columns. Unlike in `jnp`, the entry
    of the greatest magnitude in each is positive.
    """
    values, vectors = jnp.linalg.eigh(a)
    return values, vectors * _signs(vectors.mT).mT


register_lanes(eigh, cpu.eigh, flops=30, largest=6)


@eigh.register_jvp
def _(tangents: tuple[Array], output: tuple[Array, Array], a: Array) -> tuple[Array, Array]:
    @jd.accelerate
    def linear(values: Array, vectors: Array, da: Array) -> tuple[Array, Array]:
        inside = _product(vectors.mT, _product((da + da.mT) * 0.5, vectors))
        turn = inside * _inverse(values[..., None, :] - values[..., None])
        return _diagonal(inside), _product(vectors, turn)

    return linear(*output, tangents[0])


def _diagonal(x: Array) -> Array:
    return jnp.where(jnp.eye(x.shape[-1], dtype=bool), x, 0).sum(-1)


@jd.op(
    "linalg::svd(Float<*b m n> a)"
    " -> (Float<*b m min(m,n)> u, Float<*b min(m,n)> s, Float<*b min(m,n) n> vh)",
    BATCHED,
)
def svd(a: Array) -> tuple[Array, Array, Array]:
    """The singular values, descending, and vectors, as `jnp.linalg.svd(a, full_matrices=False)`.

    Unlike there, the entry of the greatest magnitude in each row of `vh` is positive.
    """
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    return u * _signs(vh).mT, s, vh * _signs(vh)


register_lanes(svd, cpu.svd, flops=40, largest=6)


@svd.register_jvp
def _(tangents: tuple[Array], output: tuple[Array, Array, Array], a: Array) -> tuple[Array, ...]:
    def turned(u: Array, s: Array, moved: Array, inside: Array) -> Array:
        """The tangent of one side's vectors. `moved` is `da` times the other side's."""
        scaled, row = inside * s[..., None, :], s[..., None, :]
        turn = (scaled + scaled.mT) * _inverse((row - row.mT) * (row + row.mT))
        if u.shape[-1] == u.shape[-2]:
            return _product(u, turn)
        return _product(u, turn) + (moved - _product(u, inside)) * _inverse(row)

    @jd.accelerate
    def linear(u: Array, s: Array, vh: Array, da: Array) -> tuple[Array, ...]:
        moved = _product(da, vh.mT)
        inside = _product(u.mT, moved)
        dv = turned(vh.mT, s, _product(da.mT, u), inside.mT)
        return turned(u, s, moved, inside), _diagonal(inside), dv.mT

    return linear(*output, tangents[0])
