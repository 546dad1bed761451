"""Seeded inputs and comparisons for the tests of norms, losses and attention."""

import jax
import numpy as np
from checks import assert_within

import jdispatch as jd

SPECIALS = np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-42, -1e-42])


def floats(rng, *shape, specials=0):
    """Normal float32 values, of which `specials` are NaN, infinite, zero or denormal."""
    values = rng.standard_normal(shape, np.float32)
    values.flat[rng.integers(max(values.size, 1), size=specials)] = rng.choice(SPECIALS, specials)
    return values


def kernels_of(fn, *args):
    return [call.kernel for call in jd.explain(fn, *args).calls]


def assert_splits(fn, batched, shared=()):
    """`fn(*batched, *shared)` is right and gathers nothing when split over four devices."""
    expected = jax.jit(fn)(*batched, *shared)
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))
        split = jax.device_put(batched, jax.NamedSharding(mesh, jax.P("data")))
        with jax.set_mesh(mesh):
            compiled = jax.jit(fn).lower(*split, *shared).compile()
            assert_within(compiled(*split, *shared), expected)
        assert "all-gather" not in compiled.as_text()


def assert_higher_derivatives_agree(ours, theirs, x):
    """Forward mode, and the second derivative as forward over reverse and reverse over reverse."""

    def derivatives(fn, x):
        slope = jax.grad(lambda x: jax.numpy.sin(fn(x)).sum())
        direction = jax.numpy.cos(3 * x)
        return (
            jax.jvp(fn, (x,), (direction,)),
            jax.jvp(slope, (x,), (direction,)),
            jax.vjp(slope, x)[1](direction),
        )

    run = jax.jit(derivatives, static_argnums=0)
    assert_within(run(ours, x), run(theirs, x), 1e-4)
