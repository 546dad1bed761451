import functools

import jax
import pytest

import jdispatch as jd


@pytest.fixture
def lib(ns):
    with jd.Library(ns) as library:
        yield library


@pytest.fixture
def marked(lib):
    """Routes `sin` and `cos` to operators that add 100 and 1000, so that a result shows them."""
    for primitive, offset in ((jax.lax.sin_p, 100), (jax.lax.cos_p, 1000)):
        op = lib.define(
            f"{primitive.name}(Tensor x) -> Tensor", functools.partial(_shifted, primitive, 0)
        )
        shift = functools.partial(_shifted, primitive, offset)
        lib.impl(op, shift, "cpu", kernel_name="shifted", when=lambda x: x.size < 50)
        lib.route(primitive, lambda x, op=op, **_: op(x))
    return getattr(jd.ops, lib.ns)


def _shifted(primitive, offset, x):
    return getattr(jax.lax, primitive.name)(x) + offset
