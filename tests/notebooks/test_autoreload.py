import itertools
import os

import pytest

MODULE = """
import jdispatch as jd
from NS_helpers import one

lib = jd.Library("NS")

@jd.op("NS::f(Float<> x) -> Float<>")
def f(x):
    return x * one() * {body}

@f.register_kernel("cpu", name="fast")
def _(x):
    return x * one() * {kernel}
{rule}

@lib.class_
class Gain:
    def apply(self, x: float) -> float:
        return x * {body}
"""
RULE = "@f.register_vjp\ndef _(grad, output, x):\n    return (grad * 8,)"
CALLERS = "f(1.0), jitted(1.0), slope(1.0), reference(1.0)"


@pytest.fixture(params=["2", "3"])
def save(request, notebook, tmp_path):
    """Saves the module with some of its parts replaced, as an editor would."""
    clock = itertools.count(10**9, 10)

    def write(suffix, text):
        path = tmp_path / f"{notebook.ns}{suffix}.py"
        if not path.exists() or path.read_text() != notebook.source(text):
            path.write_text(notebook.source(text))
            os.utime(path, (next(clock),) * 2)

    def save(one=1, body=2, kernel=3, rule=RULE):
        write("_helpers", f"def one():\n    return {one}\ndef fill(x, out):\n    out[()] = {one}")
        write("", MODULE.format(body=body, kernel=kernel, rule=rule))

    save()
    notebook.run(f"%reload_ext autoreload\n%autoreload {request.param}")
    notebook.run(f"""
        sys.path.append({str(tmp_path)!r})
        from NS import f

        jitted, slope = jax.jit(lambda x: f(x)), jax.jit(jax.grad(f))
        gain = jd.classes.NS.Gain()
        reference = jd.use_kernel(f, "default")(jitted)
    """)
    assert notebook.numbers(CALLERS) == [3, 3, 8, 2]
    yield save
    notebook.run("%autoreload 0")


def test_edits_to_the_module(notebook, save):
    save(kernel=4)
    assert notebook.numbers(CALLERS) == [4, 4, 8, 2]
    save(kernel=4, body=5)
    assert notebook.numbers(f"{CALLERS}, gain.apply(1.0)") == [4, 4, 8, 5, 5]
    save(kernel=4, body=5, rule="")
    assert notebook.numbers(CALLERS) == [4, 4, 5, 5]


def test_an_edit_to_a_helper_in_another_module(notebook, save):
    save(one=10)
    assert notebook.numbers(CALLERS) == [30, 30, 8, 20]


def test_an_edit_to_a_numba_kernel_that_is_named_by_a_string(notebook, save):
    pytest.importorskip("numba")
    notebook.run('f.register_kernel("cpu")(jd.numba_kernel("NS_helpers:fill"))')
    notebook.run('f.remove_kernel("fast"), f.remove_kernel("default")')
    assert notebook.numbers("jitted(1.0)") == [1]
    save(one=10)
    assert notebook.numbers("jitted(1.0)") == [10]


def test_a_cells_kernel_lasts_until_the_body_changes(notebook, save):
    notebook.run('f.register_kernel("cpu", name="mine", priority=1)(lambda x: x * 9)')
    save(kernel=4)
    assert notebook.numbers("jitted(1.0)") == [9]
    save(kernel=4, body=5)
    outputs = notebook.attempt("print(jitted(1.0))")
    assert outputs.stdout == "4.0\n"
    assert "again: kernel `mine` (In[" in outputs.stderr and "`fast`" not in outputs.stderr
