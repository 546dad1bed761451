"""Threads, exit, and what one process leaves for the next."""

import concurrent.futures
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import run_python

import jdispatch as jd
from jdispatch.foreign import artifacts
from jdispatch.foreign.numba import installation


def increment(x, out):
    if x.flat[0] < 0:
        raise ValueError("negative")
    for i in range(len(x)):
        out[i] = x[i] + 1


def increment_all(x):
    if x.flat[0] < 0:
        raise ValueError("negative")
    return x + 1


@pytest.mark.parametrize(
    "kernel",
    [
        jd.numpy_kernel(increment_all),
        jd.numpy_kernel(increment_all, per_block=True),
        jd.numba_kernel(increment, per_row=True),
    ],
)
def test_eight_threads(ns, kernel):
    pytest.importorskip(kernel.kind)
    op = jd.define(f"{ns}::f(Float<*b n> x) -> Float<*b n>", traits=[jd.traits.Batched])
    op.register_kernel("cpu")(kernel)
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, 10, lambda _, x: op(x), x))

    def work(thread):
        device = jax.devices("cpu")[thread % 4]
        for turn in range(5):
            x = jax.device_put(np.full((256, 640), thread + turn, np.float32), device)
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"raised.*negative"):
                loop(-1 - x).block_until_ready()
            assert (np.asarray(loop(x)) == thread + turn + 10).all()

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8), timeout=600))


def test_work_in_flight_finishes_before_exit():
    printed = run_python("""
        import atexit, time
        import jax, numpy as np
        import jdispatch as jd

        jax.config.update("jax_num_cpu_devices", 2)
        calls = []
        atexit.register(lambda: print(len(calls)))
        op = jd.define("exit::f(Float<*b> x) -> Float<*b>")
        op.register_kernel("cpu")(jd.numpy_kernel(lambda x: calls.append(time.sleep(0.002)) or x))
        loop = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, x: op(x), x @ x))
        for device in jax.devices("cpu") * 3:
            loop(jax.device_put(np.ones((200, 200), np.float32), device))
    """)
    assert printed == "300\n"


PROGRAM = """
    import json, sys
    import jax, numpy as np
    import jdispatch as jd
    import helpers

    jax.config.update("jax_compilation_cache_dir", "programs")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

    @jd.numba_kernel
    def compiled(x, out):
        if x[0] < 0:
            raise ValueError(x[0])
        scratch = np.empty(1)
        scratch[0] = helpers.scale(x[0])
        out[0] = scratch[0]

    class Table:
        offset = int(sys.argv[1])

    f, g = (jd.define(f"cache::{name}(Float<n> x) -> Float<n>") for name in "fg")
    f.register_kernel("cpu")(compiled)
    g.register_kernel("cpu")(jd.numpy_kernel(lambda x: helpers.scale(x)))
    h = jd.define("cache::h(Any table, Float<n> x) -> Float<n>")
    h.register_kernel("cpu")(jd.numpy_kernel(lambda table, x: x + table.offset))

    x = np.ones(1, np.float32)
    report = {"values": [f(x).item(), g(x).item(), h(Table(), x).item()]}
    try:
        f(-x).block_until_ready()
    except Exception as error:
        report["raised"] = "ValueError: -1.0" in str(error)
    report["hits"] = sum(event.endswith("cache_hits") for event in events)
    report["compiled"] = "numba" in sys.modules
    import numba

    assert numba.njit(lambda: len(np.empty(3)))() == 3 and numba._helperlib and f(x) == g(x)
    print(json.dumps(report))
"""


def test_caches_hit_and_are_never_stale(tmp_path):
    pytest.importorskip("numba")

    def run(factor, offset, padding=""):
        helper = f"import jdispatch as jd\n@jd.numba_helper\ndef scale(v): return v * {factor}"
        (tmp_path / "helpers.py").write_text(padding + helper)
        environment = {"JDISPATCH_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
        return json.loads(run_python(PROGRAM, offset, cwd=tmp_path, **environment))

    assert run(2, 10) == {"values": [2, 2, 11], "raised": True, "hits": 0, "compiled": True}
    assert run(2, 20, "\n\n") == {
        "values": [2, 2, 21],
        "raised": True,
        "hits": 2,
        "compiled": False,
    }
    assert run(3, 10) == {"values": [3, 3, 11], "raised": True, "hits": 0, "compiled": True}


def test_a_damaged_or_misplaced_entry_counts_as_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("JDISPATCH_CACHE_DIR", str(tmp_path))
    artifacts.store("kind", "a", b"code")
    assert artifacts.load("kind", "a") == b"code"
    entry = (tmp_path / "kind/a").read_bytes()
    (tmp_path / "kind/b").write_bytes(entry)
    (tmp_path / "kind/a").write_bytes(entry[:-1] + b"x")
    assert [artifacts.load("kind", key) for key in "abc"] == [None] * 3


def test_a_cache_that_cannot_be_written_stops_nothing(ns, tmp_path, monkeypatch):
    pytest.importorskip("numba")
    (tmp_path / "file").touch()
    monkeypatch.setenv("JDISPATCH_CACHE_DIR", str(tmp_path / "file"))

    def kernel(out):
        out[()] = 8128

    op = jd.define(f"{ns}::f() -> Int32<>")
    op.register_kernel("cpu")(jd.numba_kernel(kernel))
    assert op() == 8128


@pytest.mark.parametrize(
    ("source", "reason"),
    [("__version__ = '0.61.2'", "0.61.2 is too old"), ("1 / 0", "fails to import (ZeroDiv")],
)
def test_a_numba_that_does_not_work_is_passed_over(ns, monkeypatch, tmp_path, source, reason):
    pytest.importorskip("numba")
    op = jd.op(f"{ns}::f(Float<n> x) -> Float<n>")(lambda x: x + 5)
    op.register_kernel("cpu", name="numba")(jd.numba_kernel(increment))
    (tmp_path / "numba.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "numba")
    for name in ("problem", "llvm_problem", "identity"):
        monkeypatch.setattr(installation, name, getattr(installation, name).__wrapped__)
    assert op(jnp.zeros(1)) == 5
    assert reason in jd.explain(op, jnp.zeros(1)).calls[0].rejected["numba"]


@pytest.mark.parametrize(
    ("name", "features", "size"), [("generic", None, 16), ("haswell", "+avx2,+fma", 32)]
)
def test_numbas_variables_choose_the_cpu_and_key_the_cache(monkeypatch, name, features, size):
    pytest.importorskip("llvmlite")
    from jdispatch.foreign.llvm import cpu, loader

    monkeypatch.setenv("NUMBA_CPU_NAME", name)
    monkeypatch.setenv("NUMBA_CPU_FEATURES", features or "")
    if features is None:
        monkeypatch.delenv("NUMBA_CPU_FEATURES")
    for function in ("name", "features"):
        monkeypatch.setattr(cpu, function, getattr(cpu, function).__wrapped__)
    assert cpu.vector_bytes() == size
    assert f"{name!r}, {features or ''!r}" in loader.toolchain.__wrapped__()


def test_a_user_with_no_home(ns, monkeypatch):
    for name in ("JDISPATCH_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("os.path.expanduser", lambda path: path)
    artifacts.store("kind", "a", b"code")
    assert artifacts.load("kind", "a") is None
    assert jd.op(f"{ns}::f(Float<n> x) -> Float<n>")(lambda x: x + 5)(jnp.zeros(1)) == 5


def test_the_shipped_kernels_have_the_same_digests_in_every_process():
    pytest.importorskip("numba")
    source = """
        import importlib, inspect, pkgutil
        import jdispatch_kernels
        from jdispatch.foreign.numba.record import record

        for found in pkgutil.walk_packages(jdispatch_kernels.__path__, "jdispatch_kernels."):
            if found.name.endswith("_numba") or ".cpu" in found.name:
                for name, value in vars(importlib.import_module(found.name)).items():
                    if getattr(value, "__module__", None) == found.name and name[0] != "_":
                        if inspect.isfunction(value) and "__jdispatch_helper__" not in vars(value):
                            print(found.name, name, record(value, {}).digest(exact=False))
    """
    first, second = (run_python(source, PYTHONHASHSEED=seed).splitlines() for seed in "12")
    assert len(first) > 20 and first == second
