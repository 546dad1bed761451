"""`autotune` and its file. Kernels move an imaginary clock, so nothing depends on real time."""

import collections
import concurrent.futures
import json
import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd
from jdispatch.inspection import autotune, timing
from jdispatch.registry import tuning

X = np.arange(8, dtype=np.float32)
OUTCOME = tuning.Outcome("a", {"a": 1.0}, {})


class Clock:
    def __init__(self):
        self.now, self.runs = 0.0, collections.Counter()

    def __jdispatch_fingerprint__(self):
        return "clock"

    def kernel(self, name, seconds, result=lambda x: x * 2):
        def run(x):
            self.now += seconds(x) if callable(seconds) else seconds
            self.runs[name] += 1
            return result(x)

        return jd.numpy_kernel(run)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("JDISPATCH_CACHE_DIR", str(tmp_path))
    return tmp_path / "tuning.json"


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


@pytest.fixture
def op(ns, clock):
    op = jd.define(f"{ns}::f(Float<n> x) -> Float<n>")
    op.register_kernel()(clock.kernel("default", 1.0))
    op.register_kernel(name="sized", opt_in=True)(clock.kernel("sized", lambda x: x.size / 16))
    return op


def chosen(fn, *args):
    return [(call.kernel, call.reason) for call in jd.explain(fn, *args).calls]


def test_the_winner_depends_on_the_size_and_takes_effect_at_once(op, clock):
    fn = jax.jit(lambda x: (op(x), op(jnp.tile(x, 4))))
    jax.block_until_ready(fn(X))
    report = jd.autotune(fn, X)
    assert [(call.kernel, call.seconds) for call in report.calls] == [
        ("sized", {"default": 1.0, "sized": 0.5}),
        ("default", {"default": 1.0, "sized": 2.0}),
    ]
    assert "500,000.0" in str(report)
    clock.runs.clear()
    jax.block_until_ready(fn(X))
    assert clock.runs == {"sized": 1, "default": 1}
    assert chosen(fn, X) == [("sized", "tuned"), ("default", "first in order")]
    with jd.use_kernel(op, "default"):
        assert chosen(op, X) == [("default", "pinned")]
    assert jd.explain(op, X, platform="tpu").calls[0].kernel is None


@pytest.mark.parametrize("is_manual", [False, True])
def test_a_sharded_call_is_tuned_for_its_shard(ns, clock, is_manual):
    op = jd.define(f"{ns}::g(Float<*b> x) -> Float<*b>", traits=[jd.traits.Elementwise])
    op.register_kernel()(clock.kernel("default", 1.0))
    op.register_kernel(name="sized", opt_in=True)(clock.kernel("sized", lambda x: x.size / 4))
    fn = jax.shard_map(op, in_specs=jax.P("i"), out_specs=jax.P("i")) if is_manual else op
    with jax.set_mesh(jax.make_mesh((4,), ("i",))):
        x = jax.device_put(X, jax.P("i"))
        assert jd.autotune(fn, x).calls[0].arguments == "float32[2]"
        assert chosen(fn, x) == [("sized", "tuned")]


def test_a_slight_lead_changes_nothing(op, clock):
    op.register_kernel(name="sized", opt_in=True)(clock.kernel("sized", 0.98))
    assert jd.autotune(op, X).calls[0].kernel == "default"


def test_a_wrong_or_failing_kernel_loses_however_fast(op, clock):
    op.register_kernel("cpu", name="failing")(clock.kernel("failing", 0.1, lambda x: 1 // 0))
    op.register_kernel("cpu", name="wrong")(clock.kernel("wrong", 0.1, lambda x: x))
    (call,) = jd.autotune(op, X).calls
    assert (call.kernel, call.rejected.keys()) == ("sized", {"wrong", "failing"})
    np.testing.assert_array_equal(op(X), 2 * X)
    assert "against `default`" in jd.explain(op, X).calls[0].rejected["wrong"]


def test_a_result_is_kept_until_a_kernel_is_edited(op, clock):
    jd.autotune(op, X)
    tuning._stores.clear()
    clock.runs.clear()
    assert [(call.kernel, call.timed) for call in jd.autotune(op, X).calls] == [("sized", False)]
    assert not clock.runs
    assert jd.autotune(op, X, force=True).calls[0].timed
    op.register_kernel(name="sized", opt_in=True)(clock.kernel("sized", 0.5, lambda x: x + x))
    assert chosen(op, X) == [("default", "first in order")]


def test_attributes_and_dtypes_are_tuned_apart(ns, clock):
    op = jd.define(f"{ns}::g(Float<n> x, int[] k) -> Float<n>")
    op.register_kernel(opt_in=True, name="only")(lambda x, k: x)
    jd.autotune(op, X, [1] * 20)
    assert chosen(op, X, [1] * 20) == [("only", "tuned")]
    assert chosen(op, X, [1] * 19 + [2])[0][0] is None
    assert chosen(op, X.astype(np.float16), [1] * 20)[0][0] is None


def test_an_export_keeps_a_portable_kernel(op, monkeypatch):
    op.register_kernel()(lambda x: x * 2)
    monkeypatch.setattr(autotune, "race", lambda rivals: {"default": [2.0], "sized": [1.0]})
    assert jd.autotune(op, X).calls[0].kernel == "sized"
    assert "custom_call" not in jax.export.export(jax.jit(op))(X).mlir_module()


@pytest.fixture
def take(ns, clock):
    """An operator whose second kernel notes the indices that it gets."""
    op = jd.op(f"{ns}::take(Tensor x, Int<k> at) -> Tensor")(lambda x, at: x[at])
    op.seen = seen = set()

    @op.register_kernel("cpu")
    @jd.numpy_kernel
    def _(x, at):
        clock.now += 1
        seen.add(tuple(at))
        return x[at]

    return op


def test_kernels_get_the_real_values_and_effects_do_not_happen(take):
    effects, ref = [], jax.new_ref(jnp.zeros(()))

    def fn(x, ref):
        jax.debug.callback(lambda: effects.append(1))
        ref[...] += 1
        rows = jnp.arange(6).reshape(3, 2) + 2
        step = jax.jit(lambda at: jax.vmap(take, (0, None))(jnp.stack([x, x]), at))
        return jax.lax.map(step, rows)

    jd.autotune(fn, X, ref)
    jax.effects_barrier()
    assert (take.seen, effects, ref[...]) == ({(2, 3)}, [], 0)


def test_values_pass_into_a_while_loop_but_not_out_of_a_ref(take):
    def looping(x, at):
        return jax.lax.while_loop(lambda y: y[0] < 0, lambda y: take(x, at + 1), x[:2])

    def through_ref(x, at):
        ref = jax.new_ref(at + 99)
        ref[...] = at
        return take(x, jax.freeze(ref))

    for fn in (looping, through_ref):
        jd.autotune(fn, X, np.int32([3, 4]), force=True)
    assert take.seen == {(4, 5), (0, 0)}


def test_a_sampler_stands_in_for_unknown_values(take):
    abstract = jax.ShapeDtypeStruct((2,), np.int32)
    jd.autotune(take, X, abstract)
    take.register_sampler(lambda rng, x, at: (rng.normal(size=x.shape), np.array([7, 5])))
    jd.autotune(take, X, abstract, force=True)
    assert take.seen == {(0, 0), (7, 5)}
    take.register_sampler(lambda rng, x, at: np.zeros(3))
    with pytest.raises(jd.ShapeError, match="sampler"):
        jd.autotune(take, X, abstract, force=True)


def test_side_effects_are_never_timed(ns, clock):
    op = jd.define(f"{ns}::g(Float<n> x) -> Float<n>", traits=[jd.traits.SideEffect])
    for name in ("default", "other"):
        op.register_kernel(name=name)(clock.kernel(name, 1.0))
    assert jd.autotune(op, X).calls[0].reason == "it has side effects"
    assert not clock.runs


def test_progress_shows_on_long_runs_alone(op, capsys, monkeypatch):
    monkeypatch.setattr(autotune, "_QUIET_SECONDS", 1e9)
    jd.autotune(op, X)
    assert not capsys.readouterr().err
    monkeypatch.setattr(autotune, "_QUIET_SECONDS", 0)
    jd.autotune(op, X, force=True)
    assert f"1/1: {op.name}(float32[8])" in capsys.readouterr().err


def key(number):
    return tuning.Key("device", "a::b", str(number), "code")


def test_another_model_of_processor_is_tuned_apart_and_loses_no_entry(op, file, monkeypatch):
    entry = {
        "device": "cpu x86_64 x2", "operator": "a::b", "arguments": "x=float32[8]", "code": "0",
        "winner": None, "seconds": {"default": 1e-05}, "rejected": {},
    }  # fmt: skip
    file.write_text(json.dumps({"version": 1, "entries": [entry]}))
    for model in ("first", "second"):
        monkeypatch.setattr(tuning, "processor", lambda: model)  # noqa: B023
        assert jd.autotune(op, X).calls[0].timed
    entries = json.loads(file.read_text())["entries"]
    assert len(entries) == 3 and entries[0] == entry


def test_writers_merge(file):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: tuning.Store(file).save(key(n), OUTCOME), range(12)))
    assert tuning.Store(file).outcomes == {key(n): OUTCOME for n in range(12)}
    assert json.loads(file.read_text())["version"] == 1


@pytest.mark.parametrize(
    "content",
    [b"", b'{"version": 1, "entr', b"\x80\x04K\x01.", b"[]", b'{"version": 1, "entries": [{}]}'],
)
def test_a_damaged_file_is_set_aside(file, content):
    file.write_bytes(content)
    with pytest.warns(UserWarning, match="damaged"):
        tuning.store().save(key(0), OUTCOME)
    (aside,) = file.parent.glob("tuning.json.damaged-*")
    assert aside.read_bytes() == content
    assert tuning.Store(file).outcomes == {key(0): OUTCOME}


def test_a_newer_file_is_left_alone(file, op):
    file.write_text(content := '{"version": 2, "something": "else"}')
    with pytest.warns(UserWarning, match="newer version"):
        jd.autotune(op, X)
    assert file.read_text() == content
    assert chosen(op, X) == [("sized", "tuned")]


SCRIPT = """
import numpy as np, jdispatch as jd
op = jd.define("demo::f(Float<n> x) -> Float<n>")
op.register_kernel(name="only", opt_in=True)(jd.numpy_kernel(lambda x: x + 1))
x = np.ones(3, np.float32)
print(jd.explain(op, x).calls[0].kernel, jd.autotune(op, x).calls[0].timed)
"""


def test_a_second_process_times_nothing():
    def run(seed):
        env = {**os.environ, "PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", SCRIPT], env=env, text=True).split()

    assert [run("1"), run("2")] == [["None", "True"], ["only", "False"]]
