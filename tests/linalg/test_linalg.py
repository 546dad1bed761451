"""The `linalg` kernels leave small residuals on hard matrices, and have JAX's derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from array_samples import accelerated, precision
from checks import assert_close, assert_within, normal

import jdispatch as jd

pytest.importorskip("numba")

linalg = jd.ops.linalg


def hard_matrices(dtype, m, n):
    """Random, ill-conditioned, huge, tiny and permuted ones; then, from 40 on, singular ones."""
    rng, k, info = np.random.default_rng(0), min(m, n), np.finfo(dtype)
    a = rng.standard_normal((60, m, n))
    u, _, vh = np.linalg.svd(a, full_matrices=False)
    a[10:20] = (u * np.geomspace(1, 300 * info.eps, k))[10:20] @ vh[10:20]
    a[20:25] = u[20:25] @ vh[20:25]
    a[25:30] *= info.max**0.7
    a[30:35] *= info.tiny**0.7
    a[35:40] = [rng.permutation(np.eye(max(m, n)))[:m, :n] for _ in range(5)]
    a[40:50] = a[40:50, :, :1] @ a[40:50, :1]
    a[50:55, :, 0], a[55:58], a[58:] = 0, 0, 1
    return a.astype(dtype)


@functools.cache
def lanes(operator, types, **options):
    lowered = jax.jit(functools.partial(operator, **options)).lower(*types)
    assert "@jdispatch_compiled" in lowered.as_text()
    return lowered.compile()


def run(operator, *arrays, **options):
    with precision(arrays[0].dtype):
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
        results = lanes(operator, types, **options)(*arrays)
        return jax.tree.map(lambda x: np.asarray(x, np.longdouble), results)


def peak(a):
    return abs(a).max((-2, -1), keepdims=True)


def assert_residual(actual, exact, scale, dtype):
    assert (abs(actual - exact) <= 25 * np.finfo(dtype).eps * scale).all()


def assert_orthonormal(columns, dtype):
    assert_residual(columns.mT @ columns, np.eye(columns.shape[-1]), 1, dtype)


SQUARES = [("float32", 1), ("float32", 3), ("float64", 4)]


@pytest.mark.parametrize("dtype, n", SQUARES)
def test_solve_and_inv(dtype, n):
    a, b = hard_matrices(dtype, n, n), np.asarray(normal(60, n, 2), dtype)
    for x, right in (
        (run(linalg.solve, a, b), b),
        (run(linalg.inv, a), b[..., :1] * 0 + np.eye(n)),
    ):
        assert_residual(a[:40] @ x[:40], right[:40], peak(a[:40]) * peak(x[:40]), dtype)
        assert not np.isfinite(x[50:58]).all((1, 2)).any()


@pytest.mark.parametrize("dtype, n", SQUARES)
def test_det(dtype, n):
    a = np.delete(hard_matrices(dtype, n, n), range(25, 35), 0)
    big = np.finfo(dtype).max ** 0.6
    a[0] = np.diag([big, big, 1 / big, 1, 1][:n])
    scale = np.linalg.norm(a[1:].astype(float), axis=-1).prod(-1)
    actual = run(linalg.det, a)
    assert_residual(actual[1:], np.linalg.det(a[1:].astype(float)), scale, dtype)
    assert_residual(actual[0], big, big, dtype)


@pytest.mark.parametrize("dtype, n", SQUARES[1:])
def test_cholesky_and_triangular_solve(dtype, n):
    a = hard_matrices(dtype, n, n)[:25]
    a = a @ a.mT + 100 * np.finfo(dtype).eps * np.eye(n, dtype=dtype)
    a[-1, -1, -1] = -1
    factor = run(linalg.cholesky, a)
    assert_residual(factor[:-1] @ factor[:-1].mT, a[:-1], peak(a[:-1]), dtype)
    assert np.isnan(factor[-1][np.tril_indices(n)]).all() and not np.triu(factor, 1).any()
    x = run(linalg.triangular_solve, a, a, lower=True)
    assert_residual(np.tril(a) @ x, a, peak(a) * peak(x), dtype)


@pytest.mark.parametrize("dtype, m, n", [("float32", 3, 3), ("float32", 2, 3), ("float64", 4, 3)])
def test_qr_and_svd(dtype, m, n):
    a = hard_matrices(dtype, m, n)
    q, r = run(linalg.qr, a)
    assert_residual(q @ r, a, peak(a), dtype)
    assert_orthonormal(q, dtype)
    assert not np.tril(r, -1).any()
    assert_within(r[:10], np.linalg.qr(a[:10].astype(float)).R, 1e-4)
    u, s, vh = run(linalg.svd, a)
    assert_residual(u * s[:, None] @ vh, a, peak(a), dtype)
    assert_residual(s, np.linalg.svdvals(a.astype(float)), peak(a)[:, 0], dtype)
    assert_orthonormal(u, dtype)
    assert_orthonormal(vh.mT, dtype)


@pytest.mark.parametrize("dtype, n", SQUARES)
def test_eigh(dtype, n):
    a = hard_matrices(dtype, n, n)
    a[10:25] = a[10:25] @ a[10:25].mT
    values, vectors = run(linalg.eigh, a)
    a = (a + a.mT).astype(float) / 2
    assert_residual(a @ vectors, vectors * values[:, None], peak(a), dtype)
    assert_residual(values, np.linalg.eigvalsh(a), peak(a)[:, 0], dtype)
    assert_orthonormal(vectors, dtype)


@pytest.mark.parametrize("name", ["eigh", "svd", "inv"])
def test_a_bad_matrix_spoils_no_other(name):
    a = hard_matrices("float32", 3, 3)
    clean = jax.tree.leaves(run(getattr(linalg, name), a))
    a[3, 0, 0], a[4, 1, 0] = np.nan, np.inf
    for spoiled, expected in zip(jax.tree.leaves(run(getattr(linalg, name), a)), clean):
        assert np.isnan(spoiled[3]).any()
        np.testing.assert_array_equal(*(np.delete(x, [3, 4], 0) for x in (spoiled, expected)))


SPREAD = 0.2 * normal(60, 3, 3) + jnp.diag(jnp.array([2.0, 4, 7]))
RIGHT = normal(60, 3, 2, seed=1)


def _signed(vectors):
    return jnp.sign(jnp.take_along_axis(vectors, abs(vectors).argmax(-1, keepdims=True), -1))


def plain_eigh(a):
    values, vectors = jnp.linalg.eigh(a)
    return values, vectors * _signed(vectors.mT).mT


def plain_svd(a):
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    return u * _signed(vh).mT, s, vh * _signed(vh)


@pytest.mark.parametrize(
    "name, plain, arguments",
    [
        ("solve", jnp.linalg.solve, (SPREAD, RIGHT)),
        ("inv", jnp.linalg.inv, (SPREAD,)),
        ("matmul", jnp.matmul, (SPREAD, RIGHT)),
        ("cholesky", jnp.linalg.cholesky, (SPREAD,)),
        ("qr", jnp.linalg.qr, (SPREAD[..., :2],)),
        ("eigh", plain_eigh, (SPREAD,)),
        ("svd", plain_svd, (SPREAD[:, :2],)),
    ],
)
def test_derivatives_agree_with_jnp(name, plain, arguments):
    def derivatives(fn):
        def flat(*xs):
            return jax.tree.leaves(fn(*xs))

        def both_modes(*xs):
            values, tangents = jax.jvp(flat, xs, jax.tree.map(lambda x: jnp.cos(9 * x), xs))
            return values, tangents, jax.vjp(flat, *xs)[1](tangents)

        # The rules are the same for a batch too small for the kernels.
        return jax.jit(both_modes)(*(x[:2] for x in arguments))

    assert_close(derivatives(getattr(linalg, name)), derivatives(plain), 2e-4, 0.1)


ROUTED = {
    "product": (lambda a: jnp.einsum("bij,bik->bkj", a, RIGHT), "matmul"),
    "qr with more columns": (lambda a: jnp.linalg.qr(a[..., :2], "complete"), ""),
    "eigenvalues": (
        lambda a: jnp.linalg.eigvalsh(a[:, 1:, 1:], "U", symmetrize_input=False),
        "eigh",
    ),
    "singular values": (lambda a: jnp.linalg.svdvals(a[:, 1:, 1:]), "svd"),
    "vectors keep their signs": (lambda a: [f(a) for f in (jnp.linalg.eigh, jnp.linalg.svd)], ""),
    "compiled as a whole": (lambda a: jnp.linalg.cholesky(a @ a.mT), ""),
}


@pytest.mark.parametrize("name", ROUTED)
def test_routes(name):
    fn, calls = ROUTED[name]
    assert_close(*accelerated(fn, SPREAD, calls=calls))


def test_qr_has_the_signs_of_lapack_where_rounding_decides_them():
    rng = np.random.default_rng(0)
    ties = rng.choice(np.float32([0, -0.0, 1, -1, 2, 0.1]), (2000, 4, 4))
    ties[:500, 2:, :2] = 0
    a = np.concatenate([ties, hard_matrices("float32", 4, 4)[:25], normal(975, 4, 4)])
    fast = jax.jit(jd.accelerate(jnp.linalg.qr)).lower(a)
    assert "@jdispatch_compiled" in fast.as_text()
    (q, r), expected = fast.compile()(a), jnp.linalg.qr(a)
    assert_within(r, expected.R, 1e-4)
    assert_within(q, expected.Q, 0.02)
    assert linalg.qr_draft(a)[2][-975:].mean() < 0.01


def test_plain_code_leaves_small_residuals_when_it_is_compiled():
    dtype, n = "float32", 5

    def plain(a, b):
        return jnp.linalg.solve(a, b), jax.lax.linalg.lu(a)

    a, b = hard_matrices(dtype, n, n), np.asarray(normal(60, n, 2), dtype)
    with precision(dtype):
        fast = jax.jit(jd.accelerate(plain)).lower(a, b)
        assert "lapack" not in fast.as_text()
        x, (lu, _, order) = jax.tree.map(np.asarray, fast.compile()(a, b))
    x, lu = x.astype(np.longdouble), lu.astype(np.longdouble)
    assert_residual(a[:40] @ x[:40], b[:40], peak(a[:40]) * peak(x[:40]), dtype)
    assert not np.isfinite(x[50:58]).all((1, 2)).any()
    product = (np.tril(lu, -1) + np.eye(n)) @ np.triu(lu)
    assert_residual(product, np.take_along_axis(a, order[..., None], 1), peak(a), dtype)


def test_code_that_picks_entries_of_many_matrices_is_compiled():
    a = normal(301, 3, 3)
    fast = jax.jit(jd.accelerate(jnp.linalg.det))
    assert "compiled" in jd.explain(fast, a).findings[0].text
    assert_within(fast(a), np.linalg.det(np.asarray(a, float)), 1e-5)
