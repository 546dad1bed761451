"""A fingerprint changes with what a callable computes, and with nothing else."""

import functools
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd
from jdispatch.registry.fingerprint import fingerprint


def cell(source, file="<cell>"):
    """`f` as a notebook would define it."""
    scope = {"__name__": "__main__", "functools": functools, "types": types, "jd": jd}
    scope |= {"jax": jax, "jnp": jnp, "np": np, "threading": threading}
    exec(compile(source, file, "exec"), scope)
    return scope["f"]


SOURCES = {
    "constant": "def f(x): return x + {}",
    "default": "def f(x, y={}): return x + y",
    "keyword default": "def f(x, *, y={}): return x + y",
    "global": "K = {}\ndef f(x): return x + K",
    "nested function": "K = {}\ndef f(x): return [(lambda: K)() for _ in x]",
    "closure": "f = (lambda k: lambda x: x + k)({})",
    "helper of a helper": "def h(): return {}\ndef g(): return h()\ndef f(): return g()",
    "recursion": "def g(): return f() + {}\ndef f(): return g()",
    "module": "m = types.ModuleType('m'); m.g = lambda: {}\ndef f(): return m.g()",
    "module renamed": "m = types.ModuleType('m'); m.k = {}\ndef f():\n n = m\n return n.k",
    "array": "T = np.full(5000, 7); T[2500] = {}\ndef f(i): return T[i]",
    "jax array": "T = jnp.asarray(np.full(3, {}))\ndef f(i): return T[i]",
    "containers": "T = dict(a=[(set([{}, 'x', 'y']),)])\ndef f(): return T",
    "set of functions": "T = set([lambda: {}, lambda: 0])\ndef f(): return T",
    "partial": "f = functools.partial(np.add, {})",
    "jit": "f = jax.jit(lambda x: x + {})",
    "vmap": "f = jax.vmap(lambda x: x + {})",
    "custom_jvp": "f = jax.custom_jvp(lambda x: x + {})",
    "cache": "g = functools.cache(lambda: {})\ndef f(): return g()",
    "method": "class C:\n def g(self): return {}\n def h(self): return self.g()\nf = C().h",
    "instance": "class C:\n def __call__(self): return self.k\nf = C(); f.k = {}",
    "beside a lock": "L = threading.Lock()\ndef f():\n with L: return {}",
    "helper options": "g = jd.numba_helper(lambda: 0, fastmath={} == 1)\ndef f(): return g()",
    "own method": (
        "class C:\n def __jdispatch_fingerprint__(self): return '{}'\n"
        "c = C(); c.noise = id(c)\ndef f(): return c"
    ),
}
NUMBA_SOURCES = {
    "njit": "g = numba.njit(lambda: {})\ndef f(): return g()",
    "vectorize": "g = numba.vectorize(lambda x: x + {})\ndef f(x): return g(x)",
    "intrinsic": "g = numba.extending.intrinsic(lambda context: {})\ndef f(): return g()",
    "type": "class T(numba.types.Type):\n def width(self): return {}\nf = lambda: T",
    "jitclass": (
        "from numba.experimental import jitclass\n"
        "@jitclass\nclass C:\n def __init__(self): pass\n def g(self): return {}\nf = lambda: C()"
    ),
}


@pytest.mark.parametrize("case", SOURCES | NUMBA_SOURCES)
def test_an_edit_counts_and_a_move_does_not(case):
    source = SOURCES.get(case)
    if source is None:
        pytest.importorskip("numba")
        source = "import numba\n" + NUMBA_SOURCES[case]
    first = fingerprint(cell(source.format(1)))
    assert first == fingerprint(cell("\n# Moved.\n" + source.format(1), "elsewhere.py"))
    assert first != fingerprint(cell(source.format(2)))


def test_values_that_compare_equal_differ():
    values = [
        1,
        1.0,
        True,
        0.0,
        -0.0,
        "1",
        (1,),
        [1],
        np.int32(1),
        np.ones(1),
        (1, (2,)),
        ((1,), 2),
    ]
    assert len(set(map(fingerprint, values))) == len(values)


def test_library_functions_differ():
    functions = [np.sin, np.cos, jnp.sin, jnp.cos, np.sort, np.argsort, jnp.sort, jax.nn.relu, len]
    assert len(set(map(fingerprint, functions))) == len(functions)


def test_an_unrelated_global_does_not_count():
    source = "OTHER = {}\ndef f(x): return np.sin(x)"
    assert fingerprint(cell(source.format(1))) == fingerprint(cell(source.format(2)))


def test_deep_data_needs_no_deep_stack():
    def nested(depth):
        return functools.reduce(lambda inner, _: [inner], range(depth), [])

    assert fingerprint(nested(5000)) != fingerprint(nested(5001))


def test_an_object_whose_fingerprint_reaches_itself():
    class Recursive:
        def __init__(self, value):
            self.value = value

        def __jdispatch_fingerprint__(self):
            return fingerprint((self.value, self))

    assert fingerprint(Recursive(1)) == fingerprint(Recursive(1)) != fingerprint(Recursive(2))


def test_a_kernel_may_reach_a_key_or_a_donated_array(ns):
    unread = {"key": jax.random.key(0), "gone": jnp.ones(3)}
    unread["gone"].delete()
    op = jd.op(f"{ns}::f(Float<> x) -> Float<>")(jd.numpy_kernel(lambda x: x + len(unread)))
    assert jax.jit(op)(1.0) == 3
