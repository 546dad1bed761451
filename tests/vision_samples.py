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


@np.errstate(invalid="ignore")
def by_taps(grad, x, w, stride, padding, dilation, groups, input_dilation):
    """A convolution and both of its gradients in float64, with the channels last."""
    grad, x, w = (np.asarray(a, float) for a in (grad, x, w))
    y, dx, dw = np.zeros_like(grad), np.zeros_like(x), np.zeros_like(w)
    for tap in np.ndindex(w.shape[:-2]):
        positions, pixels = [range(len(x))], [range(len(x))]
        for k, size in enumerate(x.shape[1:-1]):
            at = np.arange(grad.shape[k + 1]) * stride[k] - padding[2 * k] + tap[k] * dilation[k]
            at, gap = np.divmod(at, input_dilation[k])
            positions.append(np.flatnonzero((gap == 0) & (at >= 0) & (at < size)))
            pixels.append(at[positions[-1]])
        positions, pixels = np.ix_(*positions), np.ix_(*pixels)
        a = x[pixels].reshape(-1, groups, w.shape[-2])
        g = grad[positions].reshape(len(a), groups, w.shape[-1] // groups)
        filters = w[tap].reshape(w.shape[-2], groups, -1)
        a, g, filters = (array.swapaxes(0, 1) for array in (a, g, filters))
        y[positions] += (a @ filters).swapaxes(0, 1).reshape(y[positions].shape)
        dx[pixels] += (g @ filters.mT).swapaxes(0, 1).reshape(dx[pixels].shape)
        dw[tap] = (a.mT @ g).swapaxes(0, 1).reshape(dw[tap].shape)
    return y, dx, dw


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
