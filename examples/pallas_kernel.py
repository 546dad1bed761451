"""An operator with a Pallas kernel for NVIDIA GPUs. Whatever JAX can trace is a kernel as it is."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

import jdispatch as jd

BLOCK = 1024


@jd.op("pallas_kernel::swiglu(Float<*b> gate, Float<*b> x) -> Float<*b>", [jd.traits.Elementwise])
def swiglu(gate: jax.Array, x: jax.Array) -> jax.Array:
    """`x` gated by `silu(gate)`."""
    return jax.nn.silu(gate) * x


def fills_blocks(gate: jax.ShapeDtypeStruct, x: jax.ShapeDtypeStruct) -> bool:
    return gate.dtype == x.dtype == jnp.float32 and x.size > 0 and x.size % BLOCK == 0


# Mosaic GPU needs Hopper or later, so the kernel runs only where it is pinned or wins a tuning.
@swiglu.register_kernel("cuda", name="pallas", when=fills_blocks, opt_in=True)
def in_blocks(gate: jax.Array, x: jax.Array) -> jax.Array:
    # A kernel is traced only for its own platform, so a CPU user never pays for this import.
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def block(gate_ref: Any, x_ref: Any, out_ref: Any) -> None:
        part = pl.ds(jax.lax.axis_index("block") * BLOCK, BLOCK)
        gates = gate_ref[part]
        out_ref[part] = gates / (1 + jnp.exp(-gates)) * x_ref[part]

    out = jax.ShapeDtypeStruct((x.size,), x.dtype)
    kernel = plgpu.kernel(block, out_type=out, grid=(x.size // BLOCK,), grid_names=("block",))
    return kernel(gate.ravel(), x.ravel()).reshape(x.shape)


def main() -> None:
    gate, x = jax.random.normal(jax.random.key(0), (2, 4, BLOCK))
    with jd.use_kernel(swiglu, "pallas"):
        [call] = jd.explain(swiglu, gate, x, platform="cuda").calls
    print(f"when pinned on cuda, the kernel is `{call.kernel}`")
    error = jnp.abs(swiglu(gate, x) - jax.nn.silu(gate) * x).max()
    print(f"largest error on this {jax.default_backend()}: {error:.1e}")


if __name__ == "__main__":
    main()
