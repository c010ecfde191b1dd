"""A short soak. `make soak` runs long ones, on local and Slurm nodes too."""

import pytest

from tests.soak.soaking import soak


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "seed", "faults"), [("ssh", 2, 5)])
def test_random_faults_change_no_weight_and_lose_no_line(kind, seed, faults):
    soak(kind, seed, faults)
