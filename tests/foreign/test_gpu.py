"""The two GPU examples: what can be checked without a GPU, and under the mark `gpu` the rest."""

import pathlib
import re
import runpy
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, normal
from jax._src.pallas.mosaic_gpu.interpret.params import force_gpu_interpret_mode

import jdispatch as jd

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
X = np.asarray(normal(2, 1024))
SHRUNK = np.sign(X) * np.maximum(np.abs(X) - 0.5, 0)


@pytest.fixture(scope="module")
def four():
    pytest.importorskip("numba")
    return runpy.run_path(str(EXAMPLES / "four_kernels.py"))


@pytest.fixture(scope="module")
def pallas():
    pytest.importorskip("jax.experimental.pallas.mosaic_gpu")
    return runpy.run_path(str(EXAMPLES / "pallas_kernel.py"))


def need(compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")


def targets(fn, platform, *args):
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return re.findall(r"custom_call @(jdispatch_[a-z]+|mosaic_gpu)", text)


def test_a_cpu_user_needs_no_nvcc(four, monkeypatch):
    monkeypatch.setenv("NVCC", "no-such-nvcc")
    assert targets(four["shrink"], "cpu", X) == ["jdispatch_numba"]
    assert targets(four["shrink"], "tpu", X) == []


def test_the_program_for_cuda_holds_what_nvcc_compiled(four):
    need("nvcc")
    assert targets(four["shrink"], "cuda", X) == ["jdispatch_cuda"]
    assert targets(four["shrink"], "cuda", X.astype(np.float16)) == []


def test_a_missing_nvcc_is_reported(ns, monkeypatch):
    monkeypatch.setenv("NVCC", "no-such-nvcc")
    op = jd.define(f"{ns}::f(Float<*b> x) -> Float<*b>")
    op.register_kernel("cuda")(jd.cuda_kernel("// never compiled", "F"))
    with pytest.raises(jd.RegistrationError, match="CUDA compiler, and `no-such-nvcc` was not"):
        targets(op, "cuda", X)


def test_the_cpu_kernels_agree(four, capsys):
    need("c++")
    for name in ("default", "numba", "cpp"):
        with jd.use_kernel(four["shrink"], name), jax.default_device(jax.devices("cpu")[0]):
            assert_close(four["shrink"](X), SHRUNK)
    four["main"]()
    assert "on cuda, the kernel is `cuda`" in capsys.readouterr().out


def test_pallas_is_in_the_program_for_cuda_alone(pallas, capsys):
    assert targets(pallas["swiglu"], "cuda", X, X) == ["mosaic_gpu"]
    assert targets(pallas["swiglu"], "cpu", X, X) == []
    pallas["main"]()
    assert "on cuda, the kernel is `pallas`" in capsys.readouterr().out


def test_pallas_in_interpret_mode(pallas):
    with force_gpu_interpret_mode():
        result = pallas["in_blocks"](jnp.asarray(X), jnp.asarray(SHRUNK))
    assert_close(result, jax.nn.silu(X) * SHRUNK)


@pytest.mark.gpu
def test_the_kernel_follows_the_device_of_its_arrays(four):
    fn = jax.jit(four["shrink"])
    for platform, kind in [("gpu", "cuda"), ("cpu", "numba")] * 2:
        device = jax.devices(platform)[0]
        x = jax.device_put(X, device)
        assert f"jdispatch_{kind}" in fn.lower(x).as_text()
        for result in (fn(x), four["shrink"](x), jax.vmap(four["shrink"])(x)):
            assert result.devices() == {device}
            assert_close(result, SHRUNK)


@pytest.mark.gpu
def test_pallas_on_a_gpu(pallas):
    with jd.use_kernel(pallas["swiglu"], "pallas"):
        assert_close(pallas["swiglu"](X, SHRUNK), jax.nn.silu(X) * SHRUNK)
