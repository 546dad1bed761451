"""The tiled kernels as plain Python, where an access outside an array raises.

Each set of tile widths is tried, whatever this machine's registers are.
"""

import importlib
import sys

import numpy as np
import pytest
from vision_samples import assert_equal, by_taps, integers

import jdispatch as jd

ONES, PADDING, EDGES = (1, 1, 1), (0, 0, 1, 2, 1, 0), (0, 0, 1, 1, 1, 0)


@pytest.fixture(scope="module", params=[32, 64], ids=["AVX2", "AVX-512"])
def module(request):
    """Imports fresh copies of the kernels' modules, made for registers of that many bytes."""
    assert jd.ops.nn.conv
    prefix = "jdispatch_kernels.nn."
    before = dict(sys.modules)

    def is_kernel(name):
        return name.startswith(prefix) and any(x in name for x in (".cpu", ".tile", ".products"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jdispatch.simd.register_bytes", lambda: request.param)
        for name in filter(is_kernel, before):
            patch.delitem(sys.modules, name)
        yield lambda name: importlib.import_module(prefix + name)
        for name in list(filter(is_kernel, sys.modules)):
            del sys.modules[name]


def run(kernel, *arguments, shape):
    out = np.zeros(shape, np.float32)
    for task in range(2):
        kernel(task, 2, *arguments, out)
    return out


@pytest.mark.parametrize(
    ("method", "depth", "filters", "width"),
    [
        ("dense", 2, 101, 4), ("lanewise", 1, 7, 20), ("strips of 3", 1, 17, 10),
        ("planes", 1, 1, 20), ("winograd", 17, 5, 4),
    ],
)  # fmt: skip
def test_convolution_and_its_weight_gradient(module, method, depth, filters, width):
    rng, groups = np.random.default_rng(0), filters if depth == 1 else 1
    x = integers(rng, (1, 1, 2, width, depth * groups))
    w, bias = integers(rng, (1, 2, 3, depth, filters)), integers(rng, filters)
    grad = integers(rng, (1, 1, 3, width - 1, filters))
    y, _, dw = map(np.float32, by_taps(grad, x, w, ONES, EDGES, ONES, groups, ONES))
    settings = ONES, EDGES, ONES, ONES, groups, False
    forward = module("convolution.cpu").conv3d(method)
    assert_equal(run(forward, x, w, bias, *settings, False, shape=y.shape), y + bias)
    if method == "winograd":
        backward = module("convolution.cpu_winograd_weights").weight_gradient(False)
    elif method in ("dense", "lanewise"):
        backward = module("convolution.cpu_weights").weight_gradient(depth == 1, False)
    else:
        return
    assert_equal(run(backward, grad, x, (1, 2, 3), *settings, shape=w.shape), dw)


@pytest.mark.parametrize("channels", [1, 16, 19])
def test_pooling_and_its_gradient(module, channels):
    rng, settings = np.random.default_rng(0), ((1, 3, 2), (1, 1, 2), PADDING, ONES)
    x = integers(rng, (1, 1, 3, 7, channels))
    with jd.use_kernel(jd.ops.nn.max_pool3d, "default"):
        y = np.asarray(jd.ops.nn.max_pool3d(x, *settings))
    with jd.use_kernel(jd.ops.nn.max_pool3d_backward, "default"):
        dx = jd.ops.nn.max_pool3d_backward(y, x, *settings)
    kernels = module("pooling.cpu")
    assert_equal(run(kernels.forward, x, *settings, shape=y.shape), y)
    assert_equal(run(kernels.backward, y, x, *settings, False, shape=x.shape), dx)
