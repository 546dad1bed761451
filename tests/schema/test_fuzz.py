"""Random schemas and random damage to them: only `SchemaError` comes out, and text round-trips.

Run as a script, with a number of seconds, to fuzz for longer.
"""

import pickle
import random
import re
import sys
import time

import jax.numpy as jnp
import numpy as np

from jdispatch.errors import ArgumentError, SchemaError, ShapeError
from jdispatch.schema import Binder, Shapes, parse_schema

TENSORS = ["Tensor", "Float", "Int", "Num", "Float32", "Bool", "Key"]
NAMED = "int SymInt float complex bool str Scalar ScalarType Device Layout Any t a.B None".split()  # noqa: SIM905
ALIASES = ["!", "(a)", "(a!)", "(b|a -> *)", "(*)", "($0! -> )"]
LITERALS = [
    *("None", "True", "0", "1", "-3", "4", "1.", "-0.", "1e-5", "1e999", "nan", "2j", "1-infj"),
    *("long", "strided", "cpu", "Mean", "''", "'float32'", r'"\"\n\303\251"', "[]", "[1, 1]"),
    *("[[1], []]", "[0., -0.]", "['a', 2]"),
]
NOISE = [
    *"()[]<>{},.*#!?=|-+/%:_$'\"\\ \n\t\0é²٣\ud800",
    *("->", "...", "::", "//", "min(", "Dict(", "9" * 5000, "double", "default", r"\377"),
    *TENSORS + NAMED + LITERALS,
]
VALUES = [
    *(None, True, 0, -2, 3, 10**400, 1.5, 1j, "cpu", b"x", float, object(), range(2), {1}),
    *((), [1, 2], [[1]], [None], {"a": 1}, {2: np.ones(2)}, np.float32(1), np.array(2)),
    *(np.arange(2), np.ones((2, 3)), np.array(["a"]), np.array(None), np.datetime64(1, "s")),
]


def size(rng, depth=0):
    if depth > 2 or rng.random() < 0.7:
        return rng.choice(["n", "n", "k", "0", "2"])
    left, right = size(rng, depth + 1), size(rng, depth + 1)
    return rng.choice(["{}+{}", "({} - {})", "{}*{}", "{}//({})", "{}%{}", "max({}, {})"]).format(
        left, right
    )


def type_text(rng, depth=0):
    choice = rng.randrange(8 if depth < 3 else 4)
    if choice < 2:
        text = rng.choice(NAMED)
    elif choice < 4:
        dims = [rng.choice(["", "", "#"]) + size(rng) for _ in range(rng.randrange(3))]
        dims.insert(rng.randint(0, len(dims)), rng.choice(["", "", "_", "*b", "*#b", "..."]))
        text = rng.choice(TENSORS) + rng.choice(["", f"<{' '.join(dims)}>"])
    else:
        forms = ["{}[]", "{}[2]", "{}?", "({}, {})", "Dict({}, {})", "Union({}, {})", "Await({})"]
        text = rng.choice(forms).format(type_text(rng, depth + 1), type_text(rng, depth + 1))
    return text + (rng.choice(ALIASES) if rng.random() < 0.1 else "")


def schema_text(rng):
    arguments = [
        f"{type_text(rng)} {name}" + (f"={rng.choice(LITERALS)}" if rng.random() < 0.2 else "")
        for name in rng.sample(["x", "k", "n", "b", "from"], rng.randrange(4))
    ]
    if rng.random() < 0.2:
        arguments.insert(rng.randint(0, len(arguments)), rng.choice(["*", "..."]))
    returns = ", ".join(type_text(rng) + rng.choice(["", " y"]) for _ in range(rng.randrange(3)))
    return f"a::f.o({', '.join(arguments)}) -> {rng.choice([f'({returns})', returns])}"


def damage(rng, text):
    tokens = re.findall(r"\w+|.", text)
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(tokens))
        tokens[at : at + rng.randrange(2)] = rng.choice([[], [rng.choice(NOISE)], [tokens[at]] * 2])
    return "".join(tokens)


def call(rng, schema, values):
    binder = Binder(schema, lambda name: dict)
    for _ in range(5):
        args = rng.choices(values, k=schema.positional_count)
        try:
            assert binder.distance(args, {}) >= 0
            shapes = Shapes(schema, binder.bind(args, {}))
            assert len(shapes.results(guess=True)) == len(schema.functional_returns)
            shapes.check_results(rng.choices(values, k=len(schema.functional_returns)), "kernel")
        except (ArgumentError, ShapeError) as error:
            assert str(schema) in str(error)


def fuzz(seed, count):
    """Returns how many of the texts were schemas."""
    rng, parsed = random.Random(seed), 0
    values = [*VALUES, jnp.ones(2), [jnp.ones((2, 2), int)], jnp.array(1), jnp.ones((0, 1))]
    for _ in range(count):
        text = schema_text(rng)
        if rng.random() < 0.5:
            text = damage(rng, text)
        try:
            schema = parse_schema(text)
        except SchemaError as error:
            assert str(error).endswith("^"), text
            continue
        parsed += 1
        assert parse_schema(f" {schema}") == schema == pickle.loads(pickle.dumps(schema)), text
        assert len(schema.signature.parameters) <= len(schema.arguments) + 1
        if len({argument.name for argument in schema.arguments}) == len(schema.arguments):
            call(rng, schema, values)
    return parsed


def test_only_our_errors_come_out():
    assert 500 < fuzz(seed=0, count=3000) < 2500


if __name__ == "__main__":
    rounds = 0
    while time.process_time() < float(sys.argv[1]):
        rounds += 1
        fuzz(seed=rounds, count=1000)
    print(f"{rounds * 1000} texts, no fault")
