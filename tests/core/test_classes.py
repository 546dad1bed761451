import dataclasses
import gc
import weakref
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial
from checks import assert_close, normal

import jdispatch as jd


@pytest.fixture
def lib(ns):
    with jd.Library(ns) as lib:
        yield lib


@pytest.fixture
def affine(lib):
    @lib.class_
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Affine:
        weight: jax.Array
        power: int = 1

        @classmethod
        def ones(cls, size: int, *, power: int = 1) -> Self:
            return cls(jnp.ones(size), power)

        def apply(self, x: jax.Array) -> jax.Array:
            return x * self.weight**self.power

        def merged(self, other: "Affine") -> "Affine":
            return Affine(self.weight * other.weight)

        @staticmethod
        def label(n: int) -> str:
            return f"affine {n}"

    return getattr(jd.classes, lib.ns).Affine


@pytest.fixture
def table(lib):
    @lib.class_
    class Table:
        def __init__(self, scale):
            self.scale, self.items, self.values = scale, [1.0], np.ones(2, "f")

        def scaled(self, x):
            return x * self.scale

    return Table


def test_constructors_methods_and_static_methods(affine, ns):
    x = normal(2)
    made = affine(x, 2)
    assert isinstance(made, affine) and dir(getattr(jd.classes, ns)) == ["Affine"]
    assert affine(3, power=4).weight.shape == (3,)
    assert_close(made.apply(x), x**3)
    assert_close(jd.call(f"{ns}::Affine.apply", [made.merged(made), x]), x**3)
    assert affine.label(1) == jd.call(f"{ns}::Affine.label", [1]) == "affine 1"
    with pytest.raises(jd.ArgumentError, match=r"(?s)no overload.*_init.*ones"):
        affine("text")
    with pytest.raises(jd.ArgumentError, match="`other` must be"):
        made.merged(x)


def test_a_pytree_instance_has_its_arrays_traced_and_the_rest_static(affine, lib):
    powers = []

    def run(layer, x):
        powers.append(layer.power)
        return layer.apply(x), layer

    op = lib.define(f"run({lib.ns}.Affine layer, Tensor x) -> (Tensor, {lib.ns}.Affine)", run)
    x, make = normal(2), type(affine(2))

    def loss(weight):
        return op(make(weight, 2), x)[0].sum()

    assert_close(jax.jit(jax.vmap(jax.grad(loss)))(normal(3, 2)), 2 * normal(3, 2) * x)
    assert {type(power) for power in powers} == {int}
    layer = make(x, 2)
    layer.power = 3
    assert_close(op(layer, x)[0], x**4)
    assert op(layer, x)[1].power == 3
    op.register_vjp(lambda g, y, layer, x: (make(g[0] * 7, None), None))
    assert (jax.grad(loss)(x) == 7).all()
    with pytest.raises(jd.ArgumentError, match="`layer` must be"):
        op(x, x)


def test_a_handle_reaches_a_numpy_kernel_and_lives_as_long_as_needed(lib):
    @lib.class_
    class Tree(scipy.spatial.KDTree):
        pass

    op = lib.define(
        f"nearest({lib.ns}.Tree tree, Float<*b d> points) -> Int32<*b>",
        jd.numpy_kernel(lambda tree, points: np.int32(tree.query(points)[1])),
        [jd.traits.Batched],
    )
    points = normal(4, 2)
    trees = [Tree(points), Tree(points[::-1])]
    assert [op(tree, points).tolist() for tree in trees] == [[0, 1, 2, 3], [3, 2, 1, 0]]
    compiled = jax.jit(jax.vmap(lambda p: op(trees[0], p))).lower(points).compile()
    refs = [weakref.ref(tree) for tree in trees]
    trees.clear()
    jax.clear_caches()
    gc.collect()
    assert [ref() is None for ref in refs] == [False, True]
    assert compiled(points).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("wrap", [lambda f: f, jd.numpy_kernel])
def test_a_change_to_a_handle_is_seen(table, lib, wrap):
    op = lib.define(
        f"f({lib.ns}.Table t, Float<n> x) -> Float<n>", wrap(lambda t, x: t.scaled(x) * t.values)
    )
    handle, x = table(2), jnp.ones(2)
    f = jax.jit(lambda x: op(handle, x))
    for scale in (2, 3):
        handle.scale = scale
        assert f(x)[0] == op(handle, x)[0] == scale
    handle.values = handle.values * 2
    assert f(x)[0] == 6


def test_a_change_that_could_not_be_seen_is_refused(table, lib):
    schema = f"({lib.ns}.Table t, Tensor x) -> Tensor"
    handle = table(2)
    with pytest.raises(jd.ArgumentError, match=r"`items`.*numpy_kernel"):
        lib.define(f"f{schema}", lambda t, x: x * t.items[0])(handle, 1.0)
    with pytest.raises(jd.ArgumentError, match="sets `scale`"):
        lib.define(f"g{schema}", lambda t, x: setattr(t, "scale", 1))(handle, 1.0)
    lib.define(f"h{schema}", lambda t, x: x * t.values)(handle, 1.0)
    with pytest.raises(ValueError, match="read-only"):
        handle.values[0] = 5


def test_a_composite_and_a_method_see_changes_too(lib):
    @lib.class_
    class Counter:
        def __init__(self):
            self.count = 1

        def bump(self, by: int = 1) -> None:
            self.count += by

        def times(self, x: jax.Array) -> jax.Array:
            return x * self.count

    counter = Counter()
    op = lib.define(
        f"f({lib.ns}.Counter c, Tensor x) -> Tensor", lambda c, x: x * c.count, composite=True
    )
    f = jax.jit(lambda x: (counter.times(x), op(counter, x)))
    assert f(1) == (1, 1)
    counter.bump()
    assert f(1) == (2, 2)


def test_closing_restores_the_class(ns):
    class Plain:
        def twice(self, n: int) -> int:
            return n * 2

    before = dict(vars(Plain))
    with jd.Library(ns) as lib:
        lib.class_(Plain)
        with pytest.raises(jd.ArgumentError):
            Plain().twice("a")
    assert Plain().twice("a") == "aa" and ns not in jd.ops and not hasattr(jd.classes, ns)
    assert {k: v for k, v in vars(Plain).items() if k != "__annotations__"} == before
    with pytest.raises(jd.RegistrationError, match="subclass"):
        jd.Library(ns).class_(dict)
