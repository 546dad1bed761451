"""Tables, help, completion and tracebacks, as a front end gets them."""

import re
from xml.etree import ElementTree

import pytest

DEFINE = '''
@jd.op("NS::scale(Float<*b n> x, *, float by=2.0) -> Float<*b n>", traits=[jd.traits.Batched])
def scale(x, *, by):
    """Multiplies each row."""
    return x * by

@scale.register_kernel("cpu", name="host", when=lambda x, *, by: x.size > 2)
@jd.numpy_kernel
def _(x, *, by):
    return x * by

@scale.register_vjp
def _(grad, output, x, *, by):
    return (grad * by,)

x = jnp.arange(6.0).reshape(2, 3)
'''
MARKUP = "<script>alert(1)</script> & <b>"


def tables(outputs):
    """The rows of the HTML table, which the terminal's must equal, and all the page's text."""
    page = ElementTree.fromstring(outputs.shown["text/html"])
    assert {tag.tag for tag in page.iter()} <= {"div", "table", "thead", "tbody", "tr", "th", "td"}
    rows = [[cell.text or "" for cell in row] for row in page.iter("tr")]
    _, header, rule, *lines = outputs.shown["text/plain"].splitlines()
    starts = [dashes.start() for dashes in re.finditer("-+", rule)]
    spans = list(zip(starts, [*starts[1:], None]))
    assert [[line[a:b].strip() for a, b in spans] for line in [header, *lines][: len(rows)]] == rows
    return rows, "\n".join(page.itertext())


@pytest.fixture
def notebook(notebook):
    notebook.run(DEFINE)
    return notebook


@pytest.mark.parametrize("name", ["scale", "jd.ops.NS.scale"])
def test_an_operator(notebook, name):
    cell = f"In[{notebook.count}]"
    rows, text = tables(notebook.run(name))
    assert rows[1:] == [
        ["host", "cpu", "numpy", "if its `when` agrees", f"{cell}:6"],
        ["default", "any", "jax", "last", f"{cell}:1"],
    ]
    for part in ("::scale(Float<*b n> x,", "rules: VJP rule", "traits: Batched", "Multiplies"):
        assert part in text


def test_an_operator_in_a_list_takes_one_line(notebook):
    assert re.fullmatch(r"\[<operator .*>\]", notebook.run("[scale]").shown["text/plain"])


def test_a_namespace_and_a_set_of_overloads(notebook):
    notebook.run('jd.op("NS::scale.int(int x) -> int", composite=True)(lambda x: x)')
    prefix = f"{notebook.ns}::scale"
    for name in ("jd.ops.NS", "jd.ops.NS.scale"):
        assert tables(notebook.run(name))[0][1:] == [
            ["scale", "default, host", f"{prefix}(Float<*b n> x, *, float by=2.0) -> Float<*b n>"],
            ["scale.int", "composite", f"{prefix}.int(int x) -> int"],
        ]


def test_the_reports(notebook):
    call = f"{notebook.ns}::scale(float32[2,3], 2.0)"
    rows, _ = tables(notebook.run("jd.explain(scale, x)"))
    assert (rows[1][0], rows[1][4], rows[2][4]) == (call, "host", "not default")
    rows, _ = tables(notebook.run("jd.opcheck(scale, (x,))"))
    assert ["kernel `host`", "passed", ""] in rows
    rows, _ = tables(notebook.attempt("jd.autotune(scale, x)"))
    assert rows[1][0] == call
    assert {row[1].removeprefix("not ") for row in rows[1:]} == {"default", "host"}


def test_names_and_docstrings_stay_text(notebook):
    notebook.run(f"""
        @jd.op("NS::odd(Tensor x, str tag='{MARKUP}') -> Tensor")
        def odd(x, tag):
            "{MARKUP}"
            return x

        odd.register_kernel("cpu", name="{MARKUP}")(lambda x, tag: x)
    """)
    for cell in ("jd.ops.NS", "jd.explain(odd, x)", "jd.opcheck(odd, (1,))", "jd.autotune(odd, x)"):
        assert MARKUP in tables(notebook.attempt(cell))[1]
    assert tables(notebook.run("odd"))[1].count(MARKUP) == 3
    notebook.run(r'odd.register_kernel(name="a\x1b[2J\nb")(lambda x, tag: x)')
    assert "\n  a\\x1b[2J b " in notebook.run("print(odd)").stdout


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("jd.opc", "opcheck"),
        ("jd.ops.", "array"),
        ("jd.ops.NS.", "scale"),
        ("jd.ops.NS.scale.register_k", "register_kernel"),
        ("scale(x, b", "by="),
        ("jd.ops.NS.scale(x, b", "by="),
    ],
)
def test_completion(notebook, typed, offered):
    assert offered in notebook.complete(typed)


@pytest.mark.parametrize("name", ["scale", "jd.ops.NS.scale"])
def test_help_has_the_real_signature_and_docstring(notebook, name):
    signature = "(x: 'Float<*b n>', *, by: 'float' = 2.0) -> 'Float<*b n>'"
    assert notebook.run(f"print(inspect.signature({name}))").stdout == f"{signature}\n"
    page = notebook.run(f"{name}?").stdout
    assert page.startswith("Signature:") and "by: 'float' = 2.0" in page
    assert "Multiplies each row." in page.partition("Docstring:")[2]
    assert "def scale(x, *, by):" in notebook.run(f"{name}??").stdout
    page = notebook.run(f"help({name})").stdout
    assert "(Float<*b n> x, *, float by=2.0)" in page and "Multiplies each row." in page


@pytest.mark.parametrize(
    ("cell", "error"),
    [
        ("scale(x, 3.0)", "ArgumentError"),
        ("jax.jit(lambda x: scale(x[0, 0]))(x)", "ShapeError"),
        ("jd.ops.NS.scael", "NotRegisteredError"),
        ('jd.define("NS::f(Tensor x)")', "SchemaError"),
        ("scale.register_vjp(lambda x: x)", "RegistrationError"),
        ('jax.jit(jd.define("NS::f(Float<> x) -> Float<>"))(1.0)', "KernelNotFoundError"),
        ('jax.grad(jd.define("NS::f(Float<> x) -> Float<>"))(1.0)', "DerivativeError"),
        ('jd.op("NS::f(Tensor x) -> Tensor")(lambda x: x + missing)(x)', "NameError"),
        ("jd.explain(lambda x: scale(x) + missing, x)", "NameError"),
    ],
)
def test_a_traceback_has_only_the_users_lines(notebook, cell, error):
    _, header, *lines = notebook.attempt(cell).traceback.splitlines()
    frames = [line for line in lines if line.startswith(("Cell In[", "File "))]
    assert header.startswith(error) and len(lines) < 12
    assert frames and all(frame.startswith("Cell In[") for frame in frames)
