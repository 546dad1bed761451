"""What it costs to call a NumPy, Numba or C++ kernel, and to load one from the disk cache."""

import ctypes
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd
from benchmarks.harness import Result, check_close, race, report

STEPS = 1000

CPP = """
#include "xla/ffi/api/ffi.h"
namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
ffi::Error Run(Floats x, ffi::Result<Floats> out) {
  for (size_t i = 0; i < x.element_count(); ++i) out->typed_data()[i] = x.typed_data()[i] + 1;
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(Increment, Run, ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>());
"""

FIRST_CALL = """
import time
import jax, numpy as np
import jdispatch as jd

def increment(x, out):
    out[:] = x + 1

x = np.zeros(8, np.float32)
jax.jit(lambda x: x * 2)(x)
op = jd.define("first::call(Float<n> x) -> Float<n>")
op.register_kernel("cpu")(jd.numba_kernel(increment))
for fn in (jax.jit(lambda x: x + 1), op):
    start = time.perf_counter()
    assert fn(x)[0] == 1
    print(time.perf_counter() - start)
"""


def with_numpy(x: np.ndarray) -> np.ndarray:
    return x + 1


def with_numba(x: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(x)):
        out[i] = x[i] + 1


def operator(name: str, kernel: Any) -> Any:
    op = jd.define(f"foreign::{name}(Float<n> x) -> Float<n>")
    op.register_kernel("cpu")(kernel)
    return op


def bare_ffi_call() -> Callable[[jax.Array], jax.Array]:
    """The same handler, built and bound as JAX's guide to the FFI does it."""
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/bare.so"
        flags = ["-O3", "-std=c++17", "-shared", "-fPIC", "-isystem", jax.ffi.include_dir()]
        subprocess.run(["c++", *flags, "-xc++", "-", "-o", library], input=CPP.encode(), check=True)
        jax.ffi.register_ffi_target("bare", jax.ffi.pycapsule(ctypes.CDLL(library).Increment))
    return lambda x: jax.ffi.ffi_call("bare", x)(x)


def looped(step: Callable[[jax.Array], jax.Array]) -> Callable[[], jax.Array]:
    x = jnp.zeros(8)
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, STEPS, lambda _, x: step(x), x))
    check_close(loop(x), x + STEPS, 0)
    return lambda: loop(x)


def run() -> Iterator[Result]:
    steps = {
        "pure_callback": lambda x: jax.pure_callback(lambda x: with_numpy(np.asarray(x)), x, x),
        "NumPy": operator("numpy", jd.numpy_kernel(with_numpy)),
        "Numba": operator("numba", jd.numba_kernel(with_numba)),
        "ffi_call": bare_ffi_call(),
        "C++": operator("cpp", jd.cpp_kernel(CPP, "Increment")),
    }
    seconds = race({name: looped(step) for name, step in steps.items()}, rounds=15)

    def ratio(name: str, above: str, below: str, **bound: Any) -> Result:
        detail = ", ".join(f"{n} {seconds[n] / STEPS * 1e6:.3g} µs" for n in (above, below))
        return Result(name, seconds[above] / seconds[below], detail=detail, **bound)

    for kind, least in {"Numba": 100, "NumPy": 5}.items():
        name = f"{kind} kernel in a jitted loop, faster than pure_callback"
        yield ratio(name, "pure_callback", kind, at_least=least)
    yield ratio("C++ kernel in a jitted loop, against ffi_call", "C++", "ffi_call", at_most=1.1)

    for _ in range(2):  # The first process fills the cache.
        printed = subprocess.check_output([sys.executable, "-c", FIRST_CALL])
    plain, ours = map(float, printed.split())
    detail = f"{ours:.3f} s, jnp {plain:.3f} s"
    yield Result("first call of a cached Numba kernel, against jnp's", ours / plain, detail=detail)


if __name__ == "__main__":
    report(run())
