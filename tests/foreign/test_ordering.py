"""Calls of `SideEffect` operators are never dropped, merged, repeated or reordered."""

import contextlib
import time

import jax
import jax.numpy as jnp
import pytest
from checks import assert_close

import jdispatch as jd


def effectful(schema, fn):
    op = jd.define(schema, traits=[jd.traits.SideEffect])
    op.register_kernel("cpu")(jd.numpy_kernel(fn))
    return op


@pytest.mark.parametrize("size", [2, 200])
def test_program_order_holds_whenever_operands_are_ready(ns, size):
    log = []
    slow = effectful(
        f"{ns}::slow(Tensor x, int i) -> ()", lambda x, i: log.append(time.sleep(0.002) or i)
    )
    bare = effectful(f"{ns}::bare(int i) -> ()", lambda i: log.append(i))

    @jax.jit
    def program(x):
        for i in range(0, 12, 2):
            y = x
            for _ in range(6 - i // 2):  # The first call's operand is the last to be ready.
                y = jnp.tanh(y @ x + i)
            slow(y, i)
            bare(i + 1)
        bare(11)
        jax.lax.fori_loop(0, 2, lambda *_: bare(12), None)

    for _ in range(2):
        program(jnp.ones((size, size)))
    jax.effects_barrier()
    assert log == [*range(12), 11, 12, 12] * 2


@pytest.mark.parametrize("is_set", [False, True])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_program_on_several_devices_calls_once(ns, kind, is_set):
    log = []
    step = effectful(
        f"{ns}::step(Float<*b> x) -> Float<*b>", lambda x: log.append(x.shape) or x + 1
    )
    mark = effectful(f"{ns}::mark(int i) -> ()", lambda i: log.append(i))
    mesh = jax.make_mesh((2, 2), ("a", "b"), (getattr(jax.sharding.AxisType, kind),) * 2)
    whole = jnp.arange(24.0).reshape(4, 6)
    x = jax.device_put(whole, jax.NamedSharding(mesh, jax.P("a", "b")))
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        result = jax.jit(lambda x: (mark(0), mark(1), step(step(x)), mark(2))[2])(x)
    jax.effects_barrier()
    assert_close(result, whole + 2, 0)
    assert log == [0, 1, (4, 6), (4, 6), 2]


def test_shard_map_calls_on_each_device(ns):
    log = []
    note = effectful(f"{ns}::note(Tensor x) -> ()", lambda x: log.append(x.item()))
    mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
    jax.jit(jax.shard_map(note, mesh=mesh, in_specs=jax.P("a"), out_specs=None))(jnp.arange(4))
    jax.effects_barrier()
    assert sorted(log) == [0, 1, 2, 3]
