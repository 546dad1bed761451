"""Seeded random JAX programs. Run this file with two seeds to try all those between them."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

DTYPES = [np.dtype(code) for code in "dilbDhBHILf?F"]
SHAPES = [(), (3,), (7,), (2, 2), (4, 5), (70,), (3, 2, 6), (16, 13), (5, 48), (2, 9, 8)]


def values(rng, shape, dtype):
    if dtype.kind in "fc":
        real, imag = rng.uniform(-1, 1, (2, *shape))
        return np.asarray((real + 1j * imag) / 2 if dtype.kind == "c" else real, dtype)
    return np.asarray(
        rng.integers(0 if dtype.kind != "i" else -100, 2 if dtype.kind == "b" else 100, shape),
        dtype,
    )


class Program:
    """Its steps keep floats near 1 and never branch on one, so that rounding stays small."""

    def __init__(self, seed, dtype, is_reversible):
        self.seed, self.dtype, self.is_reversible = seed, dtype, is_reversible

    def __call__(self, arrays, index):
        self.rng, self.index = np.random.default_rng(self.seed), index
        pool = self.steps(list(arrays), 8, depth=0)
        return pool[len(arrays) :][-4:]

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def fit(self, x, shape):
        if x.shape != shape and self.rng.random() < 0.3 and x.size >= np.prod(shape):
            return x.ravel()[x.size - int(np.prod(shape)) :].reshape(shape)
        if x.shape != shape and self.rng.random() < 0.5 and shape:
            x, shape, whole = self.fit(x, shape[-1:]), shape[-1:], shape
            return jnp.broadcast_to(x, whole)
        return x if x.shape == shape else jnp.resize(x, shape)

    def position(self, shape=()):
        """In and out of range."""
        steps = np.asarray(self.rng.integers(-4, 8, shape), np.int32)
        return steps if self.rng.random() < 0.2 else self.index + steps

    def steps(self, pool, count, depth):
        kinds = [self.mix, self.mix, self.move, self.reduce, self.product, self.read, self.write]
        kinds += [self.scan, self.branch, self.repeat] * (depth < 2)
        for _ in range(count):
            x = pool[-1] if self.rng.random() < 0.5 else self.pick(pool)
            pool.append(self.pick(kinds)(x, pool, depth).astype(self.dtype))
        return pool

    def mean(self, x, count):
        return x / (count + 1) if self.dtype.kind in "fc" else x

    def mix(self, x, pool, _):
        y = self.fit(self.pick(pool), x.shape)
        options = [lambda: x * y, lambda: jnp.where(self.position(x.shape) % 2 == 0, x, y)]
        if self.dtype.kind in "fc":
            options += [lambda: (x - y) / 2, lambda: x / (2 + abs(y) ** 2), lambda: jnp.exp(x - 2)]
        if self.dtype.kind == "f":
            options += [lambda: jnp.sin(x) * jnp.tanh(y), lambda: jnp.log1p(x * x) - y / 4]
        if self.dtype.kind in "iu":
            options += [lambda: x + y, lambda: x // y, lambda: x % y, lambda: x << (y & 3)]
        if self.dtype.kind in "iub":
            options += [lambda: x ^ y, lambda: jnp.maximum(x, y), lambda: x < y]
        return self.pick(options)()

    def move(self, x, pool, _):
        x = jnp.atleast_1d(x)
        axis, other = int(self.rng.integers(x.ndim)), self.pick(pool)
        padding = [(0, 0, 0)] * x.ndim
        padding[axis] = (
            int(self.rng.integers(-1, 3)),
            int(self.rng.integers(1, 3)),
            int(x.size < 99),
        )
        return self.pick([
            lambda: x.transpose(self.rng.permutation(x.ndim)),
            lambda: jnp.flip(x, axis),
            lambda: jnp.roll(x, 1, axis),
            lambda: lax.slice_in_dim(x, x.shape[axis] // 3, None, 2, axis),
            lambda: lax.pad(x, self.fit(other, ()), padding),
            lambda: jnp.stack([x, self.fit(other, x.shape)], axis)[:8],
            lambda: x.reshape(x.shape[::-1]),
            lambda: self.mean(jnp.cumsum(x, axis), x.shape[axis]),
        ])()  # fmt: skip

    def reduce(self, x, pool, _):
        axes = tuple(axis for axis in range(x.ndim) if self.rng.random() < 0.6)
        options = [lambda: self.mean(x.sum(axes), np.prod([x.shape[a] for a in axes], dtype=int))]
        if self.dtype.kind in "iub":
            options += [
                lambda: x.max(axes),
                lambda: x.prod(axes),
                lambda: x.argmin(axes[0] if axes else None),
            ]
        return self.pick(options)()

    def product(self, x, pool, _):
        x = jnp.atleast_1d(x)
        count, width = x.shape[-1], self.pick([1, 3, 8, 11])
        if self.rng.random() < 0.5:
            return self.mean(x @ self.fit(self.pick(pool), (count, width)), count)
        y = self.fit(self.pick(pool), (*x.shape[:-1], min(width, 3), count))
        return self.mean(jnp.einsum("...k,...nk->...n", x, y), count)

    def read(self, x, pool, _):
        x = jnp.atleast_1d(x)
        axis, at = int(self.rng.integers(x.ndim)), self.position((self.pick([1, 3, 10]),))
        sizes = [int(self.rng.integers(1, size + 1)) for size in x.shape]
        return self.pick([
            lambda: lax.dynamic_slice(x, [self.position() for _ in sizes], sizes),
            lambda: jnp.take(x, at, axis, mode="clip"),
            lambda: jnp.take(x, at, axis, fill_value=1),
            lambda: jnp.take_along_axis(x, self.position(x.shape) % x.shape[axis], axis),
        ])()  # fmt: skip

    def write(self, x, pool, _):
        x, other = jnp.atleast_1d(x), self.pick(pool)
        sizes = tuple(int(self.rng.integers(1, size + 1)) for size in x.shape)
        at, add = self.position((self.pick([2, 9]),)), "max" if self.dtype.kind == "b" else "add"
        starts, small = [self.position() for _ in sizes], self.mean(other, 9)
        return self.pick([
            lambda: lax.dynamic_update_slice(x, self.fit(other, sizes), starts),
            lambda: x.at[self.position()].set(self.fit(other, x.shape[1:])),
            lambda: getattr(x.at[..., at], add)(self.fit(small, (*x.shape[:-1], *at.shape))),
            lambda: getattr(x.at[at], add)(self.fit(small, (*at.shape, *x.shape[1:])), mode="clip"),
        ])()  # fmt: skip

    def inner(self, pool, state, depth):
        """A body that gives new values for `state`. Tracing it again gives the same code."""
        seed = self.rng.integers(2**32)

        def body(state, *extra, step=0):
            outer, self.rng, self.index = (
                (self.rng, self.index),
                np.random.default_rng(seed),
                self.index + step,
            )
            made = self.steps([self.pick(pool), *extra, *state], 3, depth + 1)
            found = [self.fit(self.pick(made[-5:]), x.shape) for x in state], made[-2]
            self.rng, self.index = outer
            return found

        return body

    def scan(self, x, pool, depth):
        state, count = [x, self.pick(pool)], self.pick([1, 3, 6])
        body = self.inner(pool, state, depth)
        rows = (
            self.fit(self.pick(pool), (count, self.pick([2, 12]))),
            np.arange(count, dtype=np.int32),
        )
        state, ys = lax.scan(
            lambda s, r: body(s, r[0], step=r[1]), state, rows, reverse=self.rng.random() < 0.3
        )
        return self.pick([*state, ys if ys.size < 600 else ys[-1]])

    def branch(self, x, pool, depth):
        state = [x, self.pick(pool)]
        bodies = [self.inner(pool, state, depth) for _ in range(2)]
        branches = [list, *(lambda state, body=body: body(state)[0] for body in bodies)]
        return self.pick(lax.switch(self.position() % 4, branches, state))

    def repeat(self, x, pool, depth):
        state = [x, self.pick(pool)]
        body, count = self.inner(pool, state, depth), 2 if self.is_reversible else self.index % 4
        return self.pick(
            lax.fori_loop(
                np.int32(0),
                np.int32(2) if self.is_reversible else count,
                lambda i, s: body(s, step=i)[0],
                state,
            )
        )


def case(seed):
    """A function and its arguments. It needs `jax_enable_x64`."""
    rng = np.random.default_rng([seed, 1])
    dtype = DTYPES[seed // 2 % len(DTYPES)] if seed % 2 else np.dtype(float)
    has_gradient = dtype.kind in "fc" and rng.random() < 0.6
    arrays = [values(rng, SHAPES[rng.integers(len(SHAPES))], dtype) for _ in range(3)]
    fn, index = Program(seed, dtype, has_gradient), np.int32(rng.integers(4))

    def gradient(fn):
        def total(*args):
            return sum(jnp.sin(result.real).sum() for result in fn(*args))

        return jax.value_and_grad(total)

    is_outermost = has_gradient and rng.random() < 0.5
    fn = gradient(fn) if has_gradient and not is_outermost else fn
    for size in [[], [], [3], [16], [37], [2, 9]][rng.integers(6)]:
        axes = [0, *([None, 0, -1][rng.integers(3)] for _ in range(2))]
        shapes = [
            {None: x.shape, 0: (size, *x.shape), -1: (*x.shape, size)}[a]
            for x, a in zip(arrays, axes)
        ]
        arrays, is_mapped = [values(rng, shape, dtype) for shape in shapes], rng.random() < 0.5
        index = rng.integers(4, size=(size, *index.shape), dtype=np.int32) if is_mapped else index
        fn = jax.vmap(fn, (axes, 0 if is_mapped else None))
    return gradient(fn) if is_outermost else fn, (arrays, index), dtype


def check(seed):
    from compiling import assert_like_xla

    with jax.enable_x64():
        fn, args, dtype = case(seed)
        return assert_like_xla(
            fn, *args, tolerance=1e-4 if dtype.char in "fF" else 1e-10, scale=0.1
        )


if __name__ == "__main__":
    for number in range(*map(int, sys.argv[1:])):
        check(number)
