"""From a model's two files to a function and its parameters."""

import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdispatch.errors import ArgumentError, ShapeError
from jdispatch.legacy import UnsupportedError
from jdispatch.paddle.interpreter import interpret
from jdispatch.paddle.parameters import read_parameters
from jdispatch.paddle.planning import plan
from jdispatch.paddle.program import JSON_ADVICE, TensorType, read_program

_SUFFIXES = (".pdmodel", ".json", ".pdiparams")


def load(prefix: str | os.PathLike[str]) -> tuple[Callable[..., Any], dict[str, jax.Array]]:
    """Reads `prefix.pdmodel` and `prefix.pdiparams`, and returns `(apply, params)`.

    `apply(params, *inputs)` is a pure, jitted function that returns the model's output, or a tuple
    if it has several. `params` holds the weights under Paddle's names, as they were saved.
    `prefix` may also be either file, or a folder with one model in it.
    """
    stem = _stem(pathlib.Path(prefix).expanduser())
    model = pathlib.Path(f"{stem}.pdmodel")
    if not model.exists() and os.path.exists(f"{stem}.json"):
        raise UnsupportedError(f"{stem}.json {JSON_ADVICE}")
    program = read_program(model)
    steps, fixed = plan(program)
    arrays = read_parameters(pathlib.Path(f"{stem}.pdiparams"), program.parameters)
    arrays = {name: _narrowed(name, array) for name, array in arrays.items()}
    constants = {name: arrays.pop(name) for name in fixed}
    declared = {name: program.parameters[name] for name in arrays}

    def apply(params: Mapping[str, Any], *inputs: Any) -> Any:
        if not isinstance(params, Mapping) or len(inputs) != len(program.inputs):
            listed = "".join(f", {name}: {type}" for name, type in program.inputs.items())
            raise ArgumentError(f"the model is called as apply(params{listed})")
        if odd := params.keys() ^ declared.keys():
            raise ArgumentError(f"`params` is not this model's: they differ in `{min(odd)}`")
        values = {n: _checked(n, params[n], type) for n, type in declared.items()}
        values |= {n: _checked(n, x, type) for (n, type), x in zip(program.inputs.items(), inputs)}
        outputs = interpret(steps, {**constants, **values}, program.outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    return jax.jit(apply), jax.device_put(arrays)


def _stem(path: pathlib.Path) -> str:
    if any(os.path.isfile(f"{path}{suffix}") for suffix in _SUFFIXES):
        return str(path)
    if not path.is_dir():
        return str(path.with_suffix("") if path.suffix in _SUFFIXES else path)
    found = sorted(path.glob("*.pdmodel")) or sorted(path.glob("*.pdiparams"))
    if len(found) != 1:
        names = ", ".join(file.name for file in found) or "none"
        raise FileNotFoundError(f"{path} must hold one .pdmodel file, but has {names}")
    return str(found[0].with_suffix(""))


def _narrowed(name: str, array: np.ndarray) -> np.ndarray:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(all="ignore"):
        narrow = array.astype(dtype)
    lost = narrow != array if dtype.kind == "i" else np.isinf(narrow) != np.isinf(array)
    if lost.any():
        raise UnsupportedError(f"`{name}` holds numbers beyond {dtype}: set jax_enable_x64")
    return narrow


def _checked(name: str, value: Any, declared: TensorType) -> jax.Array:
    """`value` in the declared dtype, which may differ from its own only in width."""
    array = jnp.asarray(value)
    dtype = jax.dtypes.canonicalize_dtype(declared.dtype)
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    same_kind = any(jnp.issubdtype(array.dtype, k) and jnp.issubdtype(dtype, k) for k in kinds)
    same_sizes = all(want < 0 or want == size for want, size in zip(declared.shape, array.shape))
    if not (same_kind and same_sizes and array.ndim == len(declared.shape)):
        raise ShapeError(
            f"`{name}` is {array.dtype}[{','.join(map(str, array.shape))}], "
            f"but the model declares {declared}"
        )
    return array.astype(dtype)
