"""A short soak. `make soak-faults` runs long ones, of other workloads and on other nodes too."""

import pytest

from tests.soak.soaking import Setting, soak
from tests.soak.workloads import Ddp


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "seed", "faults"), [(Setting(Ddp, "ssh"), 2, 5)], ids=str)
def test_random_faults_change_no_weight_and_lose_no_line(setting, seed, faults, tmp_path):
    soak(setting, seed, faults, tmp_path)
