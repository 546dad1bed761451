"""Small programs in Paddle 3's JSON format, written here: what is read, and what is refused."""

import copy
import json
import random

import jax
import numpy as np
import pytest

import jdispatch as jd
from jdispatch import paddle

from .test_fuzz import ROUNDS
from .writer import Writer

X = np.float32([[1, -2, 3], [-4, 5, 6]])


def result(number, *shape):
    return {"%": number, "TT": {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, shape, "NCHW", [], 0]}}


def op(type, inputs, number, **attributes):
    return {
        "#": type,
        "A": [{"N": name, "AT": {"#": kind, "D": x}} for name, (kind, x) in attributes.items()],
        "I": [{"%": value} for value in inputs],
        "O": [result(number, -1, 3)],
    }


def program(*extra):
    """`relu(x * w).reshape(-1)`, after the operators `extra`."""
    whole = ("0.a_array", [{"#": "0.a_i64", "D": -1}])
    ops = [
        {"#": "p", "A": [0, 1, 1, "w"], "O": result(1, 3)},
        op("1.data", [], 2, name=("0.a_str", "x")),
        *extra,
        op("1.multiply", [2, 1], 3),
        op("1.relu_", [3], 4),
        op("1.full_int_array", [], 5, value=whole, dtype=("1.a_dtype", "int64")),
        op("1.reshape", [4, 5], 6),
        op("1.fetch", [6], 7, col=("0.a_i32", 0)),
    ]
    regions = [{"blocks": [{"ops": ops}]}]
    file = {"base_code": {"magic": "pir", "version": 4}, "program": {"regions": regions}}
    return json.loads(json.dumps(file))


@pytest.fixture
def load(tmp_path):
    writer = Writer()
    writer.parameter(value=np.float32([1, 2, -1]))
    (tmp_path / "inference.pdiparams").write_bytes(writer.parameter_bytes())

    def load(file):
        text = file if isinstance(file, bytes) else json.dumps(file).encode()
        (tmp_path / "inference.json").write_bytes(text)
        return paddle.load(tmp_path)

    return load


def test_values_and_gradients(load):
    apply, params = load(b"\xef\xbb\xbf" + json.dumps(program(), indent=1).encode())
    assert apply(params, X).tolist() == [1, 0, 0, 0, 10, 0]
    assert jax.grad(lambda params: apply(params, X).sum())(params)["w"].tolist() == [1, 5, 0]


def test_an_operator_that_a_user_defines(load):
    file = program(op("1.leaky_relu", [2], 8, negative_slope=("0.a_f32", 0.5)))
    file["program"]["regions"][0]["blocks"][0]["ops"][-1]["I"] = [{"%": 8}]
    with pytest.raises(jd.UnsupportedError, match=r"leaky_relu \(1x\): no operator"):
        load(file)
    with jd.Library("phi", "FRAGMENT") as library:
        library.define("leaky_relu(Tensor x, float negative_slope) -> Tensor", jax.nn.leaky_relu)
        apply, params = load(file)
        assert apply(params, X).tolist() == [[1, -1, 3], [-2, 5, 6]]


@pytest.mark.parametrize(
    ("file", "error", "text"),
    [
        (json.dumps(program()).encode()[:-9], paddle.ModelFileError, "json is truncated"),
        (b"[" * 100_000, paddle.ModelFileError, "not laid out"),
        ({"name": "a config"}, paddle.ModelFileError, "no Paddle model"),
        (program(op("1.relu", [9], 8)), paddle.ModelFileError, "nothing has written"),
        (program(op("1.relu", [2], 3)), paddle.ModelFileError, "written twice"),
        (program(op("1.if", [2], 8) | {"regions": [{}]}), jd.UnsupportedError, r"flow \(if\)"),
        (program(op("1.dropout", [2], 8)), jd.UnsupportedError, "training mode"),
        (
            program() | {"base_code": {"magic": "pir", "version": 99}},
            jd.UnsupportedError,
            "version 99",
        ),
    ],
    ids=range(8),
)
def test_what_is_refused(load, file, error, text):
    with pytest.raises(error, match=text):
        load(file)


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def test_damaged_fields(load):
    whole, refused = program(), 0
    for seed in range(ROUNDS):
        rng, file = random.Random(seed), copy.deepcopy(whole)
        node, key = rng.choice(list(places(file)))
        node[key] = rng.choice([None, 0, 2, -1, 2**70, 0.5, 1e999, "", "1.full", [], [[]], {}])
        try:
            apply, params = load(file)
            jax.eval_shape(apply, params, X)
        except jd.DispatchError:
            refused += 1
    assert refused > ROUNDS / 2
