"""One call of an ATen overload, made in both PyTorch and jdispatch and compared."""

import dataclasses
import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import jdispatch as jd
from jdispatch_kernels.aten import random_key

# Checked even where they are called from within another of our operators, or by autograd.
INNER = {
    "_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d",
    "_log_softmax", "_softmax", "avg_pool2d_backward", "convolution", "convolution_backward",
    "embedding_dense_backward", "native_group_norm_backward", "native_layer_norm_backward",
}  # fmt: skip
UNSPECIFIED_VALUES = {
    "bernoulli", "dropout", "empty", "empty_like", "empty_strided", "exponential", "native_dropout",
    "normal_functional", "rand", "rand_like", "randint", "randn", "randn_like", "randperm",
    "uniform",
}  # fmt: skip
# Sums of many terms round in proportion to the terms, however small the sum comes out.
ACCUMULATING = (
    "mm", "matmul", "linear", "conv", "norm", "fft", "sum", "softmax", "attention", "dist",
    "entropy", "grid_sampler", "upsample", "embedding", "avg_pool", "var", "std", "linalg",
    "cholesky",
)  # fmt: skip
CONSTANTS = {"running_mean", "running_var", "mean", "rstd"}
# (rtol, atol). PyTorch's own for float32 are (1.3e-6, 1e-5); its tests loosen them op by op.
TOLERANCES = {2: (1.6e-2, 1e-5), 4: (1e-5, 1e-5), 8: (1e-7, 1e-7)}
# Compiling takes nearly all the time, and the arrays are tiny.
QUICK_COMPILE = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


def full_name(overload):
    schema = overload._schema
    return f"{schema.name}.{schema.overload_name}".rstrip(".")


@functools.cache
def ours(overload):
    """The jdispatch operator for a PyTorch overload, if there is one."""
    namespace, name = overload._schema.name.split("::")
    overloads = getattr(jd.ops.aten, name, None) if namespace == "aten" else None
    return getattr(overloads, overload._overloadname, None) if overloads else None


def to_jax(value):
    if isinstance(value, torch.Tensor):
        value = value.detach().to_dense().resolve_conj().resolve_neg()
        if value.dtype == torch.bfloat16:
            return value.float().numpy().astype(jnp.bfloat16)
        return value.numpy()
    if isinstance(value, torch.dtype):
        return jnp.dtype(str(value).removeprefix("torch."))
    if isinstance(value, torch.device | torch.layout | torch.memory_format):
        return str(value).removeprefix("torch.")
    return value


def _copy(tensor):
    """Keeps strides and offset, and outlives inference mode."""
    with torch.inference_mode(False):
        storage = tensor.untyped_storage().clone()
        plain = torch.empty(0, dtype=tensor.dtype)
        plain.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        return plain.conj() if tensor.is_conj() else plain


@dataclasses.dataclass
class Call:
    overload: torch._ops.OpOverload
    args: tuple
    kwargs: dict = dataclasses.field(default_factory=dict)

    @property
    def name(self):
        return self.overload.overloadpacket.__name__

    def __str__(self):
        def brief(tensor):
            return f"{tensor.dtype}{list(tensor.shape)}".removeprefix("torch.")

        args, kwargs = pytree.tree_map_only(torch.Tensor, brief, (self.args, self.kwargs))
        return f"{full_name(self.overload)}{args} {kwargs or ''}".replace("'", "")

    def named_arguments(self):
        names = (argument.name for argument in self.overload._schema.arguments)
        return dict(zip(names, self.args)) | self.kwargs


class Recorder(TorchDispatchMode):
    """Notes the outermost calls to overloads that we have, and those to `INNER` at any depth."""

    def __init__(self, inside=False):
        super().__init__()
        self.calls, self.depth = [], int(inside)

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_ours = ours(overload) is not None
        if is_ours and (not self.depth or overload.overloadpacket.__name__ in INNER):
            copies = pytree.tree_map_only(torch.Tensor, _copy, (args, kwargs))
            self.calls.append(Call(overload, *copies))
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if not torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), composite):
            return overload(*args, **kwargs)
        self.depth += is_ours
        try:
            with self:
                return overload._op_dk(composite, *args, **kwargs)
        finally:
            self.depth -= is_ours


def _is_differentiable(call, name, leaf):
    constant = name in CONSTANTS or (call.name, name) == ("cross_entropy_loss", "weight")
    inexact = isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex())
    return inexact and not constant


def _written(call):
    """The arguments that the overload writes to and does not return."""
    schema = call.overload._schema
    if any(result.alias_info for result in schema.returns):
        return []
    return [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]


def _in_pytorch(call, gradients):
    """Results; then a cotangent for each differentiable one, and each differentiated leaf's
    gradient, both by position; then the calls that the backward pass made."""
    arguments = pytree.tree_map_only(torch.Tensor, _copy, call.named_arguments())
    leaves = [(name, x) for name, value in arguments.items() for x in pytree.tree_leaves(value)]
    variables = {
        position: leaf.requires_grad_()
        for position, (name, leaf) in enumerate(leaves)
        if gradients and _is_differentiable(call, name, leaf)
    }
    positional = list(arguments.values())[: len(call.args)]
    results = call.overload(*positional, **{name: arguments[name] for name in call.kwargs})
    results = pytree.tree_leaves([results, [arguments[name] for name in _written(call)]])
    generator = torch.Generator().manual_seed(0)
    cotangents = {
        position: torch.randn(result.shape, dtype=result.dtype, generator=generator)
        for position, result in enumerate(results)
        if getattr(result, "requires_grad", False)
    }
    if not cotangents:
        return results, {}, {}, []
    try:
        with Recorder(inside=True) as backward:
            found = torch.autograd.grad(
                [results[position] for position in cotangents],
                list(variables.values()),
                list(cotangents.values()),
                materialize_grads=True,
            )
    except RuntimeError as error:
        if not re.search("not implemented|not supported", str(error)):
            raise
        return results, {}, {}, []
    # The two libraries' complex gradients are each other's conjugates.
    conjugated = ({i: x.conj() for i, x in d} for d in (cotangents.items(), zip(variables, found)))
    return results, *conjugated, backward.calls


def _needs_values(call):
    indices = call.args[1] if call.name in ("index", "index_put") else []
    has_mask = any(index is not None and index.dtype == torch.bool for index in indices)
    has_mask &= call.name == "index" or sum(index is not None for index in indices) > 1
    return has_mask or call.name in ("nonzero", "_local_scalar_dense", "dim") or "sym_" in call.name


def _in_jdispatch(call, cotangents, differentiated):
    # PyTorch's tree keeps None as a leaf and a dict's order, so the positions agree.
    leaves, tree = pytree.tree_flatten(pytree.tree_map(to_jax, call.named_arguments()))
    op = ours(call.overload)
    op = op.functional if call.overload._schema.is_mutable else op

    def forward(arrays):
        arguments = tree.unflatten([arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        with random_key(np.zeros(2, np.uint32)):
            return jax.tree.leaves(op(**arguments))

    def run(arrays, cotangents):
        if not cotangents:
            return forward(arrays), {}

        def outputs(variables):
            results = forward(arrays | variables)
            return {position: results[position] for position in cotangents}, results

        _, pull_back, results = jax.vjp(
            outputs, {i: arrays[i] for i in differentiated}, has_aux=True
        )
        return results, pull_back(cotangents)[0]

    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)}
    run = run if _needs_values(call) else jax.jit(run, compiler_options=QUICK_COMPILE)
    return run(arrays, {position: to_jax(x) for position, x in cotangents.items()})


def _assert_same(call, what, actual, expected):
    if not isinstance(expected, torch.Tensor):
        assert type(actual) is type(expected), f"{what} is {actual!r}, not {expected!r}"
        return np.testing.assert_equal(actual, expected)
    actual, expected = np.asarray(actual), to_jax(expected)
    wanted = (expected.shape, jax.dtypes.canonicalize_dtype(expected.dtype))
    assert (actual.shape, actual.dtype) == wanted, f"{what}: {actual.shape, actual.dtype} {wanted}"
    if _is_random(call):
        return None
    if not jnp.issubdtype(actual.dtype, jnp.inexact):
        return np.testing.assert_array_equal(actual, expected.astype(actual.dtype), what)
    rtol, atol = TOLERANCES[jnp.finfo(actual.dtype).bits // 8]
    wide = np.complex128 if np.iscomplexobj(actual) else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    if any(word in call.name for word in ACCUMULATING):
        atol += rtol / 5 * np.max(np.abs(expected), initial=0, where=np.isfinite(expected))
    return np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=what)


def _is_random(call):
    return call.name in UNSPECIFIED_VALUES or call.named_arguments().get("dropout_p", 0) > 0


def _specified(call, actual, expected):
    """The results, without those that PyTorch leaves open."""
    if call.name == "topk" and call.args[0].ndim:
        # Any of equal elements may be chosen, and in any order unless `sorted`.
        arguments = call.named_arguments()
        axis, (values, indices) = arguments.get("dim", -1), map(np.asarray, actual)
        np.testing.assert_array_equal(
            np.take_along_axis(to_jax(call.args[0]), indices, axis), values
        )
        assert np.diff(np.sort(indices, axis), axis=axis).all() and actual[1].dtype.kind == "i"
        if not arguments.get("sorted", True):
            return [np.sort(values, axis)], [expected[0].sort(axis).values]
        return actual[:1], expected[:1]
    if call.name in ("sort", "argsort") and not call.kwargs.get("stable"):
        # Ties may come in any order. Ours are always stable.
        options = {k: v for k, v in call.named_arguments().items() if k in ("dim", "descending")}
        return actual, call.args[0].sort(stable=True, **options)[-len(actual) :]
    if call.name.startswith("_embedding_bag") and call.named_arguments().get("mode", 0) == 0:
        # For sums PyTorch's CPU kernel leaves out the results that only its backward pass reads.
        return actual[:1], expected[:1]
    return actual, expected


def check(call, gradients=True):
    """Raise unless values, dtypes and gradients agree. Returns the overloads that were checked."""
    gradients &= not _is_random(call) and not call.name.endswith(
        ("_backward", "_forward_only", "_")
    )
    gradients &= "out" not in call.kwargs
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected, cotangents, expected_gradients, backward = _in_pytorch(call, gradients)
    try:
        actual, actual_gradients = _in_jdispatch(call, cotangents, expected_gradients)
        assert len(actual) == len(expected), f"{len(actual)} results, not {len(expected)}"
        for position, pair in enumerate(zip(*_specified(call, actual, expected))):
            if pair[1] is not None:  # PyTorch leaves out the gradients that `output_mask` does.
                _assert_same(call, f"result {position}", *pair)
        for position, gradient in expected_gradients.items():
            _assert_same(call, f"gradient {position}", actual_gradients[position], gradient)
    except Exception as error:
        error.add_note(f"in {call}")
        raise
    return {full_name(call.overload)}.union(*(check(inner) for inner in backward))
