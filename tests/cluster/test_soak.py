"""Short soaks. `make soak` runs the long one."""

import pytest

from tests.soak.soaking import soak


@pytest.mark.parametrize(
    ("kind", "seed", "faults"), [("local", 1, 8), ("ssh", 2, 5), ("slurm", 3, 5)]
)
def test_random_faults_change_no_weight_and_lose_no_line(kind, seed, faults):
    soak(kind, seed, faults)
