"""`nn::nms` against a greedy loop written from torchvision's description of it."""

import importlib.util

import jax
import numpy as np
import pytest
from array_samples import precision
from vision_samples import assert_equal, assert_runs_per_shard, flushed, nn, pinned, strewn

import jdispatch as jd

needs_numba = pytest.mark.skipif(not importlib.util.find_spec("numba"), reason="needs Numba")
KERNELS = pytest.mark.parametrize("kernel", ["default", pytest.param("greedy", marks=needs_numba)])


def using(kernel, threshold, size):
    return pinned({nn.nms: kernel}, lambda boxes, scores: nn.nms(boxes, scores, threshold, size))


@np.errstate(all="ignore")
def greedy(boxes, scores, threshold, size):
    boxes, scores, kept = flushed(boxes), flushed(scores), []
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for i in sorted(
        range(len(scores)), key=lambda i: (0,) if np.isnan(scores[i]) else (1, -scores[i])
    ):
        sides = np.minimum(boxes[kept, 2:], boxes[i, 2:]) - np.maximum(
            boxes[kept, :2], boxes[i, :2]
        )
        shared = np.maximum(sides, 0).prod(1)
        if not ((shared / (areas[kept] + areas[i] - shared)).astype(float) > threshold).any():
            kept.append(i)
    return np.array([*kept, *[-1] * size][:size], np.int32)


def detections(rng, count, dtype="float32"):
    """Four images: integer boxes with tied scores, fractional ones, odd ones, and all alike."""
    corners = rng.integers(0, 30, (4, count, 2))
    boxes = np.concatenate([corners, corners + rng.integers(0, 15, corners.shape)], -1).astype(
        dtype
    )
    scores = strewn(rng, (4, count), dtype, 0.2)
    boxes[1], scores[1] = boxes[1] + rng.random((count, 4)), rng.random(count)
    boxes[2] = strewn(rng, (count, 4), dtype, 0.1)
    boxes[3] = 0, 0, 1, 1
    return boxes, scores


@pytest.mark.parametrize(
    ("kernel", "dtype", "calls"),
    [
        ("default", "float32", 2),
        pytest.param("greedy", "float32", 4, marks=needs_numba),
        pytest.param("greedy", "float64", 4, marks=needs_numba),
    ],
)
def test_kernels_agree_with_a_loop(kernel, dtype, calls):
    for count, threshold, size in [(200, 0.2, 200), (1, 0.5, 3), (17, 0, 17), (70, 1, 40)][:calls]:
        boxes, scores = detections(np.random.default_rng(count), count, dtype)
        with precision(dtype):
            actual = using(kernel, threshold, size)(boxes, scores)
        assert_equal(
            actual, np.stack([greedy(*image, threshold, size) for image in zip(boxes, scores)])
        )


@KERNELS
@pytest.mark.parametrize(("threshold", "width", "kept"), [(0.5, 5, [0, 1]), (0.1, 1, [0, -1])])
def test_only_an_overlap_above_the_threshold_suppresses(kernel, threshold, width, kept):
    # As in torchvision, 1/10 in float32 is above the double 0.1.
    boxes = np.float32([[[0, 0, 10, 1], [0, 0, width, 1]]] * 4)
    assert using(kernel, threshold, 2)(boxes, np.float32([[2, 1]] * 4)).tolist() == [kept] * 4


@pytest.mark.parametrize(
    ("shape", "size", "result"),
    [((0,), None, (0,)), ((0,), 2, (2,)), ((0, 3), None, (0, 3)), ((3,), 0, (0,))],
)
def test_empty(shape, size, result):
    actual = nn.nms(np.ones((*shape, 4)), np.ones(shape), 0.5, size)
    assert_equal(actual, np.full(result, -1, np.int32))


def test_half_precision_areas_do_not_overflow():
    boxes = np.array([[0, 0, 1000, 1000], [0, 0, 1000, 900]], np.float16)
    assert nn.nms(boxes, np.float16([1, 2]), 0.5).tolist() == [1, -1]


def test_gradients_flow_through_the_chosen_boxes():
    boxes = np.float32([[[0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 6, 6]]] * 2)
    total = jax.grad(lambda scores: scores[0, nn.nms(boxes, scores, 0.5, 2)[0]].sum())
    assert jax.jit(total)(np.float32([[1, 2, 3]] * 2))[0].tolist() == [0, 1, 1]


def test_shards_over_the_batch():
    images = detections(np.random.default_rng(0), 20)
    assert_runs_per_shard(lambda images: nn.nms(*images, 0.3, 5), images)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [((50,), "from 0 to 1"), ((np.nan,), "from 0 to 1"), ((0.5, -1), "`size`")],
)
def test_bad_arguments(arguments, text):
    with pytest.raises(jd.ArgumentError, match=text):
        nn.nms(np.ones((3, 4)), np.ones(3), *arguments)


def test_opcheck():
    boxes, scores = detections(np.random.default_rng(0), 20)
    jd.opcheck(nn.nms, (boxes[:2], np.nan_to_num(scores[:2], posinf=9, neginf=-9), 0.3, 8))
