"""The races of loops, of rows and of a first call. Each prints its table in Markdown."""

import contextlib
import functools
import inspect
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd
from benchmarks.compiled import rows, short_rows, tuned, untuned
from benchmarks.harness import (
    Result,
    Rival,
    check_close,
    duration,
    race,
    seconds_a_call,
    table,
)

BATCH = 64
# With this, XLA compiles a whole loop as one function unless its body touches more bytes.
SMALL_LOOPS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000000"
PROGRAMS = tuned.PROGRAMS | untuned.PROGRAMS
MODES = {
    "value": lambda fn: fn,
    "gradient": jax.grad,
    "mapped gradient": lambda fn: jax.vmap(jax.grad(fn)),
}


def as_operator(fn: Callable[..., Any]) -> Any:
    arguments = ", ".join(f"Tensor {name}" for name in inspect.signature(fn).parameters)
    return jd.op(f"loops::{fn.__name__}({arguments}) -> Tensor")(fn)


def compiled(fn: Callable[..., Any], args: Any) -> tuple[Any, float]:
    """A call of `fn` on `args`, and the seconds from its Python code to machine code."""
    start = time.perf_counter()
    program = jax.jit(lambda *xs: fn(*xs)).lower(*args).compile()
    return functools.partial(program, *args), time.perf_counter() - start


def batch_of(x: np.ndarray) -> np.ndarray:
    return np.stack([x * (1 + n / 1000) if x.dtype.kind == "f" else x for n in range(BATCH)])


def arguments(name: str, mode: str) -> list[Any]:
    return [jnp.asarray(batch_of(x) if "mapped" in mode else x) for x in PROGRAMS[name][1:]]


@functools.cache
def flagged_call(name: str, mode: str) -> Callable[[], Any]:
    call, _ = compiled(MODES[mode](PROGRAMS[name][0]), arguments(name, mode))
    return lambda: jax.block_until_ready(call())


def flagged_seconds(name: str, mode: str, calls: int) -> float:
    """Runs in a second process, since XLA reads its flags once."""
    return seconds_a_call(flagged_call(name, mode), calls)


def loops(only: str) -> Iterator[Result]:
    lines, ratios, flagged, firsts = [], [], [], []
    with mock.patch.dict(os.environ, XLA_FLAGS=f"{os.environ.get('XLA_FLAGS', '')} {SMALL_LOOPS}"):
        other = multiprocessing.get_context("spawn").Pool(1)
    for name, (fn, *_) in PROGRAMS.items():
        if only.lower() not in name.lower():
            continue
        op, cells = as_operator(fn), []
        for mode, transform in MODES.items():
            stock, stock_first = compiled(transform(fn), arguments(name, mode))
            ours, our_first = compiled(transform(op), arguments(name, mode))
            flag = Rival(stock, lambda n, key=(name, mode): other.apply(flagged_seconds, (*key, n)))
            check_close(ours(), stock(), 2e-3)
            times = race({"ours": ours, "stock": stock, "flag": flag}, 3, 0.01, pause=0)
            ratios.append(times["stock"] / times["ours"])
            flagged.append(times["flag"] / times["ours"])
            firsts.append((our_first / (2 * stock_first + 0.5), f"{name}, {mode}"))
            cells += [f"{ratios[-1]:.1f}x", f"{flagged[-1]:.1f}x"]
            print(f"{name}, {mode}: {duration(times['ours'])}, {ratios[-1]:.1f}x", flush=True)
        lines.append([name, *cells])
    other.terminate()
    columns = [title for mode in MODES for title in (mode.capitalize(), "with the flag")]
    print(table(["Program", *columns], lines))
    is_oldest = jax.__version_info__ < (0, 11)
    yield Result("loops, geometric mean", statistics.geometric_mean(ratios), 15 if is_oldest else 6)
    yield Result("loops against XLA with its flag", statistics.geometric_mean(flagged))
    yield Result("loops, the worst", min(ratios), 0.95)
    ratio, which = max(firsts)
    yield Result("first call / (2 x XLA's + 0.5 s), the worst", ratio, at_most=1, detail=which)


def with_gradient(fn: Callable[..., Any], count: int) -> Callable[..., Any]:
    def both(cotangent: Any, *args: Any) -> Any:
        result, pull = jax.vjp(lambda *floats: fn(*floats, *args[count:]), *args[:count])
        return result, pull(cotangent)

    return both


def long_rows(only: str) -> Iterator[Result]:
    rng, lines, ratios, behind = np.random.default_rng(0), [], [], []
    for fn, signature, shipped in (body for body in rows.BODIES if only in body[0].__name__):
        op = jd.op(f"rows::{fn.__name__}{signature}", [jd.traits.Batched])(fn)
        for shape in (1024, 1024), (8192, 768), (256, 32000):
            sizes = {"weight": shape[1:], "bias": shape[1:]}
            args = [
                rng.integers(shape[1], size=shape[0], dtype=np.int32)
                if name == "labels"
                else rng.standard_normal(sizes.get(name, shape), np.float32)
                for name in inspect.signature(fn).parameters
            ]
            count = sum(x.dtype.kind == "f" for x in args)
            cotangent = rng.standard_normal(jax.eval_shape(fn, *args).shape, np.float32)
            args = jax.device_put([cotangent, *args])
            rivals = {"stock": fn} | ({"shipped": shipped} if shipped else {})
            calls = {n: compiled(with_gradient(f, count), args)[0] for n, f in rivals.items()}
            # Without this pin, a pattern would hand the body to the shipped kernel.
            with jd.use_kernel(shipped, "default") if shipped else contextlib.nullcontext():
                calls["ours"], _ = compiled(with_gradient(op, count), args)
            assert "jdispatch_compiled" in calls["ours"].func.as_text()
            check_close(calls["ours"](), calls["stock"]())
            times = race(calls, 9, 0.03, pause=0)
            ratios.append(times["stock"] / times["ours"])
            behind += [times["ours"] / times["shipped"]] if shipped else []
            cells = (
                duration(times["ours"]),
                f"{ratios[-1]:.1f}x",
                f"{behind[-1]:.2f}" if shipped else "",
            )
            lines.append([f"`{fn.__name__}`", f"{shape[0]} x {shape[1]}", *cells])
    print(table(["Body", "Rows", "Time", "Against `jax.jit`", "Time / shipped kernel's"], lines))
    yield Result("rows with their gradient, geometric mean", statistics.geometric_mean(ratios), 3)
    if behind:
        yield Result(
            "rows / shipped kernels, geometric mean", statistics.geometric_mean(behind), at_most=1.2
        )


def points(only: str) -> Iterator[Result]:
    rng, lines, ratios = np.random.default_rng(0), [], []
    for fn in (fn for fn in short_rows.PROGRAMS if only in fn.__name__):
        op, cells = as_operator(fn), []
        for count, clusters, dimensions in short_rows.SIZES:
            centres = 4 * rng.standard_normal((clusters, dimensions), np.float32)
            noise = rng.standard_normal((count, dimensions), np.float32) / 8
            args = jax.device_put([np.resize(centres, noise.shape) + noise, centres])
            calls = {name: compiled(f, args)[0] for name, f in (("ours", op), ("stock", fn))}
            check_close(calls["ours"](), calls["stock"]())
            times = race(calls, pause=0)
            ratios.append(times["stock"] / times["ours"])
            cells.append(f"{ratios[-1]:.1f}x")
        lines.append([f"`{fn.__name__}`", *cells])
    print(table(["Program", *(" x ".join(map(str, size)) for size in short_rows.SIZES)], lines))
    yield Result("short rows, geometric mean", statistics.geometric_mean(ratios), 2)


def long_body(_: str) -> Iterator[Result]:
    def body(y: Any) -> Any:
        for n in range(1250):
            y = y * 0.5 + jnp.sin(y + n % 7) * 0.4 - y * y * 0.01
        return y

    def fn(y: Any) -> Any:
        return jax.lax.fori_loop(0, 10, lambda _, y: body(y), y)

    args = [jnp.arange(6.0)]
    count = len(jax.make_jaxpr(body)(*args).eqns)
    (stock, stock_first), (ours, our_first) = (compiled(f, args) for f in (fn, as_operator(fn)))
    check_close(ours(), stock())
    detail = f"{our_first:.1f} s against {stock_first:.1f} s"
    name = f"first call of {count:,} equations / (2 x XLA's + 0.5 s)"
    yield Result(name, our_first / (2 * stock_first + 0.5), at_most=1, detail=detail)
