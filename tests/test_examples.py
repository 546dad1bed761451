"""The examples that no other test runs."""

import pathlib
import re

import numpy as np
import pytest
import scipy.special
from forking import run_script

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


def run(name, *arguments, status=0):
    done = run_script(EXAMPLES / name, *arguments, status=status)
    return done.stderr if status else done.stdout


def losses(printed):
    return [float(loss) for loss in re.findall(r"loss (\S+)", printed)]


def test_the_quickstart_learns_on_its_numba_kernels():
    printed = run("quickstart.py")
    assert losses(printed)[0] > 4 and losses(printed)[-1] < 2.2
    assert printed.count("ran the kernel `numba`") == 2
    assert "ms with the decorator alone" in printed


@pytest.mark.parametrize(("text", "complaint"), [(None, "No such file"), ("short", "has 5 bytes")])
def test_the_quickstart_refuses_a_bad_file(tmp_path, text, complaint):
    if text:
        (tmp_path / "text").write_text(text)
    assert complaint in run("quickstart.py", tmp_path / "text", status=2)


def test_the_scipy_gradient():
    slopes, spec = run("scipy_gradient.py").split("]")
    expected = -scipy.special.j1(np.linspace(0.5, 4, 8))
    np.testing.assert_allclose(np.array(slopes[1:].split(), float), expected, rtol=1e-5)
    assert "data" in spec


def test_the_transformer_learns():
    first, *_, last = losses(run("train_transformer.py"))
    assert last < first / 4


def test_the_jaxpr_pass_removes_calls():
    before, after = run("jaxpr_pass.py").split("operator calls on")[1:]
    assert "running_sum" in before and "running_sum" not in after and "unit" in after
