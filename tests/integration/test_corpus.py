"""The corpus of failing and healthy programs, as real processes on one warm session."""

import subprocess

import pytest

from tests.corpus import samples
from tests.integration.helpers import PATIENCE

ALARMS = {"hang", "straggler", "not_finite", "separate_copies", "memory_rising", "rank_failed"}
SHORT_HANG_SECONDS = 6  # `make soak` waits as long as a user would


def check_healthy(session, sample):
    job = sample.start(session)
    job.wait(3 * PATIENCE)
    events = session.events()
    assert job.why() is None
    assert list(events[(events.job == job.id) & events.kind.isin(ALARMS)].message) == []


@pytest.mark.parametrize("sample", samples("failing", "held_out"), ids=str)
def test_a_failing_program_has_its_rank_and_cause(trio, sample):
    may_mount = ["unshare", "--mount", "true"]
    if sample.needs == "mount" and subprocess.run(may_mount, check=False).returncode:
        pytest.skip("needs the right to mount")
    timeout = SHORT_HANG_SECONDS if "hang" in sample.kind else None
    sample.check(sample.diagnose(trio, hang_timeout=timeout))


@pytest.mark.parametrize("sample", samples("healthy"), ids=str)
def test_a_healthy_program_raises_no_alarm(trio, sample):
    check_healthy(trio, sample)
