"""What it costs to call PyTorch from JAX, and JAX from PyTorch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch

import jdispatch as jd
from jdispatch.torch import to_torch

from .harness import Result, check_close, duration, race, report_and_tabulate

STEPS = 200


def kernel_overhead() -> Result:
    """Calls in a compiled loop, so that JAX's own dispatch does not count."""
    op = jd.op("benchmark::tanh(Tensor x) -> Tensor")(jd.torch_kernel(torch.tanh))
    looped = jax.jit(lambda x: jax.lax.fori_loop(0, STEPS, lambda _, y: op(y), x))
    x = torch.linspace(-1, 1, 16)

    def eager() -> Any:
        y = x
        for _ in range(STEPS):
            y = torch.tanh(y)
        return y

    ours = functools.partial(looped, jax.device_put(x.numpy()))
    check_close(ours(), eager())
    seconds = race({"ours": ours, "eager": eager})
    extra = (seconds["ours"] - seconds["eager"]) / STEPS
    name = "torch_kernel on top of the PyTorch call, as a share of 15 µs"
    return Result(name, extra / 15e-6, at_most=1, detail=duration(extra))


def kept_speed(name: str, fn: Callable[..., Any], *shapes: tuple[int, ...]) -> Result:
    """The result and the gradients, through `to_torch` and in JAX alone."""
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    cotangent, converted = torch.randn(shapes[0]), to_torch(fn)

    def in_torch() -> Any:
        result = converted(*tensors)
        return result.detach(), torch.autograd.grad(result, tensors, cotangent)

    @jax.jit
    def both(cotangent: Any, *arrays: Any) -> Any:
        result, pull = jax.vjp(fn, *arrays)
        return result, pull(cotangent)

    arrays = [jax.device_put(np.array(x.detach().numpy())) for x in (cotangent, *tensors)]
    in_jax = functools.partial(both, *arrays)
    check_close(in_jax(), in_torch())
    seconds = race({"torch": in_torch, "jax": in_jax}, turn=0.1)
    detail = f"{duration(seconds['torch'])} against {duration(seconds['jax'])}"
    ratio = seconds["jax"] / seconds["torch"]
    return Result(f"to_torch of {name}, share of its speed", ratio, at_least=0.8, detail=detail)


def run() -> Iterator[Result]:
    yield kernel_overhead()
    yield kept_speed("sort, 256x4096", jd.ops.array.sort, (256, 4096))
    yield kept_speed("attention, 2x512x8x64", jd.ops.nn.attention, *[(2, 512, 8, 64)] * 3)


if __name__ == "__main__":
    report_and_tabulate(run())
