import re

import pytest

from tests.notebooks import run_all


def test_first_steps():
    text, pictures = run_all("1-first-steps")
    assert "[0-2] One of 3 ranks, on cpu." in text
    assert text.count("training: 100%") == 1
    assert re.search(r"\[2\] 9\d\.\d% of the unseen", text)
    assert "On rank 1:" in text
    assert "[0-2] (tensor(300)," in text
    assert pictures == 1


@pytest.mark.slow
def test_kill_and_rescale():
    text, pictures = run_all("2-kill-and-rescale")
    assert "s after node-0 was killed" in text
    assert "No weight differs by more than" in text
    assert "would lack" not in text
    assert pictures == 1


@pytest.mark.slow
def test_compare_and_profile():
    text, _ = run_all("6-compare-and-profile")
    assert re.search(r"The best is lr=0.05, with 9\d% right", text)
    assert "self_ms" in text
    assert "Conv2d(1, 16" in text


@pytest.mark.slow
def test_tune_under_failures():
    text, _ = run_all("4-tune-under-failures")
    assert "node-1 was killed by chaos" in text
    assert "3 of 3 trials finished; the best rate is 1.0" in text
