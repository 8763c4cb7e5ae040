"""The first seeds of the random walk. `python -m tests.fuzz.walk` runs more."""

import pytest

from tests.fuzz.walk import walk, walk_on_ranks


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in (*range(3, 40), 113))]
)
def test_detours_change_no_bit(seed):
    walk(seed)


@pytest.mark.ranks
@pytest.mark.parametrize("seed", range(12))
def test_detours_change_no_bit_on_ranks_and_a_run_resumes_on_others(seed):
    walk_on_ranks(seed)
