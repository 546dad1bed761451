import pathlib
import re
import subprocess
import sys

import pytest

SOURCE = """
import jdispatch as jd

@jd.op
def bare(x: float, *, by: int = 2) -> float:
    return x * by

@jd.op("typed::named", traits=[jd.traits.Elementwise])
def named(x: float) -> tuple[float, str]:
    return x, ""

@named.register_kernel("cpu")
def fast(x: float) -> tuple[float, str]:
    return x, ""

good: float = bare(1.0, by=3) + named(1.0)[0] + fast(1.0)[0]
bare(1.0, 3)  # refused
bare(1.0, by="3")  # refused
bad: float = named(1.0)[1]  # refused
fast()  # refused
bare.register_kernel(plaftorm="cpu")  # refused
jd.explain(bare, 1.0).cals  # refused
"""


def test_a_type_checker_sees_the_decorated_functions_signature(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(SOURCE)
    root = pathlib.Path(__file__).parents[2]
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nmypy_path = {root}\nfollow_imports = silent\n")
    # Without the other packages, it has only our own annotations to read.
    command = [sys.executable, "-m", "mypy", "--no-site-packages", "user.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    refused = {int(line) for line in re.findall(r"^user.py:(\d+): error", done.stdout, re.M)}
    lines = enumerate(SOURCE.splitlines(), 1)
    expected = {number for number, line in lines if line.endswith("refused")}
    assert refused == expected, done.stdout + done.stderr
