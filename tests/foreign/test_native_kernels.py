"""C++ kernels and prebuilt handlers."""

import concurrent.futures
import ctypes
import shutil
import subprocess
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, normal

import jdispatch as jd
from jdispatch.foreign import xla_abi
from jdispatch.foreign.native import build as native_build

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
X = normal(3, 4)

HANDLERS = """
#include "xla/ffi/api/ffi.h"
namespace ffi = xla::ffi;
using In = ffi::Buffer<ffi::F32>;
using Out = ffi::Result<In>;

ffi::Error RunScale(In x, Out out, double by) {
  if (by == 0) return ffi::Error::InvalidArgument("`by` is zero");
  for (size_t i = 0; i < x.element_count(); ++i) out->typed_data()[i] = x.typed_data()[i] * by;
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    Scale, RunScale, ffi::Ffi::Bind().Arg<In>().Ret<In>().Attr<double>("by"));

ffi::Error RunEcho(ffi::RemainingArgs arrays, Out out, ffi::Dictionary all) {
  float* o = out->typed_data();
  *o++ = arrays.size();
  *o++ = all.get<int64_t>("count").value();
  *o++ = all.get<bool>("flag").value();
  *o++ = all.get<std::string_view>("mode").value() == "sum";
  *o++ = all.get<std::string_view>("dtype").value() == "int16";
  *o++ = all.get<ffi::Span<const int64_t>>("sizes").value()[1];
  *o++ = all.get<ffi::Span<const double>>("weights").value().size();
  *o++ = all.get<ffi::Span<const uint8_t>>("mask").value()[1];
  *o++ = all.contains("absent");
  *o++ = all.get<ffi::Span<const uint8_t>>("none").has_value();
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(Echo, RunEcho, ffi::Ffi::Bind().RemainingArgs().Ret<In>().Attrs());

ffi::Error RunBump(In, Out out) {
  out->typed_data()[0] += 1;
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(Bump, RunBump, ffi::Ffi::Bind().Arg<In>().Ret<In>());

extern "C" { int64_t digits = 0; }
ffi::Error RunAppend(int64_t digit) {
  digits = digits * 10 + digit;
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(Append, RunAppend, ffi::Ffi::Bind().Attr<int64_t>("digit"));
"""

# Against the C header alone, which compiles in a tenth of the time.
CONSTANT = """
#include "xla/ffi/api/c_api.h"
inline float& Value() { static float value = VALUE; return value; }
extern "C" XLA_FFI_Error* Constant(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) {
    auto& version = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata->api_version;
    version.major_version = XLA_FFI_API_MAJOR;
    version.minor_version = XLA_FFI_API_MINOR;
  } else {
    *(float*)((XLA_FFI_Buffer*)frame->rets.rets[0])->data = Value()++;
  }
  return nullptr;
}
"""


def operator(schema, kernel, **options):
    op = jd.define(schema, **options)
    op.register_kernel("cpu", name="mine")(kernel)
    return op


def constant(ns, kernel):
    return operator(f"{ns}::constant() -> Float32<>", kernel)


def build(source, path):
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-isystem", jax.ffi.include_dir()]
    path.unlink(missing_ok=True)
    subprocess.run([*command, "-xc++", "-", "-o", path], input=source, text=True, check=True)
    return path


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(HANDLERS, tmp_path_factory.mktemp("prebuilt") / "libhandlers.so")


def prebuilt(form, library, symbol):
    function = ctypes.CDLL(library)[symbol]
    capsule = jax.ffi.pycapsule(function)
    if form == "name":
        jax.devices()
        jax.ffi.register_ffi_target(f"prebuilt_{symbol}", capsule)
    targets = {"capsule": capsule, "function": function, "stages": {"execute": capsule}}
    target = targets.get(form, f"prebuilt_{symbol}")
    return jd.ffi_kernel(library, symbol) if form == "library" else jd.ffi_kernel(target)


FORMS = ["capsule", "function", "stages", "name", "library"]


@pytest.mark.parametrize("form", FORMS)
def test_a_prebuilt_handler_under_transformations(ns, library, form):
    schema = f"{ns}::scale(Float<*b> x, *, float by=3.0) -> Float<*b>"
    traits = [jd.traits.Elementwise]
    op = operator(schema, prebuilt(form, library, "Scale"), traits=traits)
    op.register_vjp(lambda cotangent, output, x, *, by: (op(cotangent, by=by),))

    def transformed(f):
        def loss(x):
            return jax.lax.scan(lambda c, row: (jnp.sin(jax.checkpoint(f)(c)) + row, c), x, X)[0]

        return jax.jit(jax.vmap(jax.hessian(lambda x: loss(x).sum())))(X)

    assert_close(transformed(op), transformed(lambda x: x * 3), 1e-4)
    mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    assert_close(jax.jit(op)(jax.device_put(X, jax.NamedSharding(mesh, jax.P(None, "a")))), X * 3)
    with pytest.raises(jax.errors.JaxRuntimeError, match="`by` is zero"):
        op(X, by=0.0).block_until_ready()


@pytest.mark.parametrize("form", ["library", "name"])
def test_a_handler_with_side_effects_sees_no_token(ns, library, form):
    kernel = prebuilt(form, library, "Append")
    op = operator(f"{ns}::append(int digit) -> ()", kernel, traits=[jd.traits.SideEffect])
    digits = ctypes.c_int64.in_dll(ctypes.CDLL(library), "digits")
    digits.value = 0
    jax.jit(lambda: [op(digit) for digit in (3, 1, 1, 2)])()
    jax.effects_barrier()
    assert digits.value == 3112


def test_attributes_come_by_name(ns, library):
    schema = (
        f"{ns}::echo(Tensor[] xs, Tensor? bias, Scalar alpha, int count, bool flag, str mode, "
        "ScalarType dtype, int[] sizes, float[] weights, bool[2] mask, int? absent, "
        "bool[] none=[]) -> Float32<10>"
    )
    op = operator(schema, jd.ffi_kernel(library, "Echo"))
    result = op([X, X], None, 2.0, 7, True, "sum", jnp.int16, [4, 5], [], [False, True], None)
    assert result.tolist() == [3, 7, 1, 1, 1, 5, 0, 1, 0, 1]


def test_a_written_argument_is_aliased(ns, library):
    op = operator(f"{ns}::bump_(Tensor(a!) x) -> ()", jd.ffi_kernel(library, "Bump"))
    ref = jax.new_ref(jnp.arange(3.0))
    op(ref)
    assert ref[...].tolist() == [1, 1, 2]


def test_opcheck_finds_an_output_left_unwritten(ns, library):
    op = operator(f"{ns}::f(Float<n> x) -> Float<n>", jd.ffi_kernel(library, "Bump"))
    op.register_kernel()(lambda x: jnp.zeros_like(x).at[0].set(1))
    with pytest.raises(jd.OpCheckError, match="nan"):
        jd.opcheck(op, (X[0],))


def test_a_handle_is_refused(ns, library):
    op = operator(f"{ns}::f(Any x) -> Float32<>", jd.ffi_kernel(library, "Bump"))
    with pytest.raises(jd.KernelNotFoundError, match="can't be given a `object` object"):
        op(object())


def test_a_rebuilt_library_is_loaded_anew(ns, tmp_path):
    op = jd.define(f"{ns}::constant() -> Float32<>")
    for value in ("10", "20"):
        path = build(CONSTANT.replace("Value", f"V{value}").replace("VALUE", value), tmp_path / "a")
        op.register_kernel("cpu")(jd.ffi_kernel(path, "Constant"))
        assert op() == int(value)


def test_edited_text_takes_effect_at_once(ns):
    op = jd.define(f"{ns}::constant() -> Float32<>")
    jitted = jax.jit(op)
    for value in (30, 40):
        op.register_kernel("cpu")(jd.cpp_kernel(CONSTANT.replace("VALUE", str(value)), "Constant"))
        assert jitted() == value


def test_a_file_its_headers_and_flags_all_count(ns, tmp_path):
    source, header = tmp_path / "my kernel.cc", tmp_path / "value.h"
    source.write_text('#include "value.h"\n' + CONSTANT)
    op = jd.define(f"{ns}::constant() -> Float32<>")
    for base, extra in [(100, 1), (200, 1), (200, 5)]:
        header.write_text(f"#define VALUE {base} + EXTRA\n")
        op.register_kernel("cpu")(
            jd.cpp_kernel(str(source), "Constant", flags=[f"-DEXTRA={extra}"])
        )
        assert op() == base + extra


def test_a_header_counts_however_the_compiler_finds_it(ns, tmp_path, monkeypatch):
    near, far = tmp_path / "a $ #1", tmp_path / "b"
    monkeypatch.setenv("CPATH", f"{near}:{far}")
    source = "#define NAME <value.h>\n#include NAME\n" + CONSTANT
    op = jd.define(f"{ns}::constant() -> Float32<>")
    for folder, value in [(far, 300), (near, 400), (near, 500)]:
        folder.mkdir(exist_ok=True)
        (folder / "value.h").write_text(f"#define VALUE {value}\n")
        kernel = jd.cpp_kernel(source, "Constant")
        op.register_kernel("cpu")(kernel)
        assert op() == value
        assert kernel.fingerprint() == jd.cpp_kernel(source, "Constant").fingerprint()


def test_a_static_library_counts(tmp_path):
    def digest(content):
        (tmp_path / "libmine.a").write_text(content)
        return jd.cpp_kernel("", "F", flags=["-L", tmp_path, "-lmine"]).fingerprint()

    assert digest("a") == digest("a") != digest("b")


def test_fast_math_leaves_the_denormals_of_the_process_alone():
    native_build.Source(native_build.CPP, "int f() { return 0; }", ("-ffast-math",)).library("test")
    assert (np.array([1e-40], np.float32) * 2).view(np.int32) > 0


def test_a_slow_compilation_says_what_it_is(ns, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("JDISPATCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("jdispatch.foreign.artifacts._PATIENCE_SECONDS", 0)
    assert constant(ns, jd.cpp_kernel(CONSTANT.replace("VALUE", "600"), "Constant"))() == 600
    assert f"compiling {ns}::constant: the C++ kernel `mine`" in capsys.readouterr().err


def test_no_stage_sees_the_token(ns):
    seen = {}

    def noting(stage):
        @xla_abi.Handler
        def handler(frame):
            if xla_abi.is_metadata_query(frame):
                return xla_abi.answer_metadata_query(frame)
            call = xla_abi.CallFrame.from_address(frame)
            seen[stage] = call.args.size, call.rets.size

        return handler

    kernel = jd.ffi_kernel({stage: noting(stage) for stage in ("prepare", "initialize", "execute")})
    op = operator(f"{ns}::f(Tensor x) -> ()", kernel, traits=[jd.traits.SideEffect])
    op(X)
    jax.effects_barrier()
    assert set(seen.values()) == {(1, 0)}


def test_builds_share_the_cache_and_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("JDISPATCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(native_build, "_building", threading.Semaphore(4))  # As in four processes.
    source = native_build.Source(native_build.CPP, 'extern "C" int f() { return 6; }', ())

    def in_a_new_process():
        native_build._libraries.clear()
        return source.library("test").f()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: source.library("test").f(), range(4))) == [6] * 4
    [entry] = (tmp_path / "native").iterdir()
    entry.write_bytes(entry.read_bytes()[:1000])
    assert in_a_new_process() == 6
    monkeypatch.setattr(native_build.Source, "_compile", None)
    assert in_a_new_process() == 6


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("int f() { return oops; }", r"(?s)`mine` does not compile:\nkernel\.cc.*oops"),
        ("int f() { return 0; }", "has no symbol `Constant`"),
        ("int g(); int f() { return g(); }", "can't be loaded: .*undefined symbol"),
    ],
)
def test_source_that_gives_no_handler(ns, source, text):
    op = constant(ns, jd.cpp_kernel(source, "Constant"))
    with pytest.raises(jd.RegistrationError, match=text):
        op()


def test_a_missing_compiler(ns, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler -w")
    op = constant(ns, jd.cpp_kernel("// never compiled", "Constant"))
    with pytest.raises(jd.RegistrationError, match=r"`no-such-compiler` was not found.*CXX"):
        op()


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: jd.cpp_kernel("missing.cc", "F"), "there is no C.. source file"),
        (lambda: jd.cpp_kernel(b"int", "F"), "text or a path"),
        (lambda: jd.cpp_kernel("int", "F", flags="-O1 -g"), "a list of options"),
        (lambda: jd.ffi_kernel("missing.so", "F"), "does not exist"),
        (lambda: jd.ffi_kernel(print), "takes a capsule"),
    ],
)
def test_bad_arguments(make, text):
    with pytest.raises(jd.RegistrationError, match=text):
        make()
