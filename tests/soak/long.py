"""`make soak-faults`: FAULTS seeded faults, in parts of PART_FAULTS each.

A part that has passed at this commit is noted in .soak, and is not run again. SEED chooses another
run. A seed that fails goes into tests/cluster/test_soak.py.
"""

import os
from pathlib import Path
from statistics import median

import pytest

from tests.cluster.bed import output
from tests.cluster.conftest import tidy_bed, unshared  # noqa: F401
from tests.soak.soaking import Setting, soak
from tests.soak.workloads import Cell, Ddp, Fsdp, Trainer, TwoJobs

SETTINGS = (
    Setting(Ddp, "ssh", unshared=True),
    Setting(Fsdp, "local"),
    Setting(Trainer, "local"),
    Setting(Cell, "local"),
    Setting(TwoJobs, "local"),
    Setting(Ddp, "local", fills_disk=True),
    Setting(Ddp, "slurm"),
    Setting(Fsdp, "ssh", unshared=True),
    Setting(Cell, "ssh", unshared=True),
    Setting(TwoJobs, "ssh"),
    Setting(Ddp, "ssh", unshared=True),
    Setting(Fsdp, "local"),
    # Faults take the least time in these.
    *[Setting(Ddp, "local"), Setting(TwoJobs, "local")] * 3,
    Setting(Ddp, "ssh"),
    Setting(Ddp, "slurm"),
)
FAULTS, PART_FAULTS = (
    int(os.environ.get("FAULTS", "10000")),
    int(os.environ.get("PART_FAULTS", "250")),
)
MORE_MEGABYTES, MORE_DESCRIPTORS = 10, 10
ROOT = Path(__file__).parents[2]


def setting_of(part):
    return SETTINGS[part % len(SETTINGS)]


@pytest.mark.timeout(0)
@pytest.mark.parametrize(
    "part", range(-(-FAULTS // PART_FAULTS)), ids=lambda n: f"{n}-{setting_of(n)}"
)
def test_many_faults(part, tmp_path, request):
    seed, setting = f"{os.environ.get('SEED', '0')}-{part}", setting_of(part)
    version = output("git", "-C", ROOT, "describe", "--always", "--dirty").strip()
    passed = ROOT / ".soak" / version / f"{seed}-{setting}-{PART_FAULTS}"
    if passed.exists():
        pytest.skip("it has passed at this commit")
    if setting.unshared:
        request.getfixturevalue("unshared")
    sizes = soak(setting, seed, PART_FAULTS, tmp_path)
    for name in sizes[0] if len(sizes) >= 6 else ():
        for column, most in enumerate((MORE_MEGABYTES, MORE_DESCRIPTORS)):
            early, late = (
                median(s[name][column] for s in some) for some in (sizes[:3], sizes[-3:])
            )
            print(f"{name}: {early:.0f} to {late:.0f} {('MB', 'descriptors')[column]}")
            assert late - early <= most
    if not version.endswith("-dirty"):
        request.node.passed_file = passed


@pytest.fixture(autouse=True)
def _tidy(request, tmp_path, monkeypatch):
    """A part has passed only once nothing is found left of it."""
    with tidy_bed(tmp_path, monkeypatch):
        yield
    if passed := getattr(request.node, "passed_file", None):
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()
