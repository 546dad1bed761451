"""PyTorch's own samples for the operators that we have."""

import dataclasses
import functools
import random
import warnings

import numpy as np
import torch

import jdispatch as jd

from .calls import Call, Recorder

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

DTYPES = {"float32": torch.float32, "int64": torch.int64, "bool": torch.bool}

# Entries of `op_db` that reach our operators under another name.
_OTHER_NAMES = {
    "T", "__getitem__", "__rpow__", "__rsub__", "bool", "cdist", "cross_entropy", "embedding_bag",
    "fft", "fftn", "float", "grid_sample", "hfft", "ifft2", "ihfft", "interpolate", "irfft",
    "irfftn", "item", "long", "pad", "pdist", "rfft", "rfftn", "to", "vector_norm",
    "cholesky", "det", "eigvalsh", "erfcx", "i0e", "i1", "i1e", "inv", "log_ndtr", "ndtri", "qr",
    "slogdet", "solve", "solve_triangular", "svdvals",
}  # fmt: skip
# Other operators under our names, and repeats. Circular padding only slices memory that it has
# yet to fill.
_NOT_OURS = (
    "masked.", "sparse.", "linalg.diagonal", "bmm.triton", "nn.functional.pad.circular",
    "special.polygamma", "polygamma.polygamma_n_1", "polygamma.polygamma_n_2",
    "polygamma.polygamma_n_3", "polygamma.polygamma_n_4",
    "cholesky.", "svd.", "qr.",
)  # fmt: skip


def _is_ours(info):
    name = info.name.rpartition(".")[2]
    known = name in _OTHER_NAMES or name in dir(jd.ops.aten)
    return known and not f"{info.full_name}.".startswith(_NOT_OURS)


INFOS = {info.full_name: info for info in op_db if _is_ours(info)}
GROUPS = [
    (name, dtype)
    for name, info in INFOS.items()
    for dtype in DTYPES
    if DTYPES[dtype] in info.supported_dtypes("cpu")
]


@dataclasses.dataclass(frozen=True)
class Sample:
    name: str
    dtype: str
    number: int

    def __str__(self):
        return f"{self.name}-{self.dtype}-{self.number}"

    def calls(self) -> list[Call]:
        """The calls that PyTorch makes to overloads that we have."""
        inputs = _inputs(self.name, self.dtype)[self.number]
        # Inference mode shows composite operators before PyTorch expands them.
        with warnings.catch_warnings(), torch.inference_mode(), Recorder() as recorder:
            warnings.simplefilter("ignore")
            INFOS[self.name].op(inputs.input, *inputs.args, **inputs.kwargs)
        # In inference mode PyTorch takes the twin that has no gradient.
        twins = [c for c in recorder.calls if c.name == "_embedding_bag_forward_only"]
        bag = torch.ops.aten._embedding_bag.default
        return recorder.calls + [dataclasses.replace(call, overload=bag) for call in twins]


@functools.cache
def _inputs(name, dtype):
    """As `sample_inputs`, which walks Python's stack for each sample and takes far longer."""
    info, found = INFOS[name], []
    with warnings.catch_warnings(action="ignore"):
        _seed()
        for sample in info.sample_inputs_func(info, "cpu", DTYPES[dtype], False):
            found.append(sample)
            _seed()
    return found


def _seed():
    for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
        seed(1234)


def samples(name, dtype, limit=None):
    """A group's samples, or a seeded choice of `limit` of them."""
    numbers = range(len(_inputs(name, dtype)))
    if limit is not None and limit < len(numbers):
        numbers = sorted(random.Random(f"{name} {dtype}").sample(numbers, limit))
    return [Sample(name, dtype, number) for number in numbers]
