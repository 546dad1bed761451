"""Solving and factoring batches of matrices."""

import jax.numpy as jnp
from jax import Array, lax

import jdispatch as jd

from .arguments import one_of
from .dtypes import COMPLEX, FLOAT, require, require_same
from .gradients import with_gradient_of

_SINGULAR = "the matrix is singular"


def _require_matrices(x: Array, square: bool = True) -> None:
    require("the matrix", x.dtype, FLOAT, COMPLEX)
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        kind = "square matrices" if square else "matrices"
        raise jd.ShapeError(f"it takes {kind}, but got a tensor of shape {x.shape}")


def _checked(name: str, why: str, result: Array, *arguments: Array) -> Array:
    """`result`. On a CPU it is an error if that is not finite although the arguments are."""
    finite, *given = (jnp.isfinite(x).all() for x in (result, *arguments))
    return jd.ops.prim.checked(result, finite | ~jnp.stack(given).all(), f"aten::{name}: {why}")


def _adjoint(x: Array) -> Array:
    return x.mT.conj()


def _with_one_batch(a: Array, b: Array, left: bool = True) -> tuple[Array, Array]:
    _require_matrices(a)
    _require_matrices(b, square=False)
    require_same(matrix=a, B=b)
    if b.shape[-2 if left else -1] != a.shape[-1]:
        raise jd.ShapeError(f"matrices of shapes {a.shape} and {b.shape} make no linear system")
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return jnp.broadcast_to(a, batch + a.shape[-2:]), jnp.broadcast_to(b, batch + b.shape[-2:])


def _hermitian(x: Array, upper: bool) -> Array:
    """The matrix that one triangle of `x` stands for. Its gradient goes to both, as in PyTorch."""
    _require_matrices(x)
    is_read = jnp.tri(x.shape[-1], dtype=bool)
    whole = jnp.where(is_read.T if upper else is_read, x, _adjoint(x))
    return with_gradient_of(whole, (x + _adjoint(x)) / 2)


@jd.op("aten::linalg_solve(Tensor A, Tensor B, *, bool left=True) -> Tensor")
def solve(a: Array, b: Array, *, left: bool) -> Array:
    """`B` counts as vectors if it has one dimension, or the shape of `A` without the last."""
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    if is_vector and not left:
        raise jd.ShapeError("with `left=False`, `B` must be a matrix; add a dimension to it")
    columns = b[..., None] if is_vector else b
    _, found = _with_one_batch(a, columns, left)
    if found.size:
        found = jnp.linalg.solve(a, columns) if left else jnp.linalg.solve(a.mT, columns.mT).mT
    return _checked("linalg_solve", _SINGULAR, found[..., 0] if is_vector else found, a, b)


@jd.op("aten::linalg_inv(Tensor A) -> Tensor")
def inv(a: Array) -> Array:
    _require_matrices(a)
    return _checked("linalg_inv", _SINGULAR, jnp.linalg.inv(a), a) if a.size else a


@jd.op("aten::linalg_cholesky(Tensor self, *, bool upper=False) -> Tensor")
def cholesky(x: Array, *, upper: bool) -> Array:
    lower = lax.linalg.cholesky(_hermitian(x, upper), symmetrize_input=False)
    lower = _checked("linalg_cholesky", "the matrix is not positive-definite", lower, x)
    return _adjoint(lower) if upper else lower


@jd.op(
    "aten::linalg_solve_triangular(Tensor self, Tensor B, *, bool upper, bool left=True, "
    "bool unitriangular=False) -> Tensor"
)
def solve_triangular(a: Array, b: Array, *, upper: bool, left: bool, unitriangular: bool) -> Array:
    return lax.linalg.triangular_solve(
        *_with_one_batch(a, b, left), left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


@jd.op("aten::linalg_det(Tensor A) -> Tensor")
def det(a: Array) -> Array:
    _require_matrices(a)
    return jnp.linalg.det(a) if a.size else jnp.ones(a.shape[:-2], a.dtype)


@jd.op("aten::linalg_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet)")
def slogdet(a: Array) -> tuple[Array, Array]:
    _require_matrices(a)
    if not a.size:
        return jnp.ones(a.shape[:-2], a.dtype), jnp.zeros(a.shape[:-2], a.real.dtype)
    sign, size = jnp.linalg.slogdet(a)
    return sign, size


def _is_upper(triangle: str) -> bool:
    return one_of("UPLO", triangle.upper(), ("L", "U")) == "U"


@jd.op('aten::linalg_eigh(Tensor self, str UPLO="L") -> (Tensor eigenvalues, Tensor eigenvectors)')
def eigh(x: Array, triangle: str) -> tuple[Array, Array]:
    """An eigenvector's sign may differ from PyTorch's."""
    vectors, values = lax.linalg.eigh(_hermitian(x, _is_upper(triangle)), symmetrize_input=False)
    return values, vectors


@jd.op('aten::linalg_eigvalsh(Tensor self, str UPLO="L") -> Tensor')
def eigvalsh(x: Array, triangle: str) -> Array:
    return jnp.linalg.eigvalsh(_hermitian(x, _is_upper(triangle)))


@jd.op(
    "aten::linalg_svd(Tensor A, bool full_matrices=True, *, str? driver=None)"
    " -> (Tensor U, Tensor S, Tensor Vh)"
)
def svd(a: Array, full: bool, *, driver: str | None) -> tuple[Array, Array, Array]:
    """A singular vector's sign may differ from PyTorch's. Those that `full_matrices` adds have no
    gradient, as in PyTorch."""
    _require_matrices(a, square=False)
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    if not full or a.shape[-1] == a.shape[-2]:
        return u, s, vh
    is_tall = a.shape[-2] > a.shape[-1]
    basis = u if is_tall else _adjoint(vh)
    rest = jnp.linalg.qr(lax.stop_gradient(basis), "complete")[0][..., s.shape[-1] :]
    whole = jnp.concatenate([basis, rest], -1)
    return (whole, s, vh) if is_tall else (u, s, _adjoint(whole))


@jd.op("aten::linalg_svdvals(Tensor A, *, str? driver=None) -> Tensor")
def svdvals(a: Array, *, driver: str | None) -> Array:
    _require_matrices(a, square=False)
    return jnp.linalg.svdvals(a)


@jd.op('aten::linalg_qr(Tensor A, str mode="reduced") -> (Tensor Q, Tensor R)')
def qr(a: Array, mode: str) -> tuple[Array, Array]:
    _require_matrices(a, square=False)
    rows, columns = a.shape[-2:]
    is_complete = one_of("mode", mode, ("reduced", "complete", "r")) == "complete"
    q, r = jnp.linalg.qr(a[..., :rows], "complete" if is_complete and rows > columns else "reduced")
    if columns > rows:  # JAX has no derivative for a wide matrix as a whole.
        r = jnp.concatenate([r, _adjoint(q) @ a[..., rows:]], -1)
    return (jnp.zeros(0, a.dtype) if mode == "r" else q), r
