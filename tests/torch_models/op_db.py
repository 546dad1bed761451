"""Exports samples of PyTorch's `op_db`, converts them, and compares values and gradients.

Run it as `python -m tests.torch_models.op_db`.
"""

import argparse
import collections
import contextlib
import gc
import io
import json
import logging
import random
import re
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from jdispatch.torch import from_exported
from jdispatch.torch.nodes import draws, is_inexact, tensors_of
from jdispatch_kernels.aten import random_key

AGREEING = {"native", "fallback"}
QUICK_COMPILE = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
# Only the shapes and dtypes of their results are fixed; those of the last two, up to signs.
OPEN_VALUES = re.compile(r"empty|resize_|linalg\.eigh$|linalg\.svd$")


class Call(torch.nn.Module):
    """One sample, with its tensors as the inputs."""

    def __init__(self, info, sample):
        super().__init__()
        self.op = info.op
        self.leaves, self.tree = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def tensors(self):
        return tuple(x.detach().contiguous().clone() for x in self.leaves if torch.is_tensor(x))

    def forward(self, *tensors):
        supply = (x.clone() for x in tensors)
        args, kwargs = self.tree.unflatten(
            [next(supply) if torch.is_tensor(x) else x for x in self.leaves]
        )
        return [y for y in pytree.tree_leaves(self.op(*args, **kwargs)) if torch.is_tensor(y)]


def exported(model):
    """The program, unless PyTorch can't export the sample with static shapes and dense tensors."""
    try:
        model(*model.tensors())  # A few need the storage around a view, which a copy lacks.
        with contextlib.redirect_stderr(io.StringIO()):
            program = torch.export.export(model, model.tensors())
    except Exception:
        return None
    is_sparse = any(x.layout != torch.strided for x in tensors_of(*program.graph.nodes))
    return None if program.range_constraints or is_sparse else program


def in_pytorch(model, moving):
    """The results, cotangents for some of them, and the gradients if there are any."""
    tensors = [x.requires_grad_(i in moving) for i, x in enumerate(model.tensors())]
    try:
        results = model(*tensors)
        cotangents = {i: torch.randn_like(y) for i, y in enumerate(results) if y.requires_grad}
        gradients = torch.autograd.grad(
            [results[i] for i in cotangents],
            [tensors[i] for i in moving],
            list(cotangents.values()),
            materialize_grads=True,
        )
    except (RuntimeError, ValueError):
        return model(*model.tensors()), {}, []
    return results, cotangents, gradients


def numbers(tensor):
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def compare(name, model, program):
    """Raises unless the conversion agrees. Returns whether it has calls that PyTorch runs."""
    apply, params = from_exported(program)
    is_open = OPEN_VALUES.search(name) or any(map(draws, program.graph.nodes))
    # PyTorch's samples for gradients say which of the tensors have one.
    given = [x for x in model.leaves if torch.is_tensor(x)]
    moving = [i for i, x in enumerate(given) if x.requires_grad and not is_open]
    results, cotangents, gradients = in_pytorch(model, moving)

    def run(arrays, cotangents):
        def outputs(*variables):
            with random_key(jax.random.key(0)):
                found = apply(
                    params, *(dict(enumerate(arrays)) | dict(zip(moving, variables))).values()
                )
            return {i: found[i] for i in cotangents}, found

        if not cotangents:
            return outputs()[1], ()
        _, pull, found = jax.vjp(outputs, *(arrays[i] for i in moving), has_aux=True)
        return found, pull(
            jax.tree.map(
                lambda c, y: c.astype(y.dtype), cotangents, {i: found[i] for i in cotangents}
            )
        )

    # The two libraries' complex gradients are each other's conjugates.
    arguments = (
        list(map(numbers, model.tensors())),
        {i: numbers(c.conj()) for i, c in cotangents.items()},
    )
    with jax.enable_x64(needs_64_bits := any(y.dtype == torch.uint64 for y in results)):
        traced = jax.jit(run).trace(*arguments)
        found, pulled = traced.lower().compile(QUICK_COMPILE)(*arguments)
    for ours, theirs in zip(
        [*found, *pulled], [*results, *(g.conj() for g in gradients)], strict=True
    ):
        expected = numbers(theirs)
        assert ours.shape == expected.shape, f"shape {ours.shape}, not {expected.shape}"
        ours = np.asarray(ours)
        if theirs.dtype != torch.bfloat16 and not needs_64_bits:
            assert ours.dtype == jax.dtypes.canonicalize_dtype(expected.dtype), ours.dtype
        if not is_open and not is_inexact(theirs):
            np.testing.assert_array_equal(ours, expected)
        elif not is_open:
            finite = np.abs(expected[np.isfinite(expected)])
            floor = 1e-5 + 1e-4 * (np.median(finite) if finite.size else 0)
            np.testing.assert_allclose(ours.astype(expected.dtype), expected, 1e-4, floor)
    return "torch::" in str(traced.jaxpr)


def outcomes(info, limit):
    """For each of a seeded choice of samples that export: native, fallback, or what went wrong."""
    supported = info.supported_dtypes("cpu")
    dtype = next((d for d in (torch.float32, torch.int64, torch.complex64) if d in supported), None)
    if dtype is None:
        return
    torch.manual_seed(0)
    differentiable = info.supports_autograd and dtype != torch.int64
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=differentiable))
    for sample in random.Random(info.full_name).sample(samples, min(limit, len(samples))):
        model = Call(info, sample)
        if any(torch.is_tensor(x) and x.layout != torch.strided for x in model.leaves):
            continue
        if program := exported(model):
            try:
                yield "fallback" if compare(info.full_name, model, program) else "native"
            except Exception as error:  # Whatever goes wrong counts against this sample alone.
                lines = [line for line in str(error).splitlines() if line.strip()]
                yield f"{type(error).__name__}: {' '.join(lines)[:300]}"


def report(record):
    """Prints the table, and returns whether 99% of the samples agree."""
    entries = [set(found) for found in record.values() if found]
    samples = collections.Counter(outcome for found in record.values() for outcome in found)
    agreeing = [found for found in entries if found <= AGREEING]
    native = agreeing.count({"native"})
    rows = {
        "Entries": (len(entries), native, len(agreeing) - native),
        "Samples": (samples.total(), samples["native"], samples["fallback"]),
    }
    print("\n| | Exported | Agree, in JAX | Agree, with a fallback | Differ |")
    print("|---" + "|---:" * 4 + "|")
    for name, (total, *good) in rows.items():
        print(f"| {name} |", " | ".join(f"{n:,}" for n in (total, *good, total - sum(good))), "|")
    return sum(rows["Samples"][1:]) >= 0.99 * samples.total()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only entries that match it")
    parser.add_argument("--limit", type=int, default=3, help="samples for each entry")
    parser.add_argument(
        "--record",
        type=Path,
        help="a file that keeps the outcomes, so that the next run skips the entries that agreed",
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    gc.freeze()  # Each export collects garbage, which would walk all of `op_db`.
    record = {}
    if options.record and options.record.exists():
        record = dict(map(json.loads, options.record.read_text().splitlines()))
    entries = [info for info in op_db if re.search(options.pattern, info.full_name)]
    for count, info in enumerate(entries):
        name = info.full_name
        if name in record and set(record[name]) <= AGREEING:
            continue
        record[name] = list(outcomes(info, options.limit))
        for outcome in set(record[name]) - AGREEING:
            print(f"{name}: {outcome}", flush=True)
        if options.record:
            with options.record.open("a") as file:
                print(json.dumps([name, record[name]]), file=file)
        if count % 50 == 0:
            jax.clear_caches()
    return 0 if report(record) else 1


if __name__ == "__main__":
    sys.exit(main())
