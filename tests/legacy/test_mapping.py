import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd
from jdispatch.legacy import (
    DeprecatedOperatorError,
    KernelSignature,
    OpDescription,
    OpMapping,
    SelectedRows,
    UnsupportedError,
)

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def mapping(ns):
    def define(schema, fn):
        jd.op(f"{ns}::{schema}", composite=True)(fn)

    define(
        "scale(Tensor x, Scalar by=2.0, *, float bias=0.0) -> Tensor",
        lambda x, by, *, bias: x * by + bias,
    )
    define("reshape(Tensor x, int[] shape) -> Tensor", lambda x, shape: x.reshape(shape))
    define("sum(Tensor x) -> Tensor", lambda x: x.sum())
    define("add_n(Tensor[] x) -> Tensor", lambda x: sum(x))
    define("split(Tensor x, int num) -> Tensor[]", lambda x, num: jnp.split(x, num, -1))
    define("bounds(Tensor x) -> (Tensor low, Tensor high)", lambda x: (x.min(), x.max()))
    define("twice(Tensor x) -> (Tensor, Tensor)", lambda x: (x, x))
    define(
        "mix(Tensor x, int n, Tensor? y) -> Tensor", lambda x, n, y: x * n + (0 if y is None else y)
    )
    return OpMapping(ns, deprecated=["sum"])


def run(mapping, type, inputs, attributes=None, **variables):
    description = OpDescription(type, inputs, attributes or {}, {"Out": "out"})
    return mapping.run(description, {"x": X, **variables})["out"]


def test_an_unmapped_name_is_its_own_and_the_signature_comes_from_the_schema(mapping):
    description = OpDescription("scale", {"X": "x"}, {"Bias": 1.0, "use_gpu": True}, {"Out": "y"})
    assert mapping.base_name("scale") == "scale"
    assert mapping.signature(description) == KernelSignature("scale", "X", ["by", "Bias"], "Out")
    np.testing.assert_array_equal(mapping.run(description, {"x": X})["y"], X * 2 + 1)


def test_a_base_name_leads_to_the_new_operator(mapping):
    mapping.register_base_name("reshape2", "reshape")
    assert run(mapping, "reshape2", {"X": "x"}, {"shape": [3, 2]}).shape == (3, 2)


def test_a_function_comes_before_a_registered_signature_and_that_before_the_schema(mapping):
    attributes = {"by": 3.0, "old": 4.0, "older": 5.0}
    assert run(mapping, "scale", {"X": "x"}, attributes)[0, 1] == 3
    mapping.register_signature("scale", KernelSignature("scale", "X", "old", "Out"))
    assert run(mapping, "scale", {"X": "x"}, attributes)[0, 1] == 4
    mapping.register_argument_mapping("scale")(
        lambda _: KernelSignature("scale", "X", "older", "Out")
    )
    assert run(mapping, "scale", {"X": "x"}, attributes)[0, 1] == 5


def test_a_deprecated_name_never_reaches_its_namesake(mapping):
    with pytest.raises(DeprecatedOperatorError, match="`sum` is a deprecated name"):
        run(mapping, "sum", {"X": "x"})
    with pytest.raises(jd.RegistrationError, match="register a signature"):
        mapping.register_base_name("sum", "add_n")
    mapping.register_base_name("reduce_sum", "sum")
    mapping.register_signature("sum", KernelSignature("add_n", "X", [], "Out"))
    assert run(mapping, "reduce_sum", {"X": "x"}) == 15
    np.testing.assert_array_equal(run(mapping, "sum", {"X": ["x", "x"]}), 2 * X)
    np.testing.assert_array_equal(run(mapping, "sum", {"X": ["x"]}), X)


def test_an_unknown_operator_is_not_found(mapping, ns):
    with pytest.raises(jd.NotRegisteredError, match=f"`lstm` maps to {ns}::lstm, which does not"):
        run(mapping, "lstm", {"X": "x"})


def test_a_signature_may_name_another_namespace_and_an_overload(mapping, ns):
    jd.op(f"{ns}b::negate.old(Tensor x) -> Tensor")(lambda x: -x)
    mapping.register_base_name("neg", f"{ns}b::negate.old")
    np.testing.assert_array_equal(run(mapping, "neg", {"X": "x"}), -X)


def test_inputs_and_attributes_may_alternate_and_an_empty_slot_is_absent(mapping):
    np.testing.assert_array_equal(run(mapping, "mix", {"X": "x", "Y": "x"}, {"n": 2}), 3 * X)
    np.testing.assert_array_equal(run(mapping, "mix", {"X": "x", "Y": []}, {"n": 2}), 2 * X)


def test_results_go_to_their_slots(mapping):
    outputs = {"High": "h", "Low": [], "Unknown": "u"}
    assert mapping.run(OpDescription("bounds", {"X": "x"}, {}, outputs), {"x": X}) == {"h": 5}
    split = OpDescription("split", {"X": "x"}, {"num": 3}, {"Out": ["a", "b", "c"]})
    np.testing.assert_array_equal(mapping.run(split, {"x": X})["c"], X[:, 2:])


def test_the_context_answers_about_the_description(mapping):
    seen = []

    @mapping.register_argument_mapping("probe")
    def _(context):
        seen.append(context)
        return KernelSignature("scale", "X", [], "Out")

    inputs = {"X": "x", "Many": ["x", "x"], "Empty": [], "Rows": "rows"}
    run(mapping, "probe", inputs, {"axis": 0}, rows=SelectedRows([0], X[:1], 2))
    (context,) = seen
    slots = ["X", "Many", "Empty", "Rows", "Absent"]
    assert [context.input_count(slot) for slot in slots] == [1, 2, 0, 1, 0]
    assert [slot for slot in slots if context.has_input(slot)] == ["X", "Many", "Rows"]
    assert [slot for slot in slots if context.is_dense(slot)] == ["X", "Many"]
    assert [slot for slot in slots if context.is_selected_rows(slot)] == ["Rows"]
    assert context.has_output("Out") and not context.has_output("XShape")
    assert context.output_count("Out") == 1
    assert context.has_attribute("axis") and not context.has_attribute("X")
    assert (context.attribute("axis", 7), context.attribute("other", 7)) == (0, 7)
    assert context.first_input("Empty", "Many", "X", otherwise="axis") == "Many"
    assert context.first_input("Empty", otherwise="axis") == "axis"


def test_a_scalar_attribute_may_be_a_traced_tensor(mapping):
    def total(by):
        return run(mapping, "scale", {"X": "x", "By": "by"}, {"By": 9.0}, by=by).sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(total))(jnp.ones(1)), [15])


def test_a_static_attribute_may_be_concrete_tensors_but_not_traced_ones(mapping):
    def reshape(x, first):
        inputs = {"X": "x", "Shape": ["first", "second"]}
        return run(mapping, "reshape", inputs, x=x, first=first, second=np.int32(-1))

    assert jax.jit(lambda x: reshape(x, np.array([3])))(X).shape == (3, 2)
    with pytest.raises(jd.ArgumentError, match=r"`Shape` of `reshape` .* known while tracing"):
        jax.jit(reshape)(X, np.array([3]))


def test_suffixes_stack_in_one_order():
    plain = KernelSignature("multiply", ["X", "Y"], [], "Out")
    both = plain.variant("sr").variant("raw")
    assert both == plain.variant("raw", "sr") == both.variant("sr")
    assert (both.name, both.base_name, both.suffixes) == (
        "multiply_raw_sr",
        "multiply",
        ("raw", "sr"),
    )
    assert KernelSignature("a::draw.out", [], [], []).variant("sr").name == "a::draw_sr.out"
    with pytest.raises(jd.ArgumentError, match="not a standard suffix"):
        plain.variant("coo")


def test_a_row_sparse_input_needs_the_sr_variant(mapping):
    with pytest.raises(jd.NotRegisteredError, match="scale_sr"):
        run(mapping, "scale", {"X": "rows"}, rows=SelectedRows([0], X[:1], 2))


@pytest.mark.parametrize(
    ("type", "inputs", "attributes", "error", "text"),
    [
        ("scale", {}, {}, jd.ArgumentError, "has no input `x`"),
        ("reshape", {"X": "x"}, {}, jd.ArgumentError, "has no attribute `shape`"),
        ("scale", {"X": ["x", "x"]}, {}, jd.ArgumentError, "2 variables in `X`"),
        ("scale", {"X": "z"}, {}, jd.ArgumentError, "reads `z` in `X`, which has no value"),
        ("scale", {"X": "x", "By": "x"}, {}, jd.ArgumentError, "is one number"),
        ("scale", {"X": "x", "Residual": "x"}, {}, UnsupportedError, "`Residual`.* would ignore"),
        ("split", {"X": "x"}, {"num": 3}, jd.ArgumentError, "1 variables in `Out`.* gives 3"),
        ("twice", {"X": "x"}, {}, jd.RegistrationError, "doesn't name its results"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(mapping, type, inputs, attributes, error, text):
    with pytest.raises(error, match=text):
        run(mapping, type, inputs, attributes)


def test_a_wrong_registration_is_refused(mapping):
    mapping.register_signature("old", KernelSignature("scale", ["X", "Y"], [], "Out"))
    with pytest.raises(jd.RegistrationError, match="don't agree"):
        run(mapping, "old", {"X": "x"})
    mapping.register_argument_mapping("older")(lambda context: None)
    with pytest.raises(jd.ArgumentError, match="returned None"):
        run(mapping, "older", {"X": "x"})
    with pytest.raises(jd.RegistrationError, match="must be a KernelSignature"):
        mapping.register_signature("oldest", "scale")
    with pytest.raises(jd.RegistrationError, match="name the legacy operator"):
        mapping.register_argument_mapping(lambda context: None)


REGISTRATIONS = [
    "mapping.register_base_name('old', {name!r})",
    "mapping.register_signature('old', KernelSignature({name!r}, 'X', [], 'Out'))",
    "mapping.register_argument_mapping('old')(lambda _: KernelSignature({name!r}, 'X', [], 'Out'))",
]


def run_cell(source, mapping, module="notebook"):
    exec(source, {"__name__": module, "mapping": mapping, "KernelSignature": KernelSignature})


@pytest.mark.parametrize("source", REGISTRATIONS)
def test_registering_twice_is_an_error(mapping, source):
    line = source.format(name="scale")
    with pytest.raises(jd.RegistrationError, match=r"already registered, at <string>:1"):
        run_cell(f"{line}\n{line}", mapping)
    with pytest.raises(jd.RegistrationError, match="already registered"):
        run_cell(line, mapping, module="elsewhere")


@pytest.mark.parametrize("source", REGISTRATIONS)
def test_running_a_definition_again_replaces_it_even_under_jit(mapping, source):
    jitted = jax.jit(lambda x: run(mapping, "old", {"X": "x"}, x=x))
    run_cell(source.format(name="scale"), mapping)
    assert jitted(X).shape == X.shape
    run_cell(source.format(name="sum"), mapping)
    assert jitted(X) == 15


def test_a_loop_may_not_give_one_name_two_values(mapping):
    with pytest.raises(jd.RegistrationError, match="already registered"):
        for name in ("scale", "sum"):
            mapping.register_base_name("old", name)
    assert mapping.base_name("old") == "scale"


def test_a_failed_registration_leaves_nothing_behind(mapping):
    run_cell(REGISTRATIONS[2].format(name="scale"), mapping)
    with pytest.raises(jd.RegistrationError):
        mapping.register_argument_mapping("new", "old")(lambda context: None)
    with pytest.raises(jd.NotRegisteredError):
        run(mapping, "new", {"X": "x"})
