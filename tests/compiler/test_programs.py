"""Programs that random ones seldom hit on: shared sums, updates in place, and odd sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import normal
from compiling import assert_like_xla
from jax import lax

import jdispatch as jd


def test_a_loop_sums_over_its_batch_from_a_start_that_is_not_zero():
    def fn(x, start):
        def step(state, _):
            x, total = state
            return (jnp.sin(x), total[::-1] / 2 + x.sum(0) + 1), None

        x, total = lax.scan(step, (x, start), length=50)[0]
        return x, jnp.tanh(total / 999)

    plan = assert_like_xla(fn, normal(1003, 3), normal(3, seed=1))
    assert plan.sums and plan.chunks > 1


@pytest.mark.parametrize("use", [lambda total: total // 3, lambda total: total * total % 7])
def test_a_sum_that_a_loop_needs_whole_is_not_shared_out(use):
    def fn(x):
        def step(state, _):
            return (state[0] * 5 % 11, state[1] + use(state[0].sum())), None

        return lax.scan(step, (x, 0), length=50)[0]

    assert_like_xla(fn, np.arange(4001, dtype=np.int32))


def test_carries_that_swap_and_read_each_other():
    def step(i, state):
        a, b, c = state
        updated = a.at[i].set(b[i + 1])
        return b, updated, lax.cond(i % 2 == 0, lambda: c.at[i].add(a[i]), lambda: c[::-1] + a)

    assert_like_xla(lambda *state: lax.fori_loop(0, 7, step, state), *normal(3, 150))


def test_stencils():
    def step(_, u):
        around = sum(jnp.roll(u, shift, axis) for shift in (1, -2) for axis in (0, 1))
        return jnp.pad(around[1:-1, ::2] / 4, ((2, 0), (9, 9)), constant_values=1)

    assert_like_xla(
        jax.value_and_grad(lambda u: (lax.fori_loop(0, 3, step, u) ** 2).sum()), normal(21, 37)
    )


def test_arrays_with_no_elements():
    def fn(none, x):
        looped = lax.fori_loop(0, 3, lambda _, s: (s[0] * 2, s[1] + s[0].sum(0)), (none, x))
        return looped, none.argmax(1), none.T @ none, jnp.concatenate([none, x[None]])

    assert_like_xla(fn, np.zeros((0, 4), "f"), normal(4))


@pytest.mark.parametrize("fill", [np.nan, np.inf, -np.inf])
def test_the_first_of_several_extremes_is_found(fill):
    x = normal(100).at[np.array([5, 8, 40])].set(fill)
    assert_like_xla(
        lambda x: (x.argmax(), x.argmin(), (x > 0).argmax(), (x * 0 + fill).argmin()), x
    )


def test_a_loop_that_interpolates():
    grid, heights = np.linspace(-2, 2, 21, dtype="f"), normal(21)
    assert_like_xla(
        lambda x: lax.fori_loop(0, 3, lambda _, x: jnp.interp(x, grid, heights), x), normal(9)
    )


def test_a_reduction_whose_order_matters_is_left_to_xla():
    def last_nonzero(x):
        return x - lax.reduce(x, 0, lambda a, b: jnp.where(b == 0, a, b), [0]) // 2

    def fn(x):
        return lax.fori_loop(0, 100, lambda _, x: x + last_nonzero(x) % 3, x)

    x = np.arange(100, dtype=np.int32)
    assert "order may matter" in str(jd.explain(jd.accelerate(fn), x))
    np.testing.assert_array_equal(jd.accelerate(fn)(x), jax.jit(fn)(x))


def test_64_bits_inside_a_program_of_32(ns):
    def body(x):
        with jax.enable_x64(True):
            wide = lax.fori_loop(
                0, 200, lambda _, y: jnp.cumsum(y) * 1000003 % 2**40, x.astype("int64")
            )
            return (wide % 97).astype("int32")

    op, x = jd.op(f"{ns}::f(Tensor x) -> Tensor")(body), np.int32([3, 5, 50256])
    exact = x.astype(np.int64)
    for _ in range(200):
        exact = exact.cumsum() * 1000003 % 2**40
    assert "jdispatch_compiled" in jax.jit(op).lower(x).as_text()
    assert op(x).tolist() == (exact % 97).tolist()
