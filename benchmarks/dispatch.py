"""What an operator costs over plain JAX: in a program, called eagerly, to trace and to import."""

import importlib.util
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd
from benchmarks.harness import Result, check_close, compile_bytecode, race, report_and_tabulate

CALLS = 200
BURST = 200
IMPORT = """
import time
start = time.perf_counter()
import jax
middle = time.perf_counter()
import jdispatch
print(middle - start, time.perf_counter() - middle)
"""


def inline(x: Any, weight: Any, eps: float = 1e-6) -> Any:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * weight


_SIGNATURE = "(Float<*b n> x, Float<n> weight, float eps=1e-6) -> Float<*b n>"
rms_norm = jd.op(f"dispatch::rms_norm{_SIGNATURE}", [jd.traits.Batched])(inline)
for _schema in (_SIGNATURE, ".by(Tensor x, Scalar by) -> Tensor", ".n(Tensor x, int n) -> Tensor"):
    jd.op(f"dispatch::overloaded{_schema}")(inline if _schema == _SIGNATURE else jnp.multiply)

with_rule = jd.op(f"dispatch::with_rule{_SIGNATURE}", [jd.traits.Batched])(inline)
with_rule.register_vjp(lambda g, y, x, w, eps: jax.vjp(lambda x, w: inline(x, w, eps), x, w)[1](g))

X, W = (jnp.asarray(np.random.default_rng(0).random(shape, np.float32)) for shape in ((4, 8), 8))


def _instructions(fn: Callable[..., Any]) -> list[str]:
    """The optimized program's instructions, each with its type, but no names."""
    program = jax.jit(lambda x, w: jnp.tanh(fn(x * 2, w)).sum(0)).lower(X, W).compile()
    return re.findall(r"= (\S+ [\w-]+)\(", program.as_text())


def same_program() -> Iterator[Result]:
    ours, theirs = _instructions(rms_norm), _instructions(inline)
    detail = "the same instructions" if ours == theirs else "different instructions"
    ratio = len(ours) / len(theirs) if ours == theirs else float("inf")
    yield Result("Optimized HLO, against inline code", ratio, at_most=1, detail=detail)


def _torch_call() -> Callable[[], Any]:
    import torch

    @torch.library.custom_op("dispatch::rms_norm", mutates_args=())
    def custom(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
        return torch.rms_norm(x, weight.shape, weight, eps)

    x, w = torch.tensor(np.asarray(X)), torch.tensor(np.asarray(W))
    return lambda: custom(x, w)


def eager() -> Iterator[Result]:
    jitted, space = jax.jit(inline), jd.ops.dispatch
    calls = {
        "jax.jit": lambda: jitted(X, W),
        "operator": lambda: rms_norm(X, W),
        "with an attribute": lambda: rms_norm(X, W, eps=1e-6),
        "through three overloads": lambda: space.overloaded(X, W),
    }
    if importlib.util.find_spec("torch"):
        calls["custom_op"] = _torch_call()
    for call in calls.values():
        check_close(call(), inline(X, W), 1e-5)

    def burst(call: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            for _ in range(BURST):
                result = call()
            return result

        return run

    seconds = race({name: burst(call) for name, call in calls.items()}, rounds=21)

    def ratio(name: str, above: str, below: str, **bound: Any) -> Result:
        detail = ", ".join(f"{n} {seconds[n] / BURST * 1e6:.3g} µs" for n in (above, below))
        return Result(name, seconds[above] / seconds[below], detail=detail, **bound)

    yield ratio("Eager call, against jax.jit", "operator", "jax.jit", at_most=1.25)
    for name, bound in {"with an attribute": 1.25, "through three overloads": 1.5}.items():
        yield ratio(f"Eager call {name}, against jax.jit", name, "jax.jit", at_most=bound)
    if "custom_op" in calls:
        name = "Eager call, faster than torch.library.custom_op"
        yield ratio(name, "custom_op", "operator", at_least=2)


def tracing() -> Iterator[Result]:
    def lowered(fn: Callable[..., Any], transform: Callable[..., Any]) -> Any:
        def chain(x: Any, w: Any) -> Any:
            for _ in range(CALLS):
                x = fn(x, w)
            return x.sum()

        return jax.jit(transform(chain)).lower(X, W)

    def gradient(fn: Callable[..., Any]) -> Any:
        return jax.grad(fn, (0, 1))

    modes = {
        "forward": (lambda fn: fn, rms_norm),
        "under grad": (gradient, rms_norm),
        "by a VJP rule": (gradient, with_rule),
    }
    for mode, (transform, operator) in modes.items():
        forms = {"jnp": inline, "jax.jit": jax.jit(inline), "operator": operator}
        check_close(*(transform(lambda *xs, f=f: f(*xs).sum())(X, W) for f in (inline, operator)))
        times: dict[str, list[float]] = {name: [] for name in forms}
        for _ in range(5):
            for name, fn in forms.items():
                jax.clear_caches()
                start = time.perf_counter()
                lowered(fn, transform)
                times[name].append(time.perf_counter() - start)
        medians = {name: statistics.median(samples) for name, samples in times.items()}
        for peer, target in {"jnp": 3, "jax.jit": 0.91}.items():
            detail = ", ".join(f"{n} {medians[n] * 1e3:.0f} ms" for n in (peer, "operator"))
            name = f"Tracing and lowering {CALLS} calls {mode}, faster than {peer}"
            yield Result(name, medians[peer] / medians["operator"], target, detail=detail)


def importing() -> Iterator[Result]:
    compile_bytecode()
    runs = [subprocess.check_output([sys.executable, "-c", IMPORT]).split() for _ in range(7)]
    base, ours = (statistics.median(map(float, column)) for column in zip(*runs))
    detail = f"jax {base * 1e3:.0f} ms, jdispatch {ours * 1e3:.0f} ms more"
    yield Result("Importing jdispatch, against jax", 1 + ours / base, at_most=1.15, detail=detail)


def run() -> Iterator[Result]:
    for part in (same_program, eager, tracing, importing):
        yield from part()


if __name__ == "__main__":
    report_and_tabulate(run())
