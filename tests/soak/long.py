"""`make soak`. FAULTS and SEED choose another run; a seed that fails goes into test_soak.py."""

import os
from statistics import median

import pytest

from tests.cluster.conftest import _tidy  # noqa: F401
from tests.soak.soaking import soak

KINDS = ("local", "ssh", "slurm")
MORE_MEGABYTES, MORE_DESCRIPTORS = 10, 10


@pytest.mark.timeout(0)
@pytest.mark.parametrize("kind", KINDS)
def test_many_faults(kind):
    count = -(-int(os.environ.get("FAULTS", "500")) // len(KINDS))
    sizes = soak(kind, f"{kind}-{os.environ.get('SEED', '0')}", count)
    for name in sizes[0]:
        for column, most in enumerate((MORE_MEGABYTES, MORE_DESCRIPTORS)):
            early, late = (
                median(s[name][column] for s in part) for part in (sizes[:3], sizes[-3:])
            )
            print(f"{name}: {early:.0f} to {late:.0f} {('MB', 'descriptors')[column]}")
            assert late - early <= most
