"""An object that is an argument behaves as itself, and a change to it is seen."""

import dataclasses
import enum
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd

ONE = np.float32(1)


@pytest.fixture
def lib(ns):
    with jd.Library(ns) as lib:
        yield lib


@pytest.fixture
def bag(lib):
    @lib.class_
    class Bag:
        scale = 2.0

        def __init__(self, count):
            self.count = count

        def __len__(self):
            return self.count

        def __eq__(self, other):
            return self.count == other

        def __iter__(self):
            return iter(range(self.count))

        @property
        def ones(self):
            return [1] * self.count

        @functools.cached_property
        def twice(self):
            return 2 * self.count

    return Bag


def reading(lib, read):
    return lib.define("f(Any thing, Float<> x) -> Float<>", lambda thing, x: x * read(thing))


@pytest.mark.parametrize(
    "read",
    [bool, len, sum, lambda b: b == 3, lambda b: len(b.ones), lambda b: len(type(b).__name__)],
)
def test_a_handle_is_itself_in_traced_code(lib, bag, read):
    op, handle = reading(lib, read), bag(0)
    jitted = jax.jit(lambda x: op(handle, x))
    for handle.count in (0, 3):
        assert jitted(ONE) == op(handle, ONE) == read(handle)
    assert "__getattribute__" not in vars(bag)


def test_changes_that_no_hook_reports(lib, bag):
    op = reading(lib, lambda b: b.scale + b.twice + getattr(b, "more", 0) + b.inner.scale)
    handle = bag(1)
    handle.inner = bag(0)
    assert op(handle, ONE) == 6
    bag.scale = 7.0
    assert op(handle, ONE) == 16
    vars(handle)["more"] = 100
    assert op(handle, ONE) == 116
    vars(handle.inner)["scale"] = 0.0
    assert op(handle, ONE) == 109


def test_a_when_is_asked_again(lib, bag):
    op, handle = reading(lib, lambda b: 1), bag(0)
    op.register_kernel("cpu", name="big", when=lambda b, x: b.count > 0)(lambda b, x: x * 5)
    assert op(handle, ONE) == 1
    handle.count = 1
    assert op(handle, ONE) == 5


def test_an_equal_or_unread_attribute_recompiles_nothing(lib, bag):
    op, handle, traces = reading(lib, lambda b: b.count * b.table[0] * b.pair[0]), bag(2), []
    jitted = jax.jit(lambda x: traces.append(1) or op(handle, x))
    for unread in range(3):
        handle.count, handle.table, handle.pair = 2, np.ones(2, "f"), (float(len("abc")), "a")
        handle.unread = unread
        assert (jitted(ONE), len(traces)) == (6, 1)
    with pytest.raises(ValueError, match="read-only"):
        handle.table[0] = 5
    handle.count = 2.0
    assert (jitted(ONE), len(traces)) == (6, 2)


@dataclasses.dataclass
class Unhashable:
    scales: list


class ByIdentity:
    def __init__(self, scales):
        self.scales = scales


@dataclasses.dataclass(frozen=True)
class FailsToHash:
    scales: list


@pytest.mark.parametrize("cls", [Unhashable, ByIdentity, FailsToHash])
def test_a_change_to_an_unregistered_object_is_seen(lib, cls):
    traces = []
    op, config = reading(lib, lambda c: traces.append(1) or c.scales[0]), cls([1.0])
    assert op(config, ONE) == op(config, ONE) == len(traces) == 1
    config.scales[0] = 5.0
    assert op(config, ONE) == jax.grad(op, 1)(config, ONE) == 5


def test_a_rule_sees_a_change_too(lib):
    op = lib.define("f(Any c, Float<> x) -> Float<>", jd.numpy_kernel(lambda c, x: x))
    op.register_vjp(lambda g, y, c, x: (g * c.scales[0],))
    config = ByIdentity([0.0])
    for config.scales[0] in (2.0, 3.0):
        assert jax.grad(op, 1)(config, ONE) == config.scales[0]


def test_a_set_and_a_handle_that_is_a_list(lib):
    op, items = reading(lib, len), {1}
    queue = lib.class_(type("Queue", (list,), {}))([1])
    assert op(items, ONE) == op(queue, ONE) == 1
    items.add(2)
    queue.append(2)
    assert op(items, ONE) == op(queue, ONE) == 2


class Mode(enum.Enum):
    HALF = 0.5
    TWICE = 2.0


def test_an_enum_annotation(ns):
    @jd.op(f"{ns}::f")
    def f(x: jax.Array, mode: Mode = Mode.HALF, *, other: Mode | None = None) -> jax.Array:
        return x * mode.value * (other.value if other else 1)

    assert [f(ONE), f(ONE, Mode.TWICE), f(ONE, other=Mode.HALF)] == [0.5, 2, 0.25]
    assert jax.grad(f)(jnp.float32(1)) == 0.5
    with pytest.raises(jd.ArgumentError, match="member of the enum"):
        f(ONE, 2.0)
