"""`make soak`: the corpus's slow programs, and its hangs with no `hang_timeout` to hurry them."""

import pytest

from tests.corpus import samples
from tests.integration.conftest import _in_a_fresh_folder, _warm_session, home, trio  # noqa: F401
from tests.integration.test_corpus import check_healthy

FAILING = samples("failing", "held_out", needs=("", "soak"))


@pytest.mark.parametrize("sample", [s for s in FAILING if s.needs or "hang" in s.kind], ids=str)
def test_a_failing_program_has_its_rank_and_cause(trio, sample):  # noqa: F811
    sample.check(sample.diagnose(trio))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("sample", samples("healthy", needs=("soak",)), ids=str)
def test_a_healthy_program_raises_no_alarm(trio, sample):  # noqa: F811
    check_healthy(trio, sample)
