"""Assertions that many test files share."""

import os
import subprocess
import sys
import textwrap

import jax
import numpy as np


def assert_within(actual, exact, tolerance=2e-5, scale=None):
    """NaN and infinities in the same places, and each other element within its own tolerance.

    That is `tolerance * (abs(exact) + scale)`. `scale` is the size of the terms that an element
    is the sum of: one array for all leaves, or a tree like `exact`. It defaults to the leaf's
    median size, so that a few large elements excuse no error in the others.
    """
    leaves = jax.tree.leaves(exact)
    scales = jax.tree.leaves(scale) or [None]
    scales = scales * len(leaves) if len(scales) == 1 else scales
    for ours, theirs, floor in zip(jax.tree.leaves(actual), leaves, scales, strict=True):
        assert np.shape(ours) == np.shape(theirs)
        wide = complex if np.iscomplexobj(ours) or np.iscomplexobj(theirs) else float
        ours, theirs = np.asarray(ours).astype(wide), np.asarray(theirs).astype(wide)
        finite = np.isfinite(theirs)
        np.testing.assert_array_equal(ours[~finite], theirs[~finite])
        ours, theirs = ours[finite], theirs[finite]
        if floor is None:
            floor = np.median(np.abs(theirs[theirs != 0])) if theirs.any() else 0
        else:
            floor = np.broadcast_to(np.asarray(floor, float), finite.shape)[finite]
        error, allowed = np.abs(ours - theirs), tolerance * (np.abs(theirs) + floor)
        wrong = ~(error <= allowed)
        assert not wrong.any(), (
            f"{wrong.sum()} of {finite.size} elements are off, first at "
            f"{np.argwhere(finite)[wrong][0]}: {ours[wrong][0]} is not within "
            f"{allowed[wrong][0]:.2g} of {theirs[wrong][0]}"
        )


def assert_close(actual, expected, tolerance=1e-5, scale=None):
    """As `assert_within`, with the same structure and dtypes too."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert ours.dtype == theirs.dtype
    assert_within(actual, expected, tolerance, scale)


def in_float64(fn, *args):
    """What the JAX function `fn` gives when its floating-point arguments are float64."""

    def widen(x):
        return np.asarray(x, float) if jax.numpy.issubdtype(x.dtype, jax.numpy.floating) else x

    with jax.enable_x64():
        return jax.device_get(jax.jit(fn)(*jax.tree.map(widen, args)))


def normal(*shape, seed=0):
    return jax.numpy.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def run_python(source, *arguments, cwd=None, **environment):
    """Runs `source` in a new process and returns what it prints."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment, timeout=900
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
