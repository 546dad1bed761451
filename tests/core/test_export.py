import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, normal, run_python
from forking import run_script

import jdispatch as jd

SCHEMA = "f(Float<*b n> x, int k=2) -> Float<*b n//k>"


@pytest.fixture
def op(ns):
    op = jd.op(f"{ns}::{SCHEMA}", [jd.traits.Batched])(
        lambda x, k: jnp.sin(x[..., : x.shape[-1] // k])
    )
    op.register_kernel("cpu")(jd.numpy_kernel(lambda x, k: np.sin(x[..., : x.shape[-1] // k])))
    op.register_kernel("cuda")(lambda x, k: jnp.tanh(x[..., : x.shape[-1] // k]))
    return op


def test_an_export_is_portable_symbolic_and_for_several_platforms(op, tmp_path):
    pytest.importorskip("flatbuffers")
    shape = jax.export.symbolic_shape("b, 2*n")
    exported = jax.export.export(jax.jit(op), platforms=["cpu", "cuda", "tpu"])(
        jax.ShapeDtypeStruct(shape, jnp.float32)
    )
    assert "sine" in exported.mlir_module() and "tanh" in exported.mlir_module()
    (tmp_path / "f").write_bytes(exported.serialize(vjp_order=1))
    source = """
        import pathlib, sys
        sys.modules["jdispatch"] = None
        import jax, numpy as np
        jax.config.update("jax_platforms", "cpu")
        f = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes())).call
        x = np.ones((3, 4), "f")
        np.testing.assert_allclose(f(x), np.sin(x[:, :2]), rtol=1e-6)
        np.testing.assert_allclose(jax.grad(lambda x: f(x).sum())(x)[0, 0], np.cos(1), rtol=1e-6)
        print("ran")
    """
    assert run_python(source, tmp_path / "f") == "ran\n"


def test_a_symbolic_size_as_an_attribute_and_under_vmap(ns):
    op = jd.op(f"{ns}::f(Tensor x, SymInt n) -> Tensor")(lambda x, n: jnp.tile(x, n))
    (b,) = jax.export.symbolic_shape("b")
    f = jax.jit(lambda x: jax.vmap(lambda row: op(row, x.shape[0]))(x))
    exported = jax.export.export(f)(jax.ShapeDtypeStruct((b, 2), jnp.float32))
    x = normal(3, 2)
    assert_close(exported.call(x), jnp.tile(x, 3))


def test_settings_reach_the_kernels(ns):
    op = jd.op(f"{ns}::f(Tensor x) -> Tensor")(lambda x: x @ x)
    op.register_kernel("cpu")(lambda x: x @ x + jnp.zeros((), float).astype(x.dtype))

    def precise(x):
        with jax.default_matmul_precision("highest"):
            return op(x)

    assert "HIGHEST" in jax.jit(precise).lower(normal(2, 2)).as_text()
    assert "HIGHEST" not in jax.jit(op).lower(normal(2, 2)).as_text()
    with jax.enable_x64(True):
        assert op(np.eye(2) * (1 + 2.0**-40))[0, 0] > 1
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=f"{ns}::f"):
        op(jnp.diag(jnp.array([jnp.inf, 1.0])))


def test_operators_pickle(op, ns, tmp_path, monkeypatch):
    assert pickle.loads(pickle.dumps(op)) is op
    overloads = getattr(jd.ops, ns).f
    assert pickle.loads(pickle.dumps(overloads)) is overloads
    (tmp_path / "pickled_ops.py").write_text(
        "import jdispatch as jd\n"
        "twice = jd.op('pickled::twice(Tensor x) -> Tensor')(lambda x: x * 2)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    data = pickle.dumps(__import__("pickled_ops").twice).hex()
    script = tmp_path / "load.py"
    script.write_text(f"import pickle; print(pickle.loads(bytes.fromhex('{data}'))(2))")
    assert run_script(script).stdout == "4\n"
