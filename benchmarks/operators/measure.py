"""Checks a case's forms against each other, then races them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd

from ..harness import check_close, race
from .case import Case, Form, torch

MODES = ("forward", "gradient", "fused")


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds a call: ours, and each peer's in its fastest form."""

    case: Case
    mode: str
    ours: float
    stock: float
    torch: float | None
    forms: dict[str, float]

    @property
    def over_stock(self) -> float:
        return self.stock / self.ours

    @property
    def over_peers(self) -> float:
        return min(self.stock, self.torch or self.stock) / self.ours

    @property
    def is_headline(self) -> bool:
        """Whether PyTorch takes part. The other races only guard against losing to stock JAX."""
        return _is_headline(self.case, self.mode)


def _is_headline(case: Case, mode: str) -> bool:
    return case.data == "random" and case.size != "tiny" and mode != "fused"


def modes_of(case: Case) -> Iterator[str]:
    yield "forward"
    if case.data == "random":
        if case.gradient:
            yield "gradient"
        if case.size in ("small", "medium"):
            yield "fused"


def measure(case: Case, mode: str, *, compile_torch: bool, autotune: bool) -> Timing:
    rng = np.random.default_rng(0)
    arrays = list(case.arguments(rng))
    if mode == "gradient":
        result = jax.tree.leaves(jax.eval_shape(case.ours, *arrays))[0]
        arrays.append(rng.standard_normal(result.shape).astype(result.dtype))
    operands = jax.device_put(arrays)

    def in_mode(form: Form) -> Form:
        if mode == "gradient":
            return functools.partial(_with_jax_gradient, form, case.gradient)
        return functools.partial(_between_neighbours, form) if mode == "fused" else form

    if autotune:
        jd.autotune(in_mode(case.ours), *operands)
    forms = {"ours": case.ours} | {f"jax {name}": form for name, form in case.stock.items()}
    rivals: dict[str, Callable[[], Any]] = {
        name: functools.partial(jax.jit(in_mode(form)), *operands) for name, form in forms.items()
    }
    if _is_headline(case, mode):
        rivals |= _torch_rivals(case, mode, arrays, compile_torch or case.compile_torch)
    _check(rivals, case.tolerance)

    # Calls of microseconds are disturbed more often, so they get more and shorter turns.
    brief = case.size in ("tiny", "small")
    seconds = race(rivals, rounds=9 if brief else 5, turn=0.003 if brief else 0.02)

    def fastest(peer: str) -> Any:
        return min((time for name, time in seconds.items() if name.startswith(peer)), default=None)

    return Timing(case, mode, seconds["ours"], fastest("jax"), fastest("torch"), seconds)


def _with_jax_gradient(form: Form, positions: Sequence[int], *arrays: jax.Array) -> Any:
    *arguments, cotangent = arrays

    def first_result(*varied: jax.Array) -> jax.Array:
        replaced = dict(enumerate(arguments)) | dict(zip(positions, varied))
        return jax.tree.leaves(form(*replaced.values()))[0]

    result, pull_back = jax.vjp(first_result, *(arguments[i] for i in positions))
    return result, pull_back(cotangent)


def _with_torch_gradient(form: Form, positions: Sequence[int], *tensors: Any) -> Any:
    *arguments, cotangent = tensors
    result = form(*arguments)
    result = result[0] if isinstance(result, tuple) else result
    return result, torch.autograd.grad(result, [arguments[i] for i in positions], cotangent)


def _between_neighbours(form: Form, first: jax.Array, *others: jax.Array) -> Any:
    """Surrounds `form` with elementwise work, which XLA can fuse with its own code alone."""

    def neighbour(x: jax.Array) -> jax.Array:
        return x * 0.5 + 0.25 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.abs(x)

    return jax.tree.map(neighbour, form(neighbour(first), *others))


def _torch_rivals(
    case: Case, mode: str, arrays: Sequence[np.ndarray], also_compiled: bool
) -> dict[str, Callable[[], Any]]:
    on_gpu = jax.default_backend() == "gpu"
    if torch is None or (on_gpu and not torch.cuda.is_available()):
        return {}
    from ..torch_peer import pinned

    tensors = [torch.tensor(array, device="cuda" if on_gpu else "cpu") for array in arrays]
    cotangents = [tensors.pop()] if mode == "gradient" else []
    tensors = list(case.to_torch(*tensors)) if case.to_torch else tensors
    forms = {f"torch {name}": form for name, form in case.torch.items()}
    if also_compiled:
        torch.compiler.reset()
        forms |= {f"{name} compiled": torch.compile(f, dynamic=False) for name, f in forms.items()}
    if mode == "gradient":
        for position in case.gradient:
            tensors[position].requires_grad_()
        forms = {
            name: functools.partial(_with_torch_gradient, form, case.gradient)
            for name, form in forms.items()
        }
    awaited = _synchronized if on_gpu else pinned
    return {
        name: awaited(functools.partial(form, *tensors, *cotangents))
        for name, form in forms.items()
    }


def _synchronized(rival: Callable[[], Any]) -> Callable[[], Any]:
    def run() -> Any:
        result = rival()
        torch.cuda.synchronize()
        return result

    return run


def _check(rivals: dict[str, Callable[[], Any]], tolerance: float) -> None:
    reference = next(name for name in rivals if name.startswith("jax"))
    expected = jax.tree.leaves(rivals[reference]())
    for name, rival in rivals.items():
        if name == reference:
            continue
        actual, wanted = jax.tree.leaves(rival()), expected
        if name.startswith("torch"):
            actual = [tensor.detach().cpu().numpy() for tensor in actual]
            wanted = [e[: len(a)] if a.ndim == 1 else e for a, e in zip(actual, expected)]
        try:
            check_close(actual, wanted, tolerance)
        except AssertionError as error:
            error.add_note(f"`{name}` disagrees with `{reference}`")
            raise
