"""Every kind of kernel, with every set of rules, under transformations singly and in pairs."""

import functools
import itertools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, normal

import jdispatch as jd

X, W = normal(3, 4), normal(4, seed=1)


def reference(x, w, *, scale=0.5):
    return jnp.cumsum(jnp.sin(x) * w, -1) * scale


def with_numpy(x, w, *, scale):
    return np.cumsum(np.sin(x) * w, -1) * scale


def with_numba(x, w, scale, out):
    total = 0.0
    for i in range(len(x)):
        total += np.sin(x[i]) * w[i]
        out[i] = total * scale


CPP = """
#include <cmath>
#include "xla/ffi/api/ffi.h"
namespace ffi = xla::ffi;
using In = ffi::Buffer<ffi::F32>;
ffi::Error Run(In x, In w, ffi::Result<In> out, double scale) {
  size_t n = w.element_count();
  double total = 0;
  for (size_t i = 0; i < x.element_count(); ++i) {
    total = (i % n ? total : 0) + std::sin(x.typed_data()[i]) * w.typed_data()[i % n];
    out->typed_data()[i] = total * scale;
  }
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    Wave, Run, ffi::Ffi::Bind().Arg<In>().Arg<In>().Ret<In>().Attr<double>("scale"));
"""

KERNELS = {
    "jax": reference,
    "numpy": jd.numpy_kernel(with_numpy),
    "numba": jd.numba_kernel(with_numba, per_row=True),
    "cpp": jd.cpp_kernel(CPP, "Wave", flags=["-O0"]),
}
RULES = ["none", "jvp", "vjp", "both"]


@functools.cache
def operator(kind, rules):
    if kind == "cpp" and not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    schema = "(Float<*b n> x, Float<n> w, *, float scale=0.5) -> Float<*b n>"
    op = jd.define(f"matrix::{kind}_{rules}{schema}", traits=[jd.traits.Batched])
    op.register_kernel("cpu")(KERNELS[kind])
    if rules == "none":
        op.register_kernel()(reference)
    if rules in ("jvp", "both"):

        @op.register_jvp
        def _(tangents, output, x, w, *, scale):
            dx, dw = tangents
            return jnp.cumsum(jnp.cos(x) * dx * w + jnp.sin(x) * dw, -1) * scale

    if rules in ("vjp", "both"):

        @op.register_vjp
        def _(cotangent, output, x, w, *, scale):
            tail = jax.lax.cumsum(cotangent, x.ndim - 1, reverse=True) * scale
            return tail * jnp.cos(x) * w, (tail * jnp.sin(x)).sum(range(x.ndim - 1))

    return op


# Each turns a function (x, w) -> something shaped like x into another, so that they compose.
def grad(f):
    def g(x, w):
        dx, dw = jax.grad(lambda x, w: (f(x, w) ** 2).sum(), (0, 1))(x, w)
        return dx + dw

    return g


def jvp(f):
    return lambda x, w: jax.jvp(f, (x, w), (jnp.cos(x), w + 1))[1]


def linearize(f):
    return lambda x, w: jax.linearize(f, x, w)[1](x * 2, w - 1)


def vmap_x(f):
    return lambda x, w: jax.vmap(f, (1, None))(jnp.stack([x, x / 2], 1), w).sum(0)


def vmap_w(f):
    return lambda x, w: jax.vmap(f, (None, 1))(x, jnp.stack([w, w / 2], 1)).prod(0)


def scan(f):
    return lambda x, w: jax.lax.scan(lambda c, _: (f(c, w), None), x, length=2)[0]


def cond(f):
    return lambda x, w: jax.lax.cond(w[0] < 99, f, lambda x, w: x, x, w)


def jacfwd(f):
    return lambda x, w: jax.jacfwd(f, 1)(x, w).sum(-1)


def jacrev(f):
    return lambda x, w: jax.jacrev(f, 0)(x, w).sum((0, 1))


def hessian(f):
    return lambda x, w: jax.hessian(lambda x: (f(x, w) ** 2).sum())(x).sum((0, 1))


def no_jit(f):
    return jax.disable_jit()(f)


PAIRED = [jax.jit, grad, jvp, vmap_x, vmap_w, scan, cond, jax.checkpoint]
SINGLE = [*PAIRED, linearize, jacfwd, jacrev, hessian, no_jit]


def compose(transforms, f):
    return functools.reduce(lambda g, t: t(g), reversed(transforms), f)


@functools.cache
def expected(transforms):
    return jax.jit(compose(transforms, reference))(X, W)


def name(value):
    return getattr(value, "__name__", str(value))


# Each transformation meets every kind, and each set of rules meets a JAX and an opaque kernel.
SINGLES = [
    (kind, rules, transform)
    for i, transform in enumerate(SINGLE)
    for j, rules in enumerate(RULES)
    for kind in ("jax", list(KERNELS)[1 + (i + j) % 3])
]


@pytest.mark.parametrize(("kind", "rules", "transform"), SINGLES, ids=name)
def test_single(kind, rules, transform):
    assert_close(compose([transform], operator(kind, rules))(X, W), expected((transform,)))


# A Latin square: each pair meets every kind and every set of rules.
PAIRS = [
    (outer, inner, list(KERNELS)[(i + i // len(PAIRED) + j) % len(KERNELS)], rules)
    for i, (outer, inner) in enumerate(itertools.product(PAIRED, repeat=2))
    for j, rules in enumerate(RULES)
]


@pytest.mark.parametrize(("outer", "inner", "kind", "rules"), PAIRS, ids=name)
def test_pair(outer, inner, kind, rules):
    actual = jax.jit(compose([outer, inner], operator(kind, rules)))(X, W)
    assert_close(actual, expected((outer, inner)), 1e-4)
