"""Settings for every test: four CPU devices, a private cache, seeded property tests."""

import itertools
import os
import tempfile

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
_cache = tempfile.TemporaryDirectory(prefix="jdispatch-tests-")
os.environ.setdefault("JDISPATCH_CACHE_DIR", _cache.name)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)  # fmt: skip
hypothesis.settings.load_profile("seeded")

_numbers = itertools.count()


@pytest.fixture
def ns():
    """A namespace that no other test uses."""
    return f"test{next(_numbers)}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


def pytest_unconfigure():
    _cache.cleanup()
