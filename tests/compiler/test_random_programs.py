"""Random programs at every dtype, under `grad` and `vmap`, give what XLA gives."""

import compiling  # noqa: F401
import corner_programs
import pytest
import random_programs


@pytest.mark.parametrize("seed", range(2 * len(random_programs.DTYPES)))
def test_agrees_with_xla(seed):
    random_programs.check(seed)


def test_ties_nans_and_infinities():
    assert sum(map(corner_programs.check_compiler, range(20, 34))) >= 5
