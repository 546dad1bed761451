"""A seeded share of PyTorch's own samples, and our calls to the overloads that they miss."""

import jax
import pytest

import jdispatch as jd

torch = pytest.importorskip("torch")

from aten.conformance.calls import check, full_name  # noqa: E402
from aten.conformance.known import KNOWN  # noqa: E402
from aten.conformance.own_calls import OWN_CALLS  # noqa: E402
from aten.conformance.samples import GROUPS, samples  # noqa: E402

# Overloads that PyTorch lacks.
TESTED_WITHOUT_PYTORCH = ("_single", "_pair", "_triple", "_quadruple", "floordiv", "int_Tensor",
                          "float_Tensor", "batch_norm.refs")  # fmt: skip


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


def check_sample(sample):
    for call in sample.calls():
        check(call)


@pytest.mark.parametrize(("name", "dtype"), GROUPS)
def test_samples(name, dtype):
    for sample in samples(name, dtype, limit=1):
        if sample not in KNOWN:
            check_sample(sample)


@pytest.mark.parametrize(
    "sample",
    [
        pytest.param(s, marks=pytest.mark.xfail(reason=why, raises=error), id=str(s))
        for s, (why, error) in KNOWN.items()
    ],
)
def test_known_differences(sample):
    check_sample(sample)


@pytest.mark.parametrize("call", OWN_CALLS, ids=lambda call: full_name(call.overload))
def test_own_calls(call):
    check(call)


def pytorch_schemas():
    schemas = (s for s in torch._C._jit_get_all_schemas() if s.name.startswith("aten::"))
    return {f"{s.name}.{s.overload_name}".rstrip("."): s for s in schemas}


def test_schemas_are_pytorchs():
    theirs = pytorch_schemas()
    for op in jd.ops.aten:
        if not any(word in op.name for word in TESTED_WITHOUT_PYTORCH):
            assert op.schema == jd.parse_schema(str(theirs[op.name]))


def test_every_core_overload_is_defined():
    core = {
        name
        for name, schema in pytorch_schemas().items()
        if torch.Tag.core in torch._C._get_operation_overload(schema.name, schema.overload_name)[2]
    }
    assert len(core) >= 193
    assert not core - {op.name for op in jd.ops.aten}


def test_every_overload_is_reached():
    calls = [
        call
        for name, dtype in GROUPS
        for sample in samples(name, dtype, 10 if dtype == "float32" else 1)
        for call in sample.calls()
    ]
    reached = {full_name(call.overload) for call in calls + OWN_CALLS}
    missed = {op.name for op in jd.ops.aten} - reached
    assert not {name for name in missed if not any(w in name for w in TESTED_WITHOUT_PYTORCH)}
