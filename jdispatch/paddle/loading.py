"""From a model's two files to a function and its parameters."""

import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jdispatch.errors import ArgumentError, UnsupportedError
from jdispatch.importing import checked, narrowed
from jdispatch.paddle.interpreter import interpret
from jdispatch.paddle.parameters import read_parameters
from jdispatch.paddle.planning import plan
from jdispatch.paddle.program import JSON_ADVICE, read_program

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
    arrays = {name: narrowed(name, array) for name, array in arrays.items()}
    constants = {name: arrays.pop(name) for name in fixed}
    declared = {name: program.parameters[name] for name in arrays}

    def apply(params: Mapping[str, Any], *inputs: Any) -> Any:
        if not isinstance(params, Mapping) or len(inputs) != len(program.inputs):
            listed = "".join(f", {name}: {type}" for name, type in program.inputs.items())
            raise ArgumentError(f"the model is called as apply(params{listed})")
        if odd := params.keys() ^ declared.keys():
            raise ArgumentError(f"`params` is not this model's: they differ in `{min(odd)}`")
        values = {n: checked(n, params[n], type) for n, type in declared.items()}
        values |= {n: checked(n, x, type) for (n, type), x in zip(program.inputs.items(), inputs)}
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
