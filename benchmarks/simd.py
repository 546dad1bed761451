"""Kernels as a user writes them: plain loops against XLA, and `simd` against a shipped kernel."""

import math
import pathlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd
from jdispatch import simd

from .harness import Result, check_close, race, report_and_tabulate

MATH = {
    "exp": jnp.exp, "expm1": jnp.expm1, "log": jnp.log, "log1p": jnp.log1p, "tanh": jnp.tanh,
    "sin": jnp.sin, "cos": jnp.cos, "erf": jax.lax.erf, "pow": jnp.pow, "atan2": jnp.atan2,
}  # fmt: skip
LEVEL = 0.91
RNG = np.random.default_rng(0)


def _speedup(ours: Callable[..., Any], theirs: Callable[..., Any], *arrays: np.ndarray) -> float:
    operands, forms = jax.device_put(arrays), {"ours": jax.jit(ours), "theirs": jax.jit(theirs)}
    check_close(*(form(*operands) for form in forms.values()), 1e-5)
    rivals = {name: lambda form=form: form(*operands) for name, form in forms.items()}
    seconds = race(rivals, rounds=15, turn=0.005, pause=0.001)
    return seconds["theirs"] / seconds["ours"]


def _operator(name: str, body: Any, kernel: Any, arguments: str = "Float<*b n> x") -> Any:
    operator = jd.op(f"user::{name}({arguments}) -> Float<*b n>", [jd.traits.Batched])(body)
    operator.register_kernel("cpu")(jd.numba_kernel(kernel, per_row=True))
    return operator


def _plain_loop(name: str) -> Any:
    function, stock = getattr(math, name), MATH[name]

    def of_one(x, out):
        for i in range(x.size):
            out[i] = function(x[i])

    def of_two(x, y, out):
        for i in range(x.size):
            out[i] = function(x[i], y[i])

    if name in ("pow", "atan2"):
        return _operator(name, lambda x, y: stock(x, y), of_two, "Float<*b n> x, Float<*b n> y")
    return _operator(name, lambda x: stock(x), of_one)


def functions() -> Iterator[Result]:
    for name, stock in MATH.items():
        loop = _plain_loop(name)
        for dtype in ("float32", "float64"):
            arrays = RNG.uniform(0.1, 5, (1 + (name in ("pow", "atan2")), 256, 1024)).astype(dtype)
            with jax.enable_x64(dtype == "float64"):
                speedup = _speedup(loop, stock, *arrays)
            yield Result(f"A plain loop over `{name}` in {dtype}, over XLA", speedup, LEVEL)


def plain_kernels() -> Iterator[Result]:
    def softplus(x):
        return jnp.log1p(jnp.exp(x))

    def softplus_loop(x, out):
        for i in range(x.size):
            out[i] = np.log1p(np.exp(x[i]))

    def rms_norm(x, weight):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True)) * weight

    def rms_norm_expression(x, weight, out):
        out[:] = x / np.sqrt(np.mean(x * x)) * weight

    loop = _operator("softplus", softplus, softplus_loop)
    expression = _operator(
        "rms_norm", rms_norm, rms_norm_expression, "Float<*b n> x, Float<n> weight"
    )
    for shape in [(512, 768), (4096, 1024)]:
        x, size = RNG.standard_normal(shape, np.float32), "{} x {}".format(*shape)
        speedup = _speedup(loop, softplus, x)
        yield Result(f"A loop over `log1p(exp(x))`, {size}, over XLA", speedup, LEVEL)
        speedup = _speedup(expression, rms_norm, x, x[0])
        yield Result(f"An RMS norm as one NumPy expression, {size}, over XLA", speedup, LEVEL)


def steps_of_the_manual() -> Iterator[Result]:
    page = (pathlib.Path(__file__).parents[1] / "docs" / "simd.md").read_text(encoding="utf-8")
    scope: dict[str, Any] = {"__name__": "manual"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), scope)
    x = RNG.standard_normal((512, 1000), np.float32)
    for step, name in enumerate(["plain", "vectors", "tasks"], 1):

        def pinned(x: jax.Array, name: str = name) -> jax.Array:
            with jd.use_kernel(scope["logsumexp"], name):
                return scope["logsumexp"](x)

        speedup = _speedup(pinned, lambda x: jax.nn.logsumexp(x, -1), x)
        yield Result(f"Step {step} of `logsumexp`, 512 x 1000, over XLA", speedup)


@jd.op("user::cross_entropy(Float<*b n> x, Int<*b> labels) -> Float<*b>", [jd.traits.Batched])
def cross_entropy(x, labels):
    return jax.nn.logsumexp(x, -1) - jnp.take_along_axis(x, labels[..., None], -1)[..., 0]


# It uses nothing but the third step of docs/simd.md.
@cross_entropy.register_kernel("cpu", name="tasks", when=simd.at_least(4096))
@jd.numba_kernel(
    tasks=lambda x, labels: simd.task_count(x.size, labels.size), zeroed=False, boundscheck=False
)
def _(task, n_tasks, x, labels, out):
    n, step = x.shape[-1], simd.lanes(x)
    first, last = simd.share(task, n_tasks, out.size)
    for row in range(first, last):
        start, label = row * n, labels.flat[row]
        peaks = simd.splat(x, -np.inf)
        for i in range(0, n, step):
            part = simd.load_first(x, start + i, n - i, -np.inf)
            peaks = simd.where(part > peaks, part, peaks)
        peak = simd.max_lane(peaks)
        sums = simd.splat(x, 0)
        for i in range(0, n, step):
            simd.prefetch(x, start + n + i)
            sums += simd.exp_nonpositive(simd.load_first(x, start + i, n - i, -np.inf) - peak)
        picked = x.flat[start + label] if 0 <= label < n else np.nan
        out.flat[row] = np.log(simd.sum_lanes(sums)) - (picked - peak)


def against_the_shipped_kernel() -> Iterator[Result]:
    for rows, n in [(64, 100), (512, 1000), (128, 32000)]:
        arrays = RNG.standard_normal((rows, n), np.float32), RNG.integers(n, size=rows, dtype="i4")
        speedup = _speedup(cross_entropy, jd.ops.nn.cross_entropy, *arrays)
        name = f"A cross-entropy after step 3, {rows} x {n}, over `nn::cross_entropy`"
        yield Result(name, speedup, round(1 / 1.3, 2))


def run() -> Iterator[Result]:
    for part in (functions, plain_kernels, steps_of_the_manual, against_the_shipped_kernel):
        yield from part()


if __name__ == "__main__":
    report_and_tabulate(run())
