import concurrent.futures
import gc
import sys
import textwrap

import jax
import jax.numpy as jnp
import pytest

import jdispatch as jd

F = "f(Tensor x) -> Tensor"


def test_three_ways_to_define(ns):
    def annotated(x: jax.Array, n: int = 3) -> jax.Array:
        return x * n

    lib = jd.Library(ns)
    lib.define("a(Float<> x) -> Float<>")
    lib.impl("a", lambda x: x + 1, "cpu")
    lib.define(f"{ns}::b.named(Tensor x) -> Tensor", lambda x: x * 2)
    lib.define("c", annotated)
    del lib
    gc.collect()
    ops = getattr(jd.ops, ns)
    assert [ops.a(1.0), ops.b.named(1.0), ops.c(1.0), ops.c.default(1.0, 4)] == [2, 2, 3, 4]
    assert dir(ops) == ["a", "b", "c"] and ns in dir(jd.ops)
    assert [op.name for op in jd.list_operators(ns)] == [
        f"{ns}::{n}" for n in ("a", "b.named", "c")
    ]
    assert f"{ns}::b.named" in jd.ops and f"{ns}::b.other" not in jd.ops
    assert f"{ns}::c(Tensor x, int n=3) -> Tensor" in str(ops)
    assert "test_library.py:" in str(ops.a)


def test_one_def_library(ns):
    first = jd.Library(ns)
    with pytest.raises(
        jd.RegistrationError, match=rf"test_library.py:{first.origin.line}.*FRAGMENT"
    ):
        jd.Library(ns)
    jd.Library(ns, "FRAGMENT").define(F, lambda x: x)
    first.close()
    jd.Library(ns).close()
    assert f"{ns}::f" in jd.ops


def test_running_a_def_library_again(ns):
    for factor in (2, 3):
        lib = jd.Library(ns)
        op = lib.define(F, lambda x, factor=factor: x * factor)
        assert op(1.0) == factor
    lib.close()
    assert ns not in jd.ops


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda ns: jd.Library(ns, "IMPL").define(F), "IMPL library can't define"),
        (lambda ns: jd.Library(ns).define(f"other::{F}"), "not in this library's namespace"),
        (lambda ns: jd.Library(ns, "IMPL", "cpu").impl("f", abs, "cuda"), "kernels for cpu"),
        (lambda ns: jd.Library(ns, "BOTH"), "kind is one of"),
        (lambda ns: jd.Library("a b"), "identifier"),
        (lambda ns: jd.Library(ns).define(F, lambda: 0), "can't take"),
        (lambda ns: jd.Library(ns).define(F, abs, [jd.traits.Batched]), "leading batch axes"),
    ],
)
def test_a_failed_registration_leaves_nothing(ns, misuse, complaint):
    with pytest.raises(jd.RegistrationError, match=complaint):
        misuse(ns)
    assert ns not in jd.ops


def test_impl_before_the_definition(ns):
    jd.Library(ns, "IMPL", "CPU").impl("f", lambda x: x * 3)
    assert f"{ns}::f" not in jd.ops
    with pytest.raises(jd.RegistrationError, match="can't take"):
        jd.define(f"{ns}::f(Tensor x, Tensor y) -> Tensor")
    assert jd.op(f"{ns}::{F}")(lambda x: x * 2)(1.0) == 3


def test_closing_brings_back_what_was_replaced(ns):
    op = jd.op(f"{ns}::{F}")(lambda x: x)
    op.register_kernel("cpu")(lambda x: x * 2)
    f = jax.jit(lambda x: op(x))
    first, second = jd.Library(ns, "IMPL", "cpu"), jd.Library(ns, "IMPL", "cpu")
    first.impl("f", lambda x: x * 3)
    second.impl(op, lambda x: x * 4)
    first.close()
    assert f(1.0) == 4
    second.close()
    assert f(1.0) == 2
    with jd.Library(ns, "FRAGMENT") as lib:
        with pytest.warns(jd.RedefinitionWarning):
            lib.define(F, lambda x: x * 5)
        assert f(1.0) == 5
    assert f(1.0) == 2
    with pytest.raises(jd.RegistrationError, match="closed"):
        lib.impl("f", abs)


def test_a_closed_librarys_operators_are_gone(ns):
    with jd.Library(ns) as lib:
        op = lib.define(F, lambda x: x)
        op.register_kernel("cpu")(lambda x: x * 2)
        callers = [op, jax.jit(op), getattr(jd.ops, ns).f]
        assert [f(1.0) for f in callers] == [2] * 3
    for f in callers:
        with pytest.raises(jd.NotRegisteredError, match="closed"):
            f(1.0)
    assert not hasattr(jd.ops, ns)
    jd.Library(ns).define(F, lambda x: x)
    assert [f(1.0) for f in callers] == [1] * 3


def test_unknown_names_suggest_near_ones(ns):
    jd.op(f"{ns}::softmax.dim(Tensor x) -> Tensor")(abs)
    for name, near in [
        (f"{ns}::sofmax", f"{ns}::softmax"),
        (f"{ns}::softmax.dims", f"{ns}::softmax.dim"),
        ("atem::add", "aten"),
    ]:
        with pytest.raises(jd.NotRegisteredError, match=f"did you mean `{near}`"):
            jd.call(name, [1.0])


def test_an_entry_point_loads_once_and_other_threads_wait(ns, tmp_path, monkeypatch):
    (tmp_path / f"{ns}-1.dist-info").mkdir()
    (tmp_path / f"{ns}-1.dist-info/METADATA").write_text(f"Name: {ns}\nVersion: 1\n")
    (tmp_path / f"{ns}-1.dist-info/entry_points.txt").write_text(
        f"[jdispatch.namespaces]\n{ns} = {ns}_ops\n"
    )
    source = f"""
        import time
        import jdispatch as jd
        jd.op("{ns}::f(Tensor x) -> Tensor")(lambda x: x)
        first = jd.ops.{ns}.f
        time.sleep(0.3)
        jd.op("{ns}::f.late(Tensor x, int n) -> Tensor")(lambda x, n: first(x) * n)
    """
    (tmp_path / f"{ns}_ops.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    assert f"{ns}_ops" not in sys.modules
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda _: set(getattr(jd.ops, ns).f.overloads), range(4)))
    assert seen == [{"", "late"}] * 4
    assert jd.call(f"{ns}::f", [jnp.ones(()), 2]) == 2
