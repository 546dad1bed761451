"""PyTorch functions of flat tensors, and their derivatives and maps, which PyTorch takes."""

import abc
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

Tensors = Sequence[torch.Tensor]


@dataclasses.dataclass(eq=False)
class Function(abc.ABC):
    @abc.abstractmethod
    def __call__(self, tensors: Tensors) -> Tensors: ...

    @property
    def plain(self) -> "Plain":
        """The function that this one is derived from."""
        return self.inner.plain  # type: ignore[attr-defined]

    def mapped(self, axes: Sequence[bool]) -> "tuple[Function, Sequence[bool]]":
        """This over a leading axis of the operands in `axes`, and the operands that need one."""
        return Mapped(self, tuple(axes)), axes


@dataclasses.dataclass(eq=False)
class Plain(Function):
    operator: str
    kernel: str
    run: Callable[[Tensors], Tensors]
    may_be_constant: bool
    """Whether results that autograd can't trace back mean a derivative of zero."""
    compiled: list[Any]
    """What compiled programs need to stay alive. It belongs to the kernel."""

    def __call__(self, tensors: Tensors) -> Tensors:
        return self.run(tensors)

    @property
    def plain(self) -> "Plain":
        return self


@dataclasses.dataclass(eq=False)
class Mapped(Function):
    inner: Function
    axes: tuple[bool, ...]
    _loops: bool = False

    def __call__(self, tensors: Tensors) -> Tensors:
        if not self._loops:
            axes = tuple(0 if axis else None for axis in self.axes)
            try:
                return torch.vmap(lambda *each: self.inner(each), axes)(*tensors)
            except Exception:  # PyTorch has no one type for this; any other error comes again.
                pass
        size = len(tensors[self.axes.index(True)])
        rows = ([x[i] if axis else x for x, axis in zip(tensors, self.axes)] for i in range(size))
        results = [torch.stack(parts) for parts in zip(*map(self.inner, rows))]
        self._loops = True
        return results


@dataclasses.dataclass(eq=False)
class Derivative(Function):
    """Takes the operands of `inner`, and then the values that it is linear in."""

    inner: Function
    count: int
    """How many operands `inner` has."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    """The operands and the results of `inner` that it relates."""

    def mapped(self, axes: Sequence[bool]) -> tuple[Function, Sequence[bool]]:
        # The map goes inside, as `torch.autograd.grad` can't run under `torch.vmap`.
        wanted = [axis or index in self.inputs for index, axis in enumerate(axes[: self.count])]
        inner, needed = self.inner.mapped(wanted)
        return dataclasses.replace(self, inner=inner), [*needed, *[True] * len(axes[self.count :])]

    def _recorded(self, tensors: Tensors, inputs: Sequence[int]) -> tuple[Tensors, Tensors]:
        """The operands at `inputs` and the results, with autograd's record between them."""
        operands = list(tensors[: self.count])
        for index in inputs:
            x = operands[index]
            operands[index] = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
        results = self.inner(operands)
        return [operands[index] for index in inputs], [results[index] for index in self.outputs]

    def _require_record(self, tensors: Tensors) -> None:
        """Called on finding no gradient at all. It raises unless that is the function's meaning."""
        if self.plain.may_be_constant or _is_derived(self.inner):
            return
        floats = [i for i, x in enumerate(tensors[: self.count]) if x.is_floating_point()]
        variables, results = self._recorded(tensors, sorted({*floats, *self.inputs}))
        if all(
            x is None for x in _gradients(results, variables, list(map(torch.ones_like, results)))
        ):
            raise RuntimeError(
                "PyTorch's autograd can't follow the function from its arguments to its results. "
                "Wrap what it can't follow in a `torch.autograd.Function`, or use `register_vjp`"
            )


class Pull(Derivative):
    """The VJP. It stays differentiable when a higher derivative asks for that."""

    @torch.enable_grad()
    def __call__(self, tensors: Tensors) -> Tensors:
        variables, results = self._recorded(tensors, self.inputs)
        # JAX's complex gradients are PyTorch's, conjugated.
        cotangents = [c.conj().to(y.dtype) for c, y in zip(tensors[self.count :], results)]
        found = _gradients(results, variables, cotangents, any(x.requires_grad for x in tensors))
        if all(gradient is None for gradient in found):
            self._require_record(tensors)
        return [torch.zeros_like(x) if g is None else g.conj() for x, g in zip(variables, found)]


class Push(Derivative):
    """The JVP, as the VJP of the VJP. Forward-mode autograd gives zeros for custom operators."""

    @torch.enable_grad()
    def __call__(self, tensors: Tensors) -> Tensors:
        variables, results = self._recorded(tensors, self.inputs)
        probes = [_probe(result).requires_grad_() for result in results]
        pulled = _gradients(results, variables, probes, True)
        if all(gradient is None for gradient in pulled):
            self._require_record(tensors)
        pairs = [(g, t) for g, t in zip(pulled, tensors[self.count :]) if g is not None]
        gradients, tangents = [g for g, _ in pairs], [t for _, t in pairs]
        try:
            found = _gradients(gradients, probes, tangents, any(x.requires_grad for x in tensors))
            pushed = [torch.zeros_like(y) if t is None else t for y, t in zip(results, found)]
            if _are_adjoint(probes, pushed, gradients, tangents):
                return pushed
        except RuntimeError:  # The `backward` has no derivative.
            pass
        pushed = self._in_forward_mode(tensors)
        if not _are_adjoint(probes, pushed, gradients, tangents):
            raise RuntimeError(
                "PyTorch has no forward mode for the function, and can't differentiate its "
                "`backward` to get one. Use reverse mode, or `register_jvp`"
            )
        return pushed

    def _in_forward_mode(self, tensors: Tensors) -> list[torch.Tensor]:
        mode, operands = torch.autograd.forward_ad, list(tensors[: self.count])
        with (
            mode.dual_level(),
            warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        ):
            for index, tangent in zip(self.inputs, tensors[self.count :]):
                operands[index] = mode.make_dual(operands[index], tangent)
            results = self.inner(operands)
            duals = [mode.unpack_dual(results[index]) for index in self.outputs]
        return [torch.zeros_like(value) if t is None else t for value, t in duals]


def _is_derived(function: Function) -> bool:
    return (
        _is_derived(function.inner)
        if isinstance(function, Mapped)
        else function is not function.plain
    )


def _gradients(
    results: Tensors, variables: Tensors, cotangents: Tensors, differentiable: bool = False
) -> Sequence[Any]:
    """As `torch.autograd.grad`, with None for each variable that no result depends on."""
    pairs = [pair for pair in zip(results, cotangents) if pair[0].requires_grad]
    if not pairs:
        return [None] * len(variables)
    results, cotangents = zip(*pairs)
    return torch.autograd.grad(
        results, variables, cotangents, create_graph=differentiable, allow_unused=True
    )


def _probe(like: torch.Tensor) -> torch.Tensor:
    """Random numbers, repeated, since drawing them all can take longer than the derivative."""
    numbers = _random_numbers().to(like.dtype)
    return numbers.repeat(like.numel() // len(numbers) + 1)[: like.numel()].view(like.shape)


@functools.cache
def _random_numbers() -> torch.Tensor:
    """A prime count of them, so that they don't repeat from row to row."""
    return torch.rand(4099, generator=torch.Generator().manual_seed(0), device="cpu")


@torch.no_grad()
def _are_adjoint(probes: Tensors, pushed: Tensors, pulled: Tensors, tangents: Tensors) -> bool:
    """Whether `probes . pushed == pulled . tangents`, as it is unless autograd has lost a part."""
    error = size = tolerance = 0.0
    for sign, pairs in ((1, zip(probes, pushed)), (-1, zip(pulled, tangents))):
        for a, b in pairs:
            terms = (a.conj() * b).real
            error += sign * _total(terms)
            size += _total(terms.abs_())
            tolerance = max(tolerance, torch.finfo(terms.dtype).eps ** 0.5)
    if not abs(error) > tolerance * size:
        return True
    scale = sum(_total(tangent.abs()) for tangent in tangents)
    return not abs(error) > tolerance * (size + tolerance * scale)


def _total(x: torch.Tensor) -> float:
    return float(x.sum(dtype=torch.promote_types(x.dtype, torch.float32)))
