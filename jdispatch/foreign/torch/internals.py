"""All that jdispatch takes from PyTorch's private modules and attributes."""

import contextlib
import copy
import dataclasses
import inspect
import logging
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree

pytree = _pytree
OpOverload = torch._ops.OpOverload
FakeTensor = torch._subclasses.FakeTensor
enter_autocast, exit_autocast = torch.amp._enter_autocast, torch.amp._exit_autocast
SIZE_FUNCTIONS = {
    getattr(torch, f"_sym_{name}"): getattr(math, name)
    for name in "sqrt cos cosh sin sinh tan tanh asin acos atan log2".split()  # noqa: SIM905
}
"""What a graph calls on sizes, with the same function of Python's numbers."""


def schema_of(target: Any) -> Any:
    """The schema of an operator's overload; None for anything else that a graph calls."""
    return target._schema if isinstance(target, OpOverload) else None


def is_composite(overload: Any) -> bool:
    return bool(overload._can_decompose())


def storage_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that are views of each other, fake ones too."""
    return int(tensor.untyped_storage()._cdata)


def with_own_graph(program: Any) -> Any:
    """A copy of an exported program whose graph can be edited."""
    program = copy.copy(program)
    program._graph_module = copy.deepcopy(program.graph_module)
    return program


def flattened(program: Any) -> Any:
    """A copy of an exported program that takes and returns the leaves of what it does."""
    root, spec = program.module_call_graph[0], program.call_spec
    inputs, outputs = (tuple(range(part.num_leaves)) for part in (spec.in_spec, spec.out_spec))
    signature = dataclasses.replace(
        root.signature,
        in_spec=pytree.tree_structure((inputs, {})),
        out_spec=pytree.tree_structure(outputs),
        forward_arg_names=None,
    )
    program = copy.copy(program)
    program._module_call_graph = [dataclasses.replace(root, signature=signature)]
    program.example_inputs = None
    return program


def size_guards(
    program: Any,
    original: Any,
    inputs: Sequence[Any],
    paths: Sequence[Any],
    signature: inspect.Signature,
) -> Callable[..., None]:
    """A function of the flat inputs that asserts what the export assumed of their sizes."""
    from torch.export import _unlift

    assumed = dict.fromkeys([*original._guards_code, *program._guards_code])
    code = [guard for guard in assumed if ".stride()" not in guard and "_offset()" not in guard]
    code = _unlift._force_ep_signature_match(code, paths)
    code = _unlift._force_gm_signature_match(code, signature)
    code += _unlift._get_input_guards_for_graph(inputs, program.range_constraints, paths)
    return _unlift._convert_guards_code_to_fn(code, paths).forward


def is_recording() -> bool:
    """Whether an export is putting the operators that are called now into its graph."""
    return proxy_tensor.get_proxy_mode() is not None and not torch.compiler.is_dynamo_compiling()


def record_grad_mode() -> None:
    """Tells the running export whether gradients are on."""
    torch._C._set_grad_enabled(torch.is_grad_enabled())


def record_as(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """From now on, the running export records each use of `tensor` as one of `other`."""
    tracer = proxy_tensor.get_proxy_mode().tracer
    proxy_tensor.set_proxy_slot(tensor, tracer, proxy_tensor.get_proxy_slot(other, tracer))


def never_compile(fn: Callable[..., Any]) -> None:
    """Keeps `torch.compile` away from a function that Python calls behind its back."""
    torch._C._dynamo.eval_frame.set_code_exec_strategy(
        fn.__code__, _strategy(torch._C._dynamo.eval_frame._FrameAction.SKIP)
    )


def _strategy(action: Any) -> Any:
    return torch._C._dynamo.eval_frame._FrameExecStrategy(action, action)


version_of = operator.attrgetter("_version")
"""How often a tensor has been written to."""


@contextlib.contextmanager
def fake_tensors() -> Iterator[None]:
    """Tensors that are made in the block have no values, and C++ code can't get at their memory."""
    from torch._functorch import config

    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
    logger = logging.getLogger("torch._subclasses.fake_tensor")  # It logs what it also raises.
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with mode:
            yield
    finally:
        logger.disabled = was_disabled


def is_extension(fn: Any) -> bool:
    """Whether `fn` is C++ code that is not PyTorch's and does not go through its dispatcher."""
    return inspect.isbuiltin(fn) and (fn.__module__ or "torch").partition(".")[0] != "torch"


def is_transforming() -> bool:
    """Whether `torch.vmap` or another transformation of `torch.func` is running."""
    return bool(torch._C._are_functorch_transforms_active())


def is_in_forward_mode() -> bool:
    """Whether tensors may carry the tangents of `torch.autograd.forward_ad`."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


def traced(fn: Callable[..., Any], *examples: torch.Tensor) -> Any:
    """The graph of all that `fn` calls, autograd's backward pass too."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(fn, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)


def traced_without_dynamo(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` then records the operators that `fn` calls, and does not read its code."""
    from torch._dynamo import nonstrict_trace

    return nonstrict_trace(fn)
