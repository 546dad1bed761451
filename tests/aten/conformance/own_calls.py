"""Calls to the overloads, and the cases, that PyTorch's samples do not reach."""

import torch

from .calls import Call

aten = torch.ops.aten
_generator = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=_generator)


def call(overload, *args, **kwargs):
    return Call(overload, args, kwargs)


_X, _IMAGE = normal(3, 4), normal(2, 4, 5, 6)
_INTS = torch.tensor([[-7, -1, 0], [2, 5, 9]])
_MASK = torch.tensor([[True, False, True, False], [False] * 4, [True] * 4])
_STATISTICS = normal(4), normal(4).abs()
_AFFINE = normal(4), normal(4)
_HEADS = normal(2, 4, 3, 8), normal(2, 2, 4, 8), normal(2, 2, 4, 5)
_WORDS = torch.tensor([[1, 3, 1], [0, 2, 1]])


def _with_numbers():
    for name in ["add", "sub", "rsub", "mul", "div", "floor_divide", "fmod", "remainder"]:
        yield call(getattr(aten, name).Scalar, _INTS, -2.5)
    for name in ["eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_xor"]:
        yield call(getattr(aten, name).Scalar, _INTS, 2)
    for mode in (None, "floor", "trunc"):
        yield call(aten.div.Scalar_mode, _INTS, -2, rounding_mode=mode)
    for exponent in (0, 2, 3.0, -1, 0.5, -0.5, 1.7):
        yield call(aten.pow.Tensor_Scalar, _X, exponent)
    yield call(aten.pow.Tensor_Scalar, _INTS.sign(), 65)
    yield call(aten.pow.Tensor_Tensor, _INTS, torch.tensor([-3, -1, 64]))
    yield call(aten.pow.Scalar, 2, _X)
    yield call(aten.add.Scalar, _X, 2, 0.5)
    yield call(aten.clamp.default, _INTS, -0.5, 3)
    yield call(aten.fill.Scalar, _INTS, 2.7)
    yield call(aten.searchsorted.Scalar, _INTS[1], 5, right=True)
    yield call(aten.addmm.default, torch.full((3, 3), torch.nan), _X, _X.T, beta=0)


def _backward_passes():
    for rank, weight in ((1, normal(6)), (2, None)):
        shape = _IMAGE.shape[-rank:]
        _, mean, rstd = aten.native_layer_norm(_IMAGE, shape, weight, weight, 1e-5)
        mask = [True, weight is not None, weight is not None]
        arguments = normal(2, 4, 5, 6), _IMAGE, shape, mean, rstd, weight, weight, mask
        yield call(aten.native_layer_norm_backward.default, *arguments)
    _, mean, rstd = aten.native_group_norm(_IMAGE, *_AFFINE, 2, 4, 30, 2, 1e-5)
    arguments = normal(2, 4, 5, 6), _IMAGE, mean, rstd, _AFFINE[0], 2, 4, 30, 2, [True] * 3
    yield call(aten.native_group_norm_backward.default, *arguments)
    arguments = _IMAGE, normal(6, 2, 2, 3), [6], [2, 1], [0, 1], [1, 1], False, [0, 0], 2
    yield call(aten.convolution_backward.default, normal(2, 6, 2, 6), *arguments, [True] * 3)
    window = [2, 3], [2, 2], [1, 1], True, False, None
    yield call(aten.avg_pool2d_backward.default, normal(2, 4, 3, 4), _IMAGE, *window)
    yield call(aten._adaptive_avg_pool2d_backward.default, normal(2, 4, 3, 4), _IMAGE)
    yield call(aten.embedding_dense_backward.default, normal(2, 3, 4), _WORDS, 5, 2, True)


def _layers():
    for training in (False, True):
        arguments = _IMAGE, *_AFFINE, *_STATISTICS, training, 0.3, 1e-5
        yield call(aten._native_batch_norm_legit_functional.default, *arguments)
    yield call(aten._native_batch_norm_legit_no_training.default, *arguments[:5], 0.3, 1e-5)
    yield call(aten.col2im.default, normal(2, 12, 12), [5, 6], [2, 3], [2, 1], [1, 0], [2, 1])
    yield call(aten.col2im.default, normal(4, 4), [3, 3], [2, 2], [1, 1], [0, 0], [1, 1])
    yield call(
        aten.conv2d.default, _IMAGE, normal(8, 1, 3, 2), normal(8), [2, 1], [1, 0], [1, 2], 4
    )
    yield call(
        aten.cross_entropy_loss.default,
        _X,
        torch.tensor([3, -100, 0]),
        _AFFINE[0].abs(),
        1,
        -100,
        0.2,
    )
    yield call(aten.cross_entropy_loss.default, _X, _X.softmax(1).flip(0), None, 2, -100, 0.2)
    attention = aten.scaled_dot_product_attention.default
    for mask in (_MASK, torch.where(_MASK, _X, -torch.inf)):  # The second query sees no key.
        yield call(attention, *_HEADS, mask, enable_gqa=True, scale=0.3)
    yield call(attention, _HEADS[0], _HEADS[1][0, :1], _HEADS[2][:1, :1], is_causal=True)
    yield call(attention, _X, _X, _X)
    plateau = torch.tensor([[[1.0, 1, 0, torch.nan], [1, 1, torch.nan, 2]]])
    yield call(aten.max_pool2d.default, plateau, [2, 2], [1, 1])
    yield call(aten.max_pool2d_with_indices.default, plateau, [2, 2], [1, 1], [1, 1])
    yield call(aten.upsample_bilinear2d.vec, _IMAGE, None, False, [1.1, 2.3])
    yield call(aten.upsample_nearest2d.vec, _IMAGE, None, [1.1, 2.0])


def _others():
    yield call(aten.alias.default, _X)
    yield call(aten.detach.default, _INTS)
    yield call(aten.numpy_T.default, _IMAGE)
    yield call(aten.copy.default, _X, _INTS[0, :, None])
    yield call(aten.atan2.out, _X, _X[0], out=torch.zeros(3, 4, dtype=torch.float64))
    yield call(aten.split.sizes, _X, [1, 0, 3], -1)
    yield call(aten.index.Tensor, _IMAGE, [None, _WORDS, None, torch.tensor(-1)])
    yield call(aten.index_put.default, normal(2, 3, 4), [None, _MASK], torch.tensor(2.0), True)
    yield call(aten.index_put.default, _X, [_MASK], normal(6))
    yield call(aten.native_dropout.default, _X, 0.5, True)
    yield call(aten.rand.default, [2, 3])
    yield call(aten.rand_like.default, _X)
    yield call(aten.bernoulli.p, _INTS, 0.5)
    yield call(aten.uniform.default, _X, -1.0, 2.0)
    yield call(aten.normal_functional.default, _X, 1.0, 2.0)
    yield call(aten.view_as_real.default, torch.complex(_X, _X.flip(0)))
    yield call(aten.exponential.default, _X, 2.0)
    yield call(aten.randint.default, 5, [2])
    yield call(aten.randint.low, -1, 5, [2])
    yield call(aten.randperm.default, 5)
    yield call(aten.topk.default, torch.tensor([1, -torch.nan, torch.inf, -2]), 3, 0, False)
    yield call(aten.topk.default, torch.tensor([1, -torch.nan, torch.inf, -2]), 2)
    for name in ("var", "std"):
        yield call(getattr(aten, name).default, _X, False)
        yield call(getattr(aten, name).dim, _X, [1], True, True)
    for overload in (aten.dim.default, aten.sym_numel.default, aten.sym_storage_offset.default):
        yield call(overload, _IMAGE)
    yield call(aten.sym_size.int, _IMAGE, -1)
    yield call(aten.sym_stride.int, _IMAGE, 1)
    yield call(aten.sym_is_contiguous.default, _IMAGE)
    yield call(aten.sym_is_contiguous.default, _IMAGE, torch.channels_last)
    yield call(aten.sym_is_contiguous.default, normal(2, 1, 3, 4), torch.channels_last)


def _scientific():
    edges = torch.tensor([-2.5, 0.25, 6, 40])
    for name in ("digamma", "lgamma", "special_erfcx"):
        yield call(getattr(aten, name).default, edges)
    yield call(aten.polygamma.default, 1, edges)
    gaps = torch.tensor([[2, 5, 5, torch.nan, 7, 1], [3, 1, 1, 4, 0, 9]])
    for name in ("cummax", "cummin"):
        yield call(getattr(aten, name).default, gaps, 1)
    yield call(aten.nanmedian.default, gaps)
    yield call(aten.median.dim, gaps.cumsum(0), 1)
    yield call(aten._safe_softmax.default, _X.masked_fill(_MASK, -torch.inf), 1)
    yield call(aten.linalg_inv.default, normal(2, 0, 0))
    yield call(aten.conv_transpose2d.input, _IMAGE, normal(4, 3, 2, 3), None, [2, 3])
    counts = torch.tensor([1, 40, 64])
    for side in ("left", "right"):
        yield call(getattr(aten, f"__{side[0]}shift__").Tensor, _INTS, counts)
        yield call(getattr(aten, f"__{side[0]}shift__").Scalar, _INTS, 2)
        yield call(getattr(aten, f"bitwise_{side}_shift").Tensor_Scalar, _INTS, 2)
    for overload in (aten._upsample_bilinear2d_aa.vec, aten._upsample_bicubic2d_aa.vec):
        yield call(overload, normal(1, 2, 11, 6), None, False, [0.3, 1.7])
        yield call(overload, normal(1, 2, 11, 6), [4, 6], True, None)
    # A vector's sign is open, and that of a vector of one element is not.
    yield call(aten.linalg_eigh.default, normal(2, 1, 1))
    yield call(aten.linalg_svd.default, torch.tensor([[-2.0]]))


OWN_CALLS = [*_scientific(), *_with_numbers(), *_backward_passes(), *_layers(), *_others()]
