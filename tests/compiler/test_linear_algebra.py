"""Small factorizations agree with LAPACK's, alone and mapped."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import assert_like_xla
from jax.lax import linalg


def matrices(*shape, dtype="float32"):
    real, imag = np.random.default_rng(0).normal(size=(2, *shape))
    return (real + 1j * imag if "complex" in dtype else real).astype(dtype)


@pytest.mark.parametrize(
    ("batch", "size", "dtype"),
    [((), 3, "complex64"), ((), 9, "float64"), ((19,), 4, "float32"), ((2, 9), 6, "float64")],
)
def test_factorizations(batch, size, dtype):
    def fn(a):
        positive = a @ a.mT.conj() + jnp.eye(size, dtype=a.dtype)
        factors = jnp.linalg.cholesky(positive), linalg.lu(a), linalg.lu(a[..., 1:, :])
        return factors, jnp.linalg.solve(positive, a), jnp.linalg.det(a)

    with jax.enable_x64():
        a = matrices(*batch, size, size, dtype=dtype)
        plan = assert_like_xla(fn, a, tolerance=300 * np.finfo(dtype).eps)
    assert bool(plan.cut.axes) == bool(batch)


@pytest.mark.parametrize(("batch", "dtype"), [((), "complex64"), ((9,), "float32")])
def test_every_form_of_triangular_solve(batch, dtype):
    names = "left_side", "lower", "transpose_a", "unit_diagonal"

    def fn(a, b):
        forms = [dict(zip(names, flags)) for flags in itertools.product([False, True], repeat=4)]
        return [
            linalg.triangular_solve(a, b, conjugate_a=n % 3 == 0, **f) for n, f in enumerate(forms)
        ]

    a, b = matrices(2, *batch, 2, 2, dtype=dtype)
    assert_like_xla(fn, a + 3 * np.eye(2, dtype="f"), b)


def test_short_sorts():
    rng = np.random.default_rng(0)
    keys = rng.choice(np.float32([0, -0.0, 1, -np.inf, np.nan, -np.nan]), (2, 19, 11))

    def fn(a, b):
        order = jax.lax.broadcasted_iota("int32", a.shape, 1)
        return jax.lax.sort((a, b, order), num_keys=2), jnp.argsort(a, 0), jnp.argsort(a > 0)

    assert_like_xla(fn, *keys)


@pytest.mark.parametrize("copies", [1, 2])
def test_singular_and_indefinite_matrices(copies):
    a = np.float32(
        [np.zeros((3, 3)), np.ones((3, 3)), np.diag([1, -1, 1]), np.eye(3)[::-1]] * copies
    )
    assert_like_xla(lambda a: (linalg.lu(a), jnp.linalg.cholesky(a), jnp.linalg.slogdet(a)), a)


def test_the_gradient_of_a_gaussian_s_density():
    def density(a, x):
        spread = a @ a.T + jnp.eye(3)
        return jax.scipy.stats.multivariate_normal.logpdf(jnp.linalg.solve(spread, x), x, spread)

    assert_like_xla(jax.vmap(jax.grad(density, (0, 1))), matrices(20, 3, 3), matrices(20, 3))
