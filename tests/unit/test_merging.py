import math

from hypothesis import given
from hypothesis import strategies as st

from clustersession.client.logs import Line
from clustersession.client.merging import HOLD_SECONDS, Merger


def lines(rank, *texts):
    return [Line(0.0, 0, 1, "node-0", rank, "stdout", text) for text in texts]


def taken(merger, now, unfinished=()):
    return [(merged.ranks, merged.line.text) for merged in merger.take(2, now, unfinished)]


def test_a_line_waits_for_the_other_ranks_but_not_for_long():
    merger = Merger()
    merger.add(lines(0, "both", "own"), now=0)
    assert taken(merger, 0) == []
    merger.add(lines(1, "both"), now=0)
    assert taken(merger, 0) == [([0, 1], "both")]
    assert taken(merger, HOLD_SECONDS) == [([0], "own")]


def test_a_finished_bar_waits_for_the_slowest_rank():
    merger = Merger()
    merger.add(lines(0, "fit: 100%|##| 9/9 [00:01<00:00,  9.10it/s, loss=1]"), now=0)
    assert taken(merger, 99, lines(1, "fit:  50%|# | 4/8 [00:04<00:04,  1.00s/it]")) == []
    merger.add(lines(1, "fit: 100%|##| 8/8 [00:08<00:00,  1.00s/it, loss=2]"), now=99)
    assert [ranks for ranks, _ in taken(merger, 99)] == [[0, 1]]


@given(st.lists(st.lists(st.sampled_from("abcd")), min_size=2, max_size=2))
def test_each_rank_has_its_own_lines_in_its_own_order(outputs):
    merger = Merger()
    for rank, texts in enumerate(outputs):
        merger.add(lines(rank, *texts), now=0)
    merged = taken(merger, math.inf)
    assert [[text for ranks, text in merged if rank in ranks] for rank in (0, 1)] == outputs
