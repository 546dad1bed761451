"""A package of someone else's ships a namespace, and `python -m jdispatch` finds it."""

import os
import re
import shutil
import subprocess
import sys

import jax
import pytest
from checks import run_python

import jdispatch as jd
from jdispatch.__main__ import main

PROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"

[project]
name = "acme-operators"
version = "1.0"

[project.entry-points."jdispatch.namespaces"]
acme = "acme_operators"
faulty = "acme_missing"

[tool.setuptools]
py-modules = ["acme_operators"]
"""
MODULE = '''
import jdispatch as jd

@jd.op("acme::cube(Tensor x) -> Tensor", traits=[jd.traits.Elementwise])
def cube(x):
    """The third power."""
    return x**3

jd.ops.acme.cube.register_kernel("cpu", name="host")(jd.numpy_kernel(lambda x: x**3))
'''


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder into which the package has been built and installed."""
    pytest.importorskip("pip")
    project, site = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("site")
    (project / "pyproject.toml").write_text(PROJECT)
    (project / "acme_operators.py").write_text(MODULE)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", site, project]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return site


def test_the_namespace_loads_at_its_first_use(site):
    source = """
        import sys
        import jax, jdispatch as jd

        print("acme" in jd.ops)
        sys.path.append(sys.argv[1])  # As if it were installed while a notebook runs.
        print("acme" in jd.ops, "acme_missing" in sys.modules)
        print(jax.grad(jd.ops.acme.cube)(2.0), jd.explain(jd.ops.acme.cube, 2.0).calls[0].kernel)
        try:
            jd.ops.faulty
        except ModuleNotFoundError as error:
            print(*error.__notes__)
    """
    assert run_python(source, site).splitlines() == [
        "False",
        "True False",
        "12.0 host",
        "while loading the namespace `faulty` from acme_missing",
    ]


def test_eight_threads_touch_it_at_once(site):
    source = """
        import concurrent.futures, sys
        import jdispatch as jd

        print("acme" in dir(jd.ops), "acme_operators" in sys.modules)
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            print(*set(pool.map(lambda _: jd.ops.acme.cube.kernels, range(8))))
    """
    assert run_python(source, PYTHONPATH=str(site)) == "True False\n('default', 'host')\n"


def test_the_command_shows_its_operator(site):
    command = [sys.executable, "-m", "jdispatch", "show", "acme::cube"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    shown = subprocess.check_output(command, env=environment, text=True, timeout=900)
    assert shown.startswith("acme::cube(Tensor x) -> Tensor\n")
    assert re.search(r"host +cpu +numpy +always +acme_operators.py:9\n", shown)
    assert shown.endswith("traits: Elementwise\n  The third power.\n")


def test_listing(capsys, tmp_path, monkeypatch, ns):
    (tmp_path / f"{ns}.py").write_text(MODULE.replace("acme", ns))
    monkeypatch.syspath_prepend(tmp_path)
    main(["list", "--import", ns, ns, "array"])
    ours, shipped = capsys.readouterr().out.split("\n\n")
    assert ours.endswith(f"cube      default, host  {ns}::cube(Tensor x) -> Tensor")
    assert shipped.startswith("namespace array\n") and "\n  sort " in shipped


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("show array::srot", "did you mean `array::sort`"),
        ("show array.sort", 'write "array::sort"'),
        ("list aray", "did you mean `array`"),
        ("list --import nowhere", "No module named 'nowhere'"),
    ],
)
def test_a_wrong_name(arguments, complaint):
    with pytest.raises(SystemExit, match=complaint):
        main(arguments.split())


@pytest.mark.parametrize("has_compiler", [False, True])
def test_what_works_here(capsys, monkeypatch, has_compiler):
    pytest.importorskip("numba")
    if not has_compiler:
        monkeypatch.setenv("CXX", "no-such-compiler")
    elif not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    main([])
    rows = {name: rest for name, *rest in map(str.split, capsys.readouterr().out.splitlines())}
    assert rows["jaxlib"] == [jax.lib.__version__] and rows["cpu:0"] == ["cpu"]
    assert rows["jax"] == rows["compiled"] == rows["numpy"] == rows["numba"] == ["yes"]
    assert rows["cpp"] == ["yes"] if has_compiler else "`no-such-compiler`" in rows["cpp"]


def test_two_libraries_that_extend_one_operator_keep_their_own_kernels(ns):
    op = jd.op(f"{ns}::f(Tensor x) -> Tensor")(lambda x: x)
    with jd.Library(ns, "IMPL") as first:
        first.impl("f", lambda x: x * 2, "cpu")
        with jd.Library(ns, "IMPL") as second:
            second.impl("f", lambda x: x * 3, "tpu")
            second.impl("f", lambda x: x * 4, "cpu")
            assert op(1) == 4
        assert op(1) == 2
