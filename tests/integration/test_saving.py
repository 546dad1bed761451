"""`jd.save` and `jd.load`."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd

LIBRARY = """
import jax, jax.numpy as jnp, numpy as np, jdispatch as jd

@jd.op("saved::shift(Float<n> x, float by) -> Float<n>")
@jd.numpy_kernel
def shift(x, by):
    return x + by

@jd.op("saved::scale(Float<n> x) -> Float<n>")
@jd.numba_kernel
def scale(x, out):
    for i in range(x.size):
        out[i] = {factor} * x[i]

@jd.op("saved::cube(Float<n> x) -> Float<n>")
@jd.compiled_kernel
def cube(x):
    return x**3
"""
SAVE = """
from library import *
from jdispatch.importing import Fields

def model(params, x):
    y = jnp.linalg.solve(params["a"], cube(scale(shift(x, 1.0))))
    return Fields(y=jd.ops.prim.checked(y, x >= 0, "negative input"))

params = {"a": 4 * jnp.eye(2)}
lowered = jax.jit(model).lower(params, jnp.ones(2))
assert "jdispatch_compiled" in lowered.as_text()
jd.save("model.jd", (lowered, params))
"""
LOAD = """
import sys, numpy as np, jdispatch as jd

model, params = jd.load("model.jd")
assert model(params, np.float32([0, 1])).y.tolist() == [2, 16]
assert not {"numba", "torch"} & sys.modules.keys()
try:
    model(params, np.float32([0, -1])).y.block_until_ready()
except Exception as error:
    print(error)

import library
assert library.scale(np.float32([1, 2])).tolist() == [3, 6]
assert jd.load("model.jd")[0](params, np.float32([0, 1])).y.tolist() == [2, 16]
"""


def test_another_process_runs_the_saved_kernels_beside_edited_ones(tmp_path):
    pytest.importorskip("numba")

    def run(script, factor):
        (tmp_path / "library.py").write_text(LIBRARY.format(factor=factor))
        env = {**os.environ, "JDISPATCH_CACHE_DIR": str(tmp_path / f"cache{factor}")}
        command = [sys.executable, "-B", "-c", script]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(SAVE, factor=2)
    assert "negative input" in run(LOAD, factor=3)


def test_arrays_and_other_values_come_back_as_they_were(tmp_path):
    with jax.enable_x64(True):
        wide = jnp.array([2**40])
    shared = jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3)
    arrays = [shared, shared, wide, jnp.zeros((0, 3)), jnp.array(True), jnp.asarray(2.0)]
    arrays.append(np.arange(6.0).reshape(2, 3).T)
    jd.save(tmp_path / "file", (arrays, jax.random.key(3), {"name": "text"}))
    loaded, key, other = jd.load(tmp_path / "file")
    for found, given in zip(loaded, arrays, strict=True):
        assert type(found) is type(given) and jax.typeof(found) == jax.typeof(given)
        np.testing.assert_array_equal(np.asarray(found), np.asarray(given), strict=True)
    assert loaded[0] is loaded[1] and key == jax.random.key(3) and other == {"name": "text"}


def test_a_program_keeps_its_constants_donations_and_devices(tmp_path):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[1:3], "x"), jax.P("x"))
    x, table = jax.device_put(np.ones(64, np.float32), sharding), jnp.arange(64.0)
    jd.save(tmp_path / "file", jax.jit(lambda x: x + table, donate_argnums=0).lower(x).compile())
    y = jd.load(tmp_path / "file")(x)
    assert y.tolist() == list(range(1, 65)) and y.sharding == sharding and x.is_deleted()


def test_another_machine_is_refused_but_gets_the_weights(tmp_path, monkeypatch):
    jd.save(tmp_path / "file", (jax.jit(jnp.sin).lower(1.0), jnp.ones(2)))
    monkeypatch.setattr("jdispatch.base.machine.processor", lambda: "Z80")
    with pytest.raises(jd.UnsupportedError, match=r"another CPU: .* has Z80"):
        jd.load(tmp_path / "file")
    program, weights = jd.load(tmp_path / "file", programs=False)
    assert program is None and weights.tolist() == [1, 1]


def test_a_changed_numpy_kernel_is_refused(tmp_path, ns):
    op = jd.define(f"{ns}::f(Float<n> x) -> Float<n>")
    op.register_kernel("cpu", name="host")(jd.numpy_kernel(lambda x: x + 1))
    jd.save(tmp_path / "file", jax.jit(op).lower(jnp.ones(2)))
    assert jd.load(tmp_path / "file")(jnp.ones(2)).tolist() == [2, 2]
    op.register_kernel("cpu", name="host")(jd.numpy_kernel(lambda x: x + 2))
    with pytest.raises(jd.UnsupportedError, match=f"`host` of {ns}::f is not the one"):
        jd.load(tmp_path / "file")


def test_what_cannot_be_saved_is_refused_and_the_old_file_stays(tmp_path):
    jd.save(path := tmp_path / "file", 1)
    calling = jax.jit(lambda x: jax.pure_callback(np.sin, x, x))
    with pytest.raises(jd.UnsupportedError, match="Python object of this process"):
        jd.save(path, calling.lower(jnp.ones(2)))
    with pytest.raises(jd.ArgumentError, match=r"save `fn.lower"):
        jd.save(path, calling)
    assert jd.load(path) == 1 and list(tmp_path.iterdir()) == [path]


def test_a_damaged_file_is_refused(tmp_path):
    jd.save(path := tmp_path / "file", jnp.ones(32))
    whole = path.read_bytes()
    flipped = whole[:50] + bytes([whole[50] ^ 1]) + whole[51:]
    cases = {
        b"": "not written",
        whole[:40]: "truncated",
        whole[:-1]: "truncated",
        flipped: "damaged",
    }
    for data, why in cases.items():
        path.write_bytes(data)
        with pytest.raises(jd.ArgumentError, match=why):
            jd.load(path)
