"""Assertions that many test files share."""

import os
import subprocess
import sys
import textwrap

import jax
import numpy as np


def assert_close(actual, expected, tolerance=1e-5):
    """Same structure, shapes and dtypes, and values within `tolerance` of the largest one."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = np.asarray(ours).astype(complex), np.asarray(theirs).astype(complex)
        scale = np.abs(theirs).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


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
