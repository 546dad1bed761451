"""What `grad` and `vmap` cost on an operator, and what the quickstart's kernels gain."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd
from benchmarks.harness import Result, check_close, race, report_and_tabulate
from examples.quickstart import recurrence, scan_time


def inline(x: Any, w: Any) -> Any:
    normed = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
    return jax.nn.gelu(normed @ w)


layer = jd.op("transformations::layer(Float<*b n> x, Float<n n> w) -> Float<*b n>")(inline)


def uniform(count: int, *shape: int) -> list[jax.Array]:
    return list(jax.random.uniform(jax.random.key(0), (count, *shape)))


def _race(forms: dict[str, Callable[..., Any]], *args: Any) -> tuple[list[float], str]:
    """Each form's seconds under `jit`, once all agree with the first."""
    calls = {name: functools.partial(jax.jit(form), *args) for name, form in forms.items()}
    first, *others = calls.values()
    for other in others:
        check_close(other(), first())
    seconds = race(calls, rounds=21)
    return list(seconds.values()), ", ".join(f"{n} {s * 1e3:.3g} ms" for n, s in seconds.items())


def catch_all_gradient() -> Iterator[Result]:
    def twice(fn: Any, x: Any, w: Any) -> Any:
        return (fn(fn(x, w), w) ** 2).sum()

    def scanned(fn: Any, x: Any, w: Any) -> Any:
        return (jax.lax.scan(lambda x, _: (fn(x, w), None), x, length=8)[0] ** 2).sum()

    args = uniform(1, 384, 192)[0], uniform(1, 192, 192)[0] - 0.5
    for place, loss in {"": twice, " in scan": scanned}.items():
        forms = {
            name: jax.grad(functools.partial(loss, fn), (0, 1))
            for name, fn in {"inline": inline, "operator": layer}.items()
        }
        name = f"grad of a catch-all{place}, against inline code"
        (plain, ours), detail = _race(forms, *args)
        yield Result(f"{name}: time", ours / plain, at_most=1.05, detail=detail)
        plain, ours = (
            jax.jit(form).lower(*args).compile().memory_analysis().temp_size_in_bytes
            for form in forms.values()
        )
        yield Result(f"{name}: memory", ours / plain, at_most=1.05, detail=f"{ours:,} bytes")


def folded_vmap() -> Iterator[Result]:
    forms = {"direct": recurrence, "vmap": jax.vmap(jax.vmap(recurrence))}
    (direct, mapped), detail = _race(forms, *uniform(2, 12, 20, 48, 40))
    name = "vmap of a Batched Numba operator, against the direct call"
    yield Result(name, mapped / direct, at_most=1.1, detail=detail)


def recurrence_gradient() -> Iterator[Result]:
    def with_scan(a: Any, x: Any) -> Any:
        return scan_time(lambda h, now: (now[0] * h + now[1],) * 2, a, x)

    def with_associative_scan(a: Any, x: Any) -> Any:
        def combine(first: Any, then: Any) -> Any:
            return first[0] * then[0], first[1] * then[0] + then[1]

        return jax.lax.associative_scan(combine, (a, x), axis=1)[1]

    def both_passes(fn: Any, a: Any, x: Any, dh: Any) -> Any:
        h, pull = jax.vjp(fn, a, x)
        return h, pull(dh)

    fns = {"scan": with_scan, "associative_scan": with_associative_scan, "operator": recurrence}
    forms = {name: functools.partial(both_passes, fn) for name, fn in fns.items()}
    for shape in ((8, 96, 48), (16, 128, 128), (12, 700, 96)):
        (*peers, ours), detail = _race(forms, *uniform(3, *shape))
        name = f"Recurrence {'x'.join(map(str, shape))} with gradient, faster than JAX's scans"
        yield Result(name, min(peers) / ours, at_least=3, detail=detail)


def run() -> Iterator[Result]:
    for part in (catch_all_gradient, folded_vmap, recurrence_gradient):
        yield from part()


if __name__ == "__main__":
    report_and_tabulate(run())
