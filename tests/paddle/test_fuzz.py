"""Damaged models give jdispatch's own errors, when they are loaded or when they are traced.

JDISPATCH_FUZZ_ROUNDS sets how many are tried; 20000 takes some minutes.
"""

import contextlib
import os
import random

import jax
import pytest

import jdispatch as jd
from jdispatch import paddle

from .cases import CASES

ROUNDS = int(os.environ.get("JDISPATCH_FUZZ_ROUNDS", 400))
INTEGERS = [0, 1, 2, 3, 5, 7, -1, -2, 13, 24, 2**31 - 1, -(2**31)]
FLOATS = [0.0, -1.0, 1e-30, 1e30, float("inf"), float("nan")]


def damage_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        start, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 1, 4, 30])
        other = rng.randrange(len(data) + 1)
        patches = [rng.randbytes(size), b"\xff" * size, bytes(size), data[other : other + size]]
        data[start : start + rng.choice([size, size, size, 0, 2 * size])] = rng.choice(patches)
    return data


def fields(message):
    for field, value in message.ListFields():
        yield message, field.name
        if field.message_type:
            for child in value if hasattr(value, "add") else [value]:
                yield from fields(child)


def damage_message(rng, program):
    """Changes one field and keeps the file decodable, which changed bytes seldom do."""
    everything = list(fields(program))
    texts = [text for m, name in everything if isinstance(text := getattr(m, name), bytes)]
    texts += [variable.name for variable in program.blocks[0].vars]
    choices = {bool: [False, True], int: INTEGERS, float: FLOATS, bytes: [*texts, b"", b"\xff"]}
    last = program.blocks[0].ops[-2]  # Half of the time, the operator under test.
    message, name = rng.choice(rng.choice([everything, list(fields(last))]))
    value = getattr(message, name)
    if type(value) in choices:
        setattr(message, name, rng.choice(choices[type(value)]))
    elif not hasattr(value, "append"):
        message.ClearField(name)
    elif type(value[0]) in choices and rng.random() < 0.7:
        value[rng.randrange(len(value))] = rng.choice(choices[type(value[0])])
    elif rng.random() < 0.5:
        value.append(rng.choice(value))
    else:
        del value[rng.randrange(len(value))]


def one_output_of(writer, rng):
    """Keeps one output and the operators that it needs, so that tracing is quick."""
    ops = list(writer.block.ops)
    fetch = rng.choice([op for op in ops if op.type == b"fetch"])
    fetch.attrs[0].i, needed = 0, set()
    for index, op in reversed(list(enumerate(ops))):
        written = {name for slot in op.outputs for name in slot.arguments}
        if op is fetch or op.type == b"feed" or written & needed:
            needed |= {name for slot in op.inputs for name in slot.arguments}
        else:
            del writer.block.ops[index]
    return writer


@pytest.mark.parametrize("suffix", [".pdmodel", ".pdiparams"])
def test_damaged_bytes(suffix, tmp_path):
    rng, refused = random.Random(suffix), 0
    writer = CASES["constants_and_shape_arithmetic" if suffix == ".pdmodel" else "norms"]()
    path = writer.save(tmp_path / "model").with_suffix(suffix)
    whole = path.read_bytes()
    for _ in range(ROUNDS):
        path.write_bytes(damage_bytes(rng, whole))
        try:
            paddle.load(path)
        except jd.DispatchError:
            refused += 1
    assert refused > ROUNDS / 2


def test_damaged_fields(tmp_path):
    traced = 0
    for seed in range(ROUNDS // 2):
        rng = random.Random(seed)
        writer = one_output_of(rng.choice(list(CASES.values()))(), rng)
        used = {
            n for op in writer.block.ops for s in (*op.inputs, *op.outputs) for n in s.arguments
        }
        for index, variable in reversed(list(enumerate(writer.block.vars))):
            if variable.name not in used and not variable.persistable:
                del writer.block.vars[index]
        damage_message(rng, writer.program)
        with contextlib.suppress(jd.DispatchError):
            apply, params = paddle.load(writer.save(tmp_path / "model"))
            jax.eval_shape(apply, params, *writer.inputs)
            traced += 1
    assert 0 < traced < ROUNDS // 2
