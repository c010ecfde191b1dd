import pytest
from hypothesis import given
from hypothesis import strategies as st

from clustersession.agent.lines import MAX_LINE_BYTES, Lines


def through(*pieces):
    lines = Lines()
    return b"".join(map(lines.feed, pieces)) + lines.finish()


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        (b"a\r\nb\n\nc", b"a\nb\n\nc\n"),
        (b"\r10%\r20%\r30%\ndone\n", b"30%\ndone\n"),
        (b"10%\r20%\r", b"20%\n"),
        (b"\router\n\rinner\x1b[A\router again\n", b"outer again\n"),
        (b"\xff\xfe\n", b"\xff\xfe\n"),
    ],
)
def test_lines_are_as_a_terminal_leaves_them(written, kept):
    assert through(written) == kept


@given(st.lists(st.text("ab\r\n", max_size=6).map(str.encode)))
def test_it_does_not_matter_how_the_bytes_arrive(pieces):
    assert through(*pieces) == through(b"".join(pieces))


def test_an_endless_line_is_cut_and_nothing_is_lost():
    kept = through(*[b"x" * (MAX_LINE_BYTES // 2)] * 5)
    assert [len(line) for line in kept.split()] == [MAX_LINE_BYTES] * 2 + [MAX_LINE_BYTES // 2]
