"""From a model's two files to a function and its parameters."""

import os
import pathlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jdispatch.errors import ArgumentError
from jdispatch.importing import TensorType, accelerated, as_result, checked, narrowed
from jdispatch.paddle.interpreter import interpret
from jdispatch.paddle.json_format import read_json
from jdispatch.paddle.parameters import read_parameters
from jdispatch.paddle.planning import plan
from jdispatch.paddle.program import read_protobuf

_SUFFIXES = (".pdmodel", ".json", ".pdiparams")
_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')


def load(prefix: str | os.PathLike[str]) -> tuple[Callable[..., Any], dict[str, jax.Array]]:
    """Reads `prefix.pdmodel` or `prefix.json`, and `prefix.pdiparams`. Returns `(apply, params)`.

    `apply(params, *inputs)` is a pure function that returns the model's output, or a tuple
    if it has several. `params` holds the weights under Paddle's names, as they were saved.
    `prefix` may also be either file, or a folder with one model in it.
    """
    stem = _stem(pathlib.Path(prefix).expanduser())
    model = pathlib.Path(f"{stem}.pdmodel")
    if not model.exists() and os.path.exists(f"{stem}.json"):
        model = pathlib.Path(f"{stem}.json")
    data = model.read_bytes()
    is_json = model.suffix == ".json" or _JSON_OBJECT.match(data[:256])
    program = (read_json if is_json else read_protobuf)(model, data)
    steps, fixed = plan(program)
    arrays = read_parameters(pathlib.Path(f"{stem}.pdiparams"), program.parameters)
    constants = {name: arrays.pop(name) for name in fixed}
    declared = {name: program.parameters[name] for name in arrays}

    @jax.jit
    def run(given: Mapping[str, Any]) -> Any:
        values = {name: checked(name, given[name], type) for name, type in types.items()}
        outputs = accelerated(lambda: interpret(steps, constants | values, program.outputs))
        return as_result(outputs[0]) if len(outputs) == 1 else tuple(map(as_result, outputs))

    types = {**declared, **program.inputs}

    def apply(params: Mapping[str, Any], *inputs: Any) -> Any:
        if not isinstance(params, Mapping) or len(inputs) != len(program.inputs):
            listed = "".join(f", {name}: {type}" for name, type in program.inputs.items())
            raise ArgumentError(f"the model is called as apply(params{listed})")
        if odd := params.keys() ^ declared.keys():
            raise ArgumentError(f"`params` is not this model's: they differ in `{min(odd)}`")
        return run(_narrowed({**params, **dict(zip(program.inputs, inputs))}, types))

    return apply, jax.device_put(_narrowed(arrays, types))


def _narrowed(values: Mapping[str, Any], types: Mapping[str, TensorType]) -> dict[str, Any]:
    return {name: narrowed(name, value, types[name].dtype) for name, value in values.items()}


def _stem(path: pathlib.Path) -> str:
    if any(os.path.isfile(f"{path}{suffix}") for suffix in _SUFFIXES):
        return str(path)
    if not path.is_dir():
        return str(path.with_suffix("") if path.suffix in _SUFFIXES else path)
    found = sorted(path.glob("*.pdmodel")) or sorted(path.glob("*.pdiparams"))
    if len(found) != 1:
        names = ", ".join(file.name for file in found) or "none"
        raise FileNotFoundError(f"{path} must hold one model, but has {names}")
    return str(found[0].with_suffix(""))
