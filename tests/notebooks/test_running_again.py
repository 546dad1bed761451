"""Any cell can run again, and every caller then gets the new code."""

import re
import shutil

import pytest

DEFINE = """
@jd.op("NS::f(Float<> x) -> Float<>")
def f(x):
    return x * {}
"""
KEEP = "old, jitted, slope = f, jax.jit(lambda x: f(x)), jax.jit(jax.grad(f))"
CALLERS = "f(1.0), old(1.0), jitted(1.0), jd.ops.NS.f(1.0)"
RULE = "@f.register_vjp\ndef _(grad, output, x):\n    return (grad * {},)"
KERNELS = {
    "jax": '@f.register_kernel("cpu")\ndef _(x):\n    return x * {}',
    "numpy": '@f.register_kernel("cpu")\n@jd.numpy_kernel\ndef _(x):\n    return x * {}',
    "numba": '@f.register_kernel("cpu")\n@jd.numba_kernel\ndef _(x, y):\n    y[()] = x[()] * {}',
    "cpp": '''
        f.register_kernel("cpu")(jd.cpp_kernel("""
        #include "xla/ffi/api/ffi.h"
        using namespace xla::ffi;
        Error Run(Buffer<F32> x, ResultBuffer<F32> y) {{
          *y->typed_data() = *x.typed_data() * {};
          return Error::Success();
        }}
        XLA_FFI_DEFINE_HANDLER_SYMBOL(F, Run, Ffi::Bind().Arg<Buffer<F32>>().Ret<Buffer<F32>>());
        """, "F", flags=["-O0"]))
    ''',
}


def test_an_edited_body(notebook):
    notebook.run(DEFINE.format(2), KEEP)
    assert notebook.numbers(f"{CALLERS}, slope(1.0)") == [2] * 5
    notebook.run(DEFINE.format(3))
    assert notebook.numbers(f"{CALLERS}, slope(1.0)") == [3] * 5


def test_an_edited_schema(notebook):
    notebook.run(DEFINE.format(2), KEEP)
    assert notebook.numbers(CALLERS) == [2] * 4
    notebook.run("""
        @jd.op("NS::f")
        def f(x: jax.Array, by: float = 5.0) -> jax.Array:
            return x * by
    """)
    assert notebook.numbers(f"{CALLERS}, old(1.0, by=7)") == [5, 5, 5, 5, 7]


@pytest.mark.parametrize("kind", KERNELS)
def test_an_edited_kernel(notebook, kind):
    if kind == "numba":
        pytest.importorskip("numba")
    if kind == "cpp" and not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    notebook.run(DEFINE.format(2), KEEP)
    for factor in (3, 4, 3):
        notebook.run(KERNELS[kind].format(factor))
        assert notebook.numbers(CALLERS) == [factor] * 4


def test_an_edited_rule(notebook):
    notebook.run(DEFINE.format(2), KEEP)
    for factor in (3, 4):
        notebook.run(RULE.format(factor))
        assert notebook.numbers("slope(1.0)") == [factor]


def test_an_unchanged_cell_keeps_the_others_work(notebook):
    notebook.run(DEFINE.format(2), KEEP, KERNELS["numpy"].format(9), RULE.format(8))
    notebook.run(DEFINE.format(2), f"# A comment.\n{DEFINE.format(2)}")
    assert notebook.numbers("jitted(1.0), slope(1.0)") == [9, 8]


def test_a_changed_cell_names_the_cells_to_run_again(notebook):
    notebook.run(DEFINE.format(2), KEEP, KERNELS["numpy"].format(9), RULE.format(8))
    last = notebook.count
    assert notebook.numbers("jitted(1.0), slope(1.0)") == [9, 8]
    warning = notebook.attempt(DEFINE.format(3)).stderr
    assert f"again: kernel `cpu` (In[{last - 1}]:1), VJP rule (In[{last}]:1)" in warning
    assert notebook.numbers("jitted(1.0), slope(1.0)") == [3, 3]


def test_what_the_changed_cell_registers_again_is_not_asked_for(notebook):
    notebook.run(DEFINE.format(2) + KERNELS["jax"].format(9) + "\n" + RULE.format(8), KEEP)
    warning = notebook.attempt(DEFINE.format(3) + KERNELS["jax"].format(7)).stderr
    assert re.search(r"again: VJP rule \(In\[\d+\]:7\)\n", warning)
    assert notebook.numbers("jitted(1.0), slope(1.0)") == [7, 3]
    notebook.run(DEFINE.format(4) + KERNELS["jax"].format(6))


@pytest.mark.parametrize("kind", ["jax", "numba"])
def test_a_helper_or_a_constant_in_a_cell_of_its_own(notebook, kind):
    helper = "@jd.numba_helper\ndef factor():\n    return SCALE * {}\n"
    notebook.run("SCALE = 1", helper.format(2))
    if kind == "numba":
        pytest.importorskip("numba")
        notebook.run(DEFINE.format(0), KERNELS[kind].format("factor()"), KEEP)
    else:
        notebook.run(DEFINE.format("factor()"), KEEP)
    assert notebook.numbers(CALLERS) == [2] * 4
    assert notebook.run(helper.format(3) + "print(jitted(1.0))").stdout == "3.0\n"
    notebook.run("SCALE = 5")
    assert notebook.numbers(CALLERS) == [15] * 4


def test_a_cell_run_again_over_a_changed_helper_has_a_new_body(notebook):
    notebook.run("factor = lambda: 2", DEFINE.format("factor()"), KERNELS["jax"].format(2))
    notebook.run("f.register_interface(jd.interfaces.Cost, lambda x: 1)", "factor = lambda: 3")
    warning = notebook.attempt(DEFINE.format("factor()")).stderr
    assert "kernel `cpu`" in warning and "interface Cost" in warning
    assert notebook.numbers("f(1.0)") == [3]


@pytest.mark.parametrize("kind", ["DEF", "FRAGMENT"])
def test_a_library(notebook, kind):
    cell = f"""
        lib = jd.Library("NS", "{kind}")
        f = lib.define("f(Float<> x) -> Float<>")
        lib.impl("f", lambda x: x * {{}}, "cpu")
    """
    notebook.run(cell.format(2), KEEP, RULE.format(8))
    for factor in (2, 3):
        notebook.run(cell.format(factor))
        assert notebook.numbers(f"{CALLERS}, slope(1.0)") == [factor] * 4 + [8]


def test_a_class(notebook):
    cell = """
        lib = jd.Library("NS")

        @lib.class_
        class Gain:
            def __init__(self, by: float):
                self.by = by

            def apply(self, x: jax.Array) -> jax.Array:
                return x * self.by * {}
    """
    notebook.run(cell.format(1), "gain = jd.classes.NS.Gain(2.0)")
    notebook.run("jitted = jax.jit(lambda x: gain.apply(x))")
    assert notebook.numbers("jitted(1.0)") == [2]
    notebook.run(cell.format(10))
    callers = "jitted(1.0), gain.apply(1.0), jd.classes.NS.Gain(3.0).apply(1.0)"
    assert notebook.numbers(callers) == [20, 20, 30]


def test_a_new_operator_recompiles_nothing(notebook):
    notebook.run("traces = []", DEFINE.format("jnp.float32(2)"))
    notebook.run("jitted = jax.jit(lambda x: (traces.append(1), f(x))[1])", "jitted(1.0)")
    notebook.run("""
        import jax.numpy as jnp

        @jd.op("NS::g(Tensor x) -> Tensor")
        def g(x):
            jnp = 3
            return x * jnp

        g.register_kernel("cpu")(lambda x: x * 4)
    """)
    assert notebook.numbers("g(1.0), jitted(1.0), len(traces)") == [4, 2, 1]


def test_a_helper_that_is_imported(notebook):
    module = """
        import sys, types
        made = sys.modules["NS_helpers"] = types.ModuleType("NS_helpers")
        made.factor, made.TABLE = lambda: {}, jnp.array([{}])
    """
    notebook.run(module.format(2, 1), "from NS_helpers import factor, TABLE")
    notebook.run(DEFINE.format("factor() * TABLE[0]"), KEEP)
    assert notebook.numbers(CALLERS) == [2] * 4
    notebook.run(module.format(3, 5))
    assert notebook.run("from NS_helpers import factor\nprint(jitted(1.0))").stdout == "3.0\n"
    assert notebook.run("from NS_helpers import *\nprint(jitted(1.0))").stdout == "15.0\n"
    notebook.run("globals().update(factor=lambda: 4)")
    assert notebook.numbers(CALLERS) == [20] * 4
