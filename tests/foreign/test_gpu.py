"""GPUs: what can be checked without a GPU, and under the mark `gpu` the rest."""

import ctypes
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
from jdispatch.foreign.native import build
from jdispatch.primitive.call import CALL
from jdispatch.primitive.expansion import Target, expand
from jdispatch.primitive.tracing import OPAQUE, equations, uses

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


def test_pallas_is_in_the_program_for_cuda_when_pinned(pallas, capsys):
    with jd.use_kernel(pallas["swiglu"], "pallas"):
        assert targets(pallas["swiglu"], "cuda", X, X) == ["mosaic_gpu"]
    assert targets(pallas["swiglu"], "cuda", X, X) == targets(pallas["swiglu"], "cpu", X, X) == []
    pallas["main"]()
    assert "on cuda, the kernel is `pallas`" in capsys.readouterr().out


def test_a_mosaic_kernel_is_opaque_so_that_it_is_split_over_devices(pallas):
    assert uses(jax.make_jaxpr(pallas["in_blocks"])(X, X), OPAQUE)


def test_cuda_is_built_for_the_gpus_at_hand_unless_the_flags_choose(monkeypatch):
    need("nvcc")
    monkeypatch.setattr(build, "_compute_capabilities", lambda: ["80", "90"])
    source = """
        #define TEXT(...) #__VA_ARGS__
        #define EXPANDED(...) TEXT(__VA_ARGS__)
        extern "C" { const char* built_for = EXPANDED(__CUDA_ARCH_LIST__); }
    """
    library = build.Source(build.CUDA, source, ()).library("test")
    assert ctypes.c_char_p.in_dll(library, "built_for").value == b"800,900"
    assert not build.Source(build.CUDA, source, ("-arch=sm_75",))._architectures()


def test_a_host_kernel_serves_a_gpu_that_has_no_other(ns):
    op = jd.op(f"{ns}::f(Float<m n> x) -> Float<n>")(jd.numpy_kernel(lambda x: x[0]))
    [call] = jd.explain(op, X, platform="cuda").calls
    assert call.kernel == "default" and "8192 bytes to the host and 4096 back" in call.reason
    assert jd.explain(op, X, platform="tpu").calls[0].kernel is None
    op.register_kernel("gpu", name="own")(lambda x: x[0])
    assert jd.explain(op, X, platform="cuda").calls[0].kernel == "own"


def test_the_program_for_a_gpu_calls_host_kernels_back_in_order(ns):
    pytest.importorskip("numba")
    log = []

    @jd.op(f"{ns}::double(Int<n> x) -> Int<n>")
    @jd.numba_kernel
    def double(x, out):
        out[0] = 2 * x[0]

    note = jd.op(f"{ns}::note(Int<n> x) -> ()", traits=[jd.traits.SideEffect])(
        jd.numpy_kernel(lambda x: log.append(int(x[0])))
    )

    def as_for_cuda(op, x):
        [equation] = [e for e in equations(jax.make_jaxpr(op)(x)) if CALL in e.params]
        return expand(equation.params[CALL], Target("cuda"), x)

    @jax.jit
    def program(x):
        for _ in range(3):
            [x] = as_for_cuda(double, x)
            as_for_cuda(note, x)
        return x

    # A second CPU device stands in for the GPU.
    x = jax.device_put(np.ones(1, np.int32), jax.devices("cpu")[1])
    assert "jdispatch_" not in program.lower(x).as_text()
    assert program(x) == 8
    jax.effects_barrier()
    assert log == [2, 4, 8]


@pytest.mark.gpu
def test_a_host_kernel_on_a_gpu(ns):
    op = jd.op(f"{ns}::f(Float<m n> x) -> Float<n>")(jd.numpy_kernel(lambda x: x[0]))
    assert_close(jax.jit(lambda x: op(x * 2))(jax.device_put(X, jax.devices("gpu")[0])), X[0] * 2)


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
