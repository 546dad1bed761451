"""No kernel runs machine code that was made for another, or for an earlier version of itself."""

import collections
import dataclasses
import enum
import json
import math
import os
import re
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forking import run_script

import jdispatch as jd
from jdispatch.api.operators import entries
from jdispatch.foreign.numba.kernels import NumbaKernel
from jdispatch.foreign.numba.record import record

numba = pytest.importorskip("numba")
SCHEMA = "(Float<n> x) -> Float<n>"
X = np.ones(3, np.float32)


def second_element(ns, name, function):
    return jd.op(f"{ns}::{name}{SCHEMA}")(jd.numba_kernel(function))(X)[1]


def calling(helper):
    def kernel(x, out):
        out[1] = helper(x[0])

    return kernel


@pytest.mark.parametrize("make", [numba.njit, lambda s: numba.vectorize([s]), numba.cfunc])
def test_helpers_that_differ_in_their_signature(ns, make):
    for returns, expected in [("f8", 2.5), ("i8", 2)]:
        helper = make(f"{returns}(f4)")(lambda v: v * 2.5)
        assert second_element(ns, returns, calling(helper)) == expected


def test_stencils_that_differ_in_their_body(ns):
    def applying(stencil):
        def kernel(x, out):
            out[1] = stencil(x)[1]

        return kernel

    assert second_element(ns, "f", applying(numba.stencil(lambda a: a[1] + a[-1]))) == 2
    assert second_element(ns, "g", applying(numba.stencil(lambda a: a[1] - a[-1]))) == 0


def test_a_large_table_is_captured_as_it_was(ns):
    def reading(table):
        def kernel(x, out):
            out[1] = table[0]

        return kernel

    first, second = np.ones(300_000), np.ones(300_000)
    assert second_element(ns, "f", reading(first)) == 1
    first[0] = 7
    assert second_element(ns, "g", reading(second)) == 1
    assert second_element(ns, "h", reading(first)) == 7


def cell(source, **scope):
    scope = {"__name__": "__main__", "jd": jd, "np": np, "numba": numba, "math": math, **scope}
    exec(textwrap.dedent(source), scope)
    return scope


def test_an_intrinsic_follows_a_global_that_it_read_while_typing(ns):
    scope = cell("""
        @numba.extending.intrinsic
        def constant(typing):
            from numba import types
            value = VALUE
            return types.int64(), lambda context, *_: context.get_constant(types.int64, value)

        def kernel(x, out):
            out[1] = constant()
    """)
    for scope["VALUE"] in (4, 5):
        assert second_element(ns, f"f{scope['VALUE']}", scope["kernel"]) == scope["VALUE"]
        assert record(scope["kernel"], {}).doubt() is None


@pytest.mark.parametrize(
    ("decorator", "use"),
    [
        ("overload(outer)", "outer(x)"),
        ("overload_method(numba.types.Array, 'renewed')", "x.renewed()"),
    ],
)
def test_an_overload_follows_its_globals_and_its_latest_definition(ns, decorator, use):
    scope = cell(
        f"""
        from numba.extending import overload, overload_method
        def outer(x): pass
        def inner(): pass
        overload(inner)(lambda: lambda: K)
        def kernel(x, out): out[1] = {use}
        """
    )
    definition = f"""
        @{decorator}
        def _(x): return lambda x: inner() + {{}}
    """
    for number, (scope["K"], shift) in enumerate([(1, 10), (2, None), (2, 20)]):
        if shift:
            exec(textwrap.dedent(definition.format(shift)), scope)
        assert second_element(ns, f"f{number}", scope["kernel"]) == [11, 12, 22][number]


def test_a_kernel_with_a_doubt_is_compiled_once_for_all_sizes(ns):
    op = jd.op(f"{ns}::f{SCHEMA}")(jd.numba_kernel(calling(numba.vectorize(lambda v: v + 8))))
    texts = [jax.jit(op).lower(jnp.ones(n)).as_text() for n in (2, 3)]
    assert len({re.search(r"jdispatch_numba\w+", text)[0] for text in texts}) == 1


VOUCHED_FOR = {
    "global": "K = {}\ndef f(): return K",
    "default": "def f(k={}): return k",
    "inner function": "K = {}\ndef f(): return (lambda: K)()",
    "array in a tuple": "T = (0, np.full(3, {}))\ndef f(): return T",
    "named tuple": "T = collections.namedtuple('T', 'a')({})\ndef f(): return T.a",
    "enum": "class E(enum.IntEnum): A = {}\ndef f(): return E.A",
    "exception": "class E(Exception): code = {}\ndef f(): raise E",
    "numba type": "T = numba.float32[:, :] if {} == 1 else numba.float32[:]\ndef f(): return T",
    "library function": "g = [np.sin, np.cos, math.sin][{}]\ndef f(x): return g(x)",
    "locals": "g = numba.njit(lambda: 0, locals=dict(a=getattr(numba, 'i{}')))\nf = lambda: g()",
    "jitable": "g = numba.extending.register_jitable(lambda: {})\ndef f(): return g()",
    "behind an intrinsic": (
        "@dataclasses.dataclass(frozen=True)\nclass C:\n k: int\n def g(self): return self.k + {}\n"
        "g = numba.extending.intrinsic(lambda typing: C(0).g())\ndef f(): return g()"
    ),
}


@pytest.mark.parametrize("case", VOUCHED_FOR)
def test_an_edit_counts_and_running_again_does_not(case):
    def digest(value):
        scope = cell(
            VOUCHED_FOR[case].format(value),
            collections=collections,
            enum=enum,
            dataclasses=dataclasses,
        )
        kernel = record(scope["f"], {})
        assert kernel.doubt() is None
        return kernel.digest()

    assert digest(1) == digest(1) != digest(2)


@pytest.mark.parametrize(
    "body",
    ["os.getenv('N')", "open('n')", "getattr(os, 'x')", "import os", "from . import n", "other()"],
)
def test_an_intrinsic_that_looks_around_is_doubted(body):
    source = f"def d(typing): {body}\ng = numba.extending.intrinsic(d)\ndef f(): return g()"
    assert record(cell(source, os=os, other=numba.njit(lambda: 1))["f"], {}).doubt()


LIBRARY = """
import numba.extending as e
@e.register_jitable
def jitable(v): return v * {0}
def overloaded(v): pass
e.overload(overloaded)(lambda v: lambda v: v * {0})
"""
PROGRAM = """
    import json, operator, sys
    import numba, numpy as np
    from numba.extending import overload, overload_method
    import jdispatch as jd
    import library

    N = int(sys.argv[1])
    overload(np.fix)(lambda x: lambda x: x * N)
    overload_method(numba.types.Array, "mine")(lambda x: lambda x: x[0] * N)

    for result in ("0", "a * N"):  # The later definition replaces the earlier.
        exec(f"def product(a, b): return (lambda a, b: {result}) if a == numba.float32 else None")
        overload(operator.matmul)(product)

    results = []
    values = "library.jitable(v)", "library.overloaded(v)", "np.fix(v)", "x.mine()", "v @ 1"
    for number, value in enumerate(values):
        exec(f"def kernel(x, out): v = x[0]; out[0] = {value}")
        op = jd.op(f"edit::f{number}(Float<n> x) -> Float<n>")(jd.numba_kernel(kernel))
        results.append(op(np.ones(1, np.float32)).item())
    print(json.dumps(results))
"""


def test_an_edited_extension_or_installed_helper_reaches_the_next_process(tmp_path):
    installed = tmp_path / "site-packages"
    installed.mkdir()
    script = installed / "program.py"
    script.write_text("import sys; sys.dont_write_bytecode = True" + textwrap.dedent(PROGRAM))
    for value in (2, 3):
        (installed / "library.py").write_text(LIBRARY.format(value))
        done = run_script(script, value, JDISPATCH_CACHE_DIR=str(tmp_path))
        assert json.loads(done.stdout) == [value] * 5
    assert len(list((tmp_path / "numba").iterdir())) == 2  # Those that use no extension.


def test_every_shipped_kernel_can_be_kept():
    assert jd.list_operators("array") and jd.list_operators("nn")
    tables = [e.table for e in entries() if e.table and e.name.startswith(("array::", "nn::"))]
    kernels = [kernel.fn for table in tables for kernel in table.kernels.values()]
    kernels = [kernel for kernel in kernels if isinstance(kernel, NumbaKernel)]
    assert len(kernels) > 20
    doubts = {str(k.source): record(k._resolved(), {}).doubt() for k in kernels if not k.specialize}
    assert {source: doubt for source, doubt in doubts.items() if doubt} == {}
