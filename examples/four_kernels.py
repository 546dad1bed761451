"""One operator with kernels in JAX, Numba, C++ and CUDA. Each device gets its own."""

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd


@jd.op(
    "four_kernels::shrink(Float<*b> x, *, float threshold=0.5) -> Float<*b>",
    traits=[jd.traits.Elementwise],
)
def shrink(x: jax.Array, *, threshold: float) -> jax.Array:
    """Moves each value towards zero by `threshold`, and no further."""
    return x - jnp.clip(x, -threshold, threshold)


@shrink.register_kernel("cpu", name="numba", priority=1)
@jd.numba_kernel(per_row=True, zeroed=False)
def _(x: float, threshold: float, out: np.ndarray) -> None:
    out[()] = x - min(max(x, -threshold), threshold)


CPP = """
#include <algorithm>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;

ffi::Error Run(Floats x, ffi::Result<Floats> out, double threshold) {
  const float t = threshold;
  std::transform(x.typed_data(), x.typed_data() + x.element_count(), out->typed_data(),
                 [t](float value) { return value - std::clamp(value, -t, t); });
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    Shrink, Run, ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>().Attr<double>("threshold"));
"""

CUDA = """
#include <cuda_runtime.h>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;

__global__ void ShrinkEach(const float* x, float* out, size_t n, float t) {
  const size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] - fminf(fmaxf(x[i], -t), t);
}

ffi::Error Run(cudaStream_t stream, Floats x, ffi::Result<Floats> out, double threshold) {
  const size_t n = x.element_count();
  if (n == 0) return ffi::Error::Success();
  ShrinkEach<<<(n + 255) / 256, 256, 0, stream>>>(x.typed_data(), out->typed_data(), n, threshold);
  const cudaError_t status = cudaGetLastError();
  if (status != cudaSuccess) return ffi::Error::Internal(cudaGetErrorString(status));
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(Shrink, Run,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<Floats>()
                                  .Ret<Floats>()
                                  .Attr<double>("threshold"));
"""


def is_float32(x: jax.ShapeDtypeStruct, *, threshold: float) -> bool:
    return x.dtype == jnp.float32


shrink.register_kernel("cpu", name="cpp", when=is_float32)(jd.cpp_kernel(CPP, "Shrink"))
# Nothing here needs nvcc until a program is lowered for a GPU.
shrink.register_kernel("cuda", name="cuda", when=is_float32)(jd.cuda_kernel(CUDA, "Shrink"))


def main() -> None:
    x = jnp.linspace(-1, 1, 5)
    for platform in ("cpu", "cuda", "tpu"):
        [call] = jd.explain(shrink, x, platform=platform).calls
        print(f"on {platform}, the kernel is `{call.kernel}`")

    on_cpu = jax.device_put(x, jax.devices("cpu")[0])
    for name in ("default", "numba", "cpp"):
        with jd.use_kernel(shrink, name):
            print(f"{name:>8}: {shrink(on_cpu)}")
    if jax.default_backend() == "gpu":
        print(f"    cuda: {shrink(x)}")
    print(f"gradient: {jax.grad(lambda x: shrink(x, threshold=0.25).sum())(x)}")


if __name__ == "__main__":
    main()
