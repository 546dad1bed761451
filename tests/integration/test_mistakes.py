"""What a newcomer gets wrong. Each error says what to do, from the line that has to change."""

import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd

SETUP = """
@jd.op("NS::scale(Float<*b n> x, Float<n> w, *, float by=2.0) -> Float<*b n>")
def scale(x, w, *, by):
    return x * w * by

x, w = jnp.ones((2, 3)), jnp.ones(3)
op = jd.op("NS::f(Tensor x) -> Tensor")
cpu = scale.register_kernel("cpu")
"""
DEFINING = {
    'jd.define("f(Tensor x) -> Tensor")': 'write "mylib::f"',
    'jd.define("NS.f(Tensor x) -> Tensor")': 'write "NS::f"',
    'jd.define("NS::f(Tensor x)")': "`-> ()` for none",
    'jd.define("NS::f(x: Tensor) -> Tensor")': "reads `namespace::name(Type name, ...) -> Type`",
    'jd.define("NS::f(x) -> Tensor")': "reads `namespace::name(Type name, ...) -> Type`",
    'jd.define("NS::f(Float[n] x) -> Tensor")': "in angle brackets, as in `Float<*b n>`",
    '@jd.define("NS::f(Tensor x) -> Tensor")\ndef f(x): ...': "`@jd.op(schema)` in place of",
    "@jd.op\ndef f(x): ...": "`x` has no annotation; add one",
    'jd.define("NS::f(Tensor x) -> Tensor", ["Linear"])': "`jd.traits.Linear`",
    'jd.define("NS::f(Tensor x) -> Tensor", [jd.traits.Batched])': "such as `Float<*b n>`",
    'jd.op("NS::f(Tensor x) -> Tensor", jnp.sin)': "write `jd.op(schema)(fn)`",
    "op(lambda x: None)(x)": "is a `return` missing?",
    "op(lambda x: (x, x))(x)": "`-> (Tensor, Tensor)`",
    "op(lambda x: np.sin(x))(x)": "putting `@jd.numpy_kernel` right above",
    "op(lambda x: x if x.sum() > 0 else -x)(x)": "Use `jnp` and `jnp.where`",
    "op(jd.numpy_kernel(lambda x: x))(x)": "Declare them in the schema",
    'jd.Library("NS", "cpu")': '`jd.Library(ns, "IMPL", "cpu")`',
    'jd.Library("NS").impl("scale", "cpu", print)': "`impl(name, fn, 'cpu')`",
    'with jd.Library("NS") as lib: f = lib.define("f() -> ()")\nf()': "inside the library's `with`",
}
KERNELS = {
    "@scale.register_kernel\ndef _(x, w, *, by): ...": "write `@op.register_kernel()`",
    'scale.register_kernel("numba")': '"cpu" and `jd.numba_kernel`',
    'scale.register_kernel("cpu", when=print)(print)': "needs a `name`",
    'scale.register_kernel("gpu")(jd.numpy_kernel(print))': 'register it for "cpu"',
    'scale.register_kernel(name="k", when=lambda x, w, by: x.max())(scale)\nscale(x, w)': (
        "but not its values"
    ),
    "cpu(lambda x, w: x)": "it needs  (x, w, *, by)",
    "cpu(lambda w, x, by: x)": "in the schema's order; write (x, w)",
    "cpu(lambda x, w, by, out: None)": "put `@jd.numpy_kernel` or `@jd.numba_kernel` right above",
    "@jd.numpy_kernel\n@op\ndef f(x): ...": "put `@jd.numpy_kernel` below `@jd.op`",
    "@cpu\n@jd.numpy_kernel\ndef _(x, w, *, by, out): out = x * w": "write `out[...] = `",
    "@cpu\n@jd.numba_kernel\ndef _(x, w, by, y): y = x * w": "write `y[...] = `",
    "cpu(jd.numba_kernel(lambda x, w, by: x))": "(x, w, by, out)",
    "cpu(jd.numba_kernel(lambda w, x, by, out: None))": "write (x, w, by)",
    "cpu(jd.numba_kernel(lambda x, w, by, out: None, per_row=True))": "[jd.traits.Batched]",
    "jd.numba_kernel(dtypes=np.float32)": "`dtypes` is a list such as",
    "scale.register_vjp(lambda g, x, w: g)": "it needs  (cotangent, output, x, w, *, by)",
    "scale.register_vjp(jd.numpy_kernel(print))": "the kernel of an operator of its own",
}
CALLING = {
    "scale(x, w, 3.0)": "write `by=...`",
    "scale(x, [1.0, 2.0, 3.0])": "convert it with `jnp.asarray`",
    "scale(x, jnp.arange(3))": "convert it with `.astype`",
    'jd.call("NS::scale", x, w)': "write `(x,)`",
    'jd.use_kernel(scale, "fast")': "its kernels: `default`",
    'jd.use_kernel("default", scale)': '`jd.use_kernel(op, "cpu")`',
    'jd.use_kernel(jax.jit(scale), "default")': "Pass what `@jd.op` returned",
    "jd.explain(scale(x, w))": "`jd.explain(f, x, y)`",
    "jd.autotune(scale, (x, w))": "the function and then each argument",
    "jd.opcheck(scale, x, w)": "write `(x,)`",
    "jd.opcheck(scale, (x,), w)": "takes `kwargs` as a dict",
    'jd.autocast("cpu")': "`jd.autocast(jnp.bfloat16)`",
}
NUMBA = {
    "import numba\ncpu(numba.njit(lambda x, w, by: x))": "wrap it in `jd.numba_kernel`",
    "@cpu\n@jd.numba_kernel\ndef _(x, w, by, out): out[:] = jnp.sin(x)\nscale(x, w)": "for `jnp.`",
    "@cpu\n@jd.numba_kernel\ndef _(x, w, by, out): w[0] = 1\nscale(x, w)": "inputs are read-only",
    "cpu(jd.numba_kernel(print, specialize=lambda x, w, by: 3))\nscale(x, w)": "return a tuple",
    "def g(): ...\ncpu(jd.numba_kernel(lambda x, w, by, out: g()))\nscale(x, w)": "numba_helper",
}
# Python shows one frame of the method that raises these, or JAX shows one of its own.
ELSEWHERE = {
    "jd.Batched": "write `jd.traits.Batched`",
    "jd.ops.nn.relu": "`print(jd.ops.nn)` lists",
    "jd.accelerate(lambda x: x if x[0] else 0)(w)": "<lambda> at newcomer.py:1",
    "jd.register_kernel": "write `my_op.register_kernel`",
    "jd.ops.NS.scael": "did you mean `NS::scale`?",
    "jd.ops.NS.other": "import the module or run the cell that defines it. There are: scale",
    'jd.define("NS::of_NS() -> ()")\njd.ops.of_NS': "the operator is `jd.ops.NS.of_NS`",
    'jd.ops["NS.scale"]': 'write "NS::scale"',
    "jd.numpy_kernel(np.sin)(x)": "Register it on an operator",
    "jax.jit(scale)(x, w, by=3.0)": "`static_argnames`",
    'jax.grad(jd.define("NS::f(Float<> x) -> Float<>"))(1.0)': "Use `register_vjp`",
    "cpu(jd.numpy_kernel(lambda x, w, by: np.int64(x)))\nprint(scale(x, w))": "with `.astype`",
    "cpu(jd.numpy_kernel(lambda x, w, by: None))\nprint(scale(x, w))": "take a parameter `out`",
    "cpu(jd.numpy_kernel(lambda x, w, by: x.sort()))\nprint(scale(x, w))": "work on a `.copy()`",
}
MISTAKES = DEFINING | KERNELS | CALLING | NUMBA | ELSEWHERE


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_error_says_what_to_do(ns, mistake):
    if mistake in NUMBA:
        pytest.importorskip("numba")
    scope = {"__name__": "newcomer", "jax": jax, "jnp": jnp, "np": np, "jd": jd}
    exec(SETUP.replace("NS", ns), scope)
    with pytest.raises(Exception) as caught:
        exec(compile(mistake.replace("NS", ns), "newcomer.py", "exec"), scope)
    said = "".join(traceback.format_exception_only(caught.value))
    assert MISTAKES[mistake].replace("NS", ns) in said
    files = [frame.filename for frame in traceback.extract_tb(caught.tb)[1:]]
    foreign = [file for file in files if file != "newcomer.py"]
    assert len(foreign) <= (mistake in ELSEWHERE)


def test_an_output_may_be_rebound_once_it_has_been_used(ns):
    @jd.op(f"{ns}::f(Float<*b> x) -> Float<*b>")
    @jd.numpy_kernel
    def f(x, out):
        out = out.reshape(-1)
        out += x.ravel() * 2

    assert f(jnp.ones((2, 1))).tolist() == [[2], [2]]


def test_our_frames_come_back_on_request(ns):
    jax.config.update("jax_traceback_filtering", "off")
    try:
        with pytest.raises(jd.SchemaError) as caught:
            jd.define(f"{ns}::f(")
    finally:
        jax.config.update("jax_traceback_filtering", "auto")
    assert caught.traceback[-1].path.name == "parser.py"
