"""The notebooks in `examples/` run from top to bottom, and show what their text says."""

import pathlib

import pytest

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


def run(name, folder):
    """Every output, in order."""
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(EXAMPLES / name, as_version=4)
    nbclient.execute(notebook, cwd=str(folder), timeout=900, startup_timeout=900)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not [output for output in outputs if "Warning" in output.get("text", "")]
    return outputs


def text_of(outputs):
    return "\n".join(output.get("text") or output.data["text/plain"] for output in outputs)


def test_the_tour(jupyter_home):
    text = text_of(run("tour.ipynb", jupyter_home))
    for part in ("needs n = 8", "its `when` says no", "the kernels agree: True", ": 8 passed\n"):
        assert part in text


def test_making_it_fast(jupyter_home):
    pytest.importorskip("numba")
    pytest.importorskip("matplotlib")
    outputs = run("make_it_fast.ipynb", jupyter_home)
    failure, _, rest = text_of(outputs).partition("elements differ")
    assert "failed its checks:\n  kernel `counting`" in failure
    assert ": 8 passed\n" in rest and "\nTrue\n" in rest
    assert (
        "operator calls timed" in rest and rest.count("fast::rolling_median(float32[4,1500]") == 3
    )
    assert "image/png" in outputs[-1].data


def test_accelerating_diffrax(jupyter_home):
    for library in ("numba", "matplotlib", "diffrax"):
        pytest.importorskip(library)
    outputs = run("accelerate_diffrax.ipynb", jupyter_home)
    text = text_of(outputs)
    for part in ("would replace:", "by compiled code", "the results agree: True"):
        assert part in text
    assert "image/png" in outputs[-1].data
