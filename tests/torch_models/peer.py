"""Compares a converted module with the PyTorch one."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import torch
from checks import assert_close
from torch.utils import _pytree as pytree

from jdispatch.torch import from_exported

QUICK_COMPILE = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


def module(forward, **members):
    """A module with `forward(self, ...)`. Tensors among `members` become its buffers."""
    made = type("Module", (torch.nn.Module,), {"forward": forward})()
    for name, member in members.items():
        is_buffer = torch.is_tensor(member) and not isinstance(member, torch.nn.Parameter)
        made.register_buffer(name, member) if is_buffer else setattr(made, name, member)
    return made


def export(model, *args, dynamic=None, strict=False, **kwargs):
    with warnings.catch_warnings(action="ignore"):  # Only jdispatch's warnings are errors.
        return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic, strict=strict)


def convert(model, *args, **kwargs):
    return from_exported(export(model, *args, **kwargs))


def to_jax(tree):
    def array(tensor):
        if tensor.dtype == torch.bfloat16:
            return array(tensor.float()).astype(jnp.bfloat16)
        return jnp.array(tensor.detach().numpy())

    return pytree.tree_map_only(torch.Tensor, array, tree)


def assert_same(ours, theirs, tolerance=2e-5):
    assert_close(jax.tree.leaves(ours), to_jax(pytree.tree_leaves(theirs)), tolerance)


def check(model, *args, converted=None, tolerance=2e-5, **kwargs):
    """The outputs, and the gradient of each weight for a random cotangent."""
    apply, params = converted or convert(model, *args, **kwargs)
    expected = pytree.tree_leaves(model(*args, **kwargs))
    cotangents = [torch.randn_like(y) for y in expected]
    weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
    gradients = torch.autograd.grad(
        sum((y * c).sum() for y, c in zip(expected, cotangents)),
        list(weights.values()),
        materialize_grads=True,
    )
    args, kwargs = to_jax((args, kwargs))
    assert_same(apply(params, *args, **kwargs), expected, tolerance)

    def loss(params, cotangents):
        outputs = jax.tree.leaves(apply(params, *args, **kwargs))
        return sum(jnp.vdot(y, c) for y, c in zip(outputs, cotangents))

    found = jax.jit(jax.grad(loss), compiler_options=QUICK_COMPILE)(params, to_jax(cotangents))
    assert apply.trainable == weights.keys()
    assert not any(np.any(found[name]) for name in found.keys() & dict(model.named_buffers()))
    # Some gradients, such as that of a key's bias, are zero but for rounding.
    floor = 1e-2 * max(gradient.abs().max().item() for gradient in gradients)
    for name, gradient in zip(weights, gradients):
        scale = max(gradient.abs().max().item(), floor)
        error = np.abs(np.asarray(found[name]) - gradient.numpy()).max()
        assert error <= 10 * tolerance * scale, name
