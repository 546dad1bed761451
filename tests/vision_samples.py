"""Seeded inputs and plain references for the tests of convolution, pooling, bags and boxes."""

import functools

import jax
import numpy as np
from array_samples import extremes

import jdispatch as jd

nn = jd.ops.nn


def strewn(rng, shape, dtype="float32", share=0.02):
    """Small integers, whose sums are exact, strewn with NaN, infinities, -0.0 and denormals."""
    special = extremes(dtype)
    special = special[~(np.isfinite(special) & (np.abs(special) > 1))]
    special = special[np.abs(special) != np.finfo(dtype).tiny]
    values = rng.integers(-3, 4, shape).astype(dtype)
    return np.where(rng.random(shape) < share, rng.choice(special, shape), values)


def flushed(x):
    """`x` as XLA's arithmetic reads it."""
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x).astype(x.dtype)


def pinned(kernels, fn):
    """`fn`, jitted, with a kernel pinned for each operator in `kernels`."""

    def run(*args):
        if not kernels:
            return fn(*args)
        (op, name), *others = kernels.items()
        with jd.use_kernel(op, name):
            return pinned(dict(others), fn)(*args)

    return jax.jit(run)


def with_gradients(fn):
    """`(grad, *args) -> (fn(*args), *gradients of args)`."""

    def run(grad, *args):
        result, pull = jax.vjp(fn, *args)
        return result, *pull(grad)

    return run


def window_pixels(image, size, stride, padding, dilation, output):
    """Yields (position of the window, tap, pixel) for every tap inside the image, in order."""
    for position in np.ndindex(*output):
        for tap in np.ndindex(*size):
            pixel = tuple(
                position[k] * stride[k] - padding[2 * k] + tap[k] * dilation[k] for k in (0, 1)
            )
            if all(0 <= at < extent for at, extent in zip(pixel, image)):
                yield position, tap, pixel


def assert_equal(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def assert_runs_per_shard(fn, batched, *shared):
    """`fn` and its gradients are right and gather nothing when `batched` is split four ways."""
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))
        split = jax.device_put(batched, jax.NamedSharding(mesh, jax.P("data")))
        with jax.set_mesh(mesh):
            compiled = jax.jit(fn).lower(split, *shared).compile()
            result = compiled(split, *shared)
        assert "all-gather" not in compiled.as_text()
        assert_equal(result, jax.jit(fn)(batched, *shared))


integers = functools.partial(strewn, share=0)
