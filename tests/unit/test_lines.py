import pytest
from hypothesis import given
from hypothesis import strategies as st

from clustersession.agent.lines import MAX_LINE_BYTES, PREVIEW_BYTES, Lines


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
        (
            b"a\n[W1231 03:49:21.381484468 socket.cpp:207] [c10d] The hostname of the client "
            b"socket cannot be retrieved. err=-3\n"
            b"[W1231 03:49:22.1 socket.cpp:9] [c10d] timed out\n",
            b"a\n[W1231 03:49:22.1 socket.cpp:9] [c10d] timed out\n",
        ),
    ],
)
def test_lines_are_as_a_terminal_leaves_them(written, kept):
    assert through(written) == kept


@given(st.lists(st.text("ab\r\n", max_size=6).map(str.encode)))
def test_it_does_not_matter_how_the_bytes_arrive(pieces):
    assert through(*pieces) == through(b"".join(pieces))


@pytest.mark.parametrize("piece", [4096, MAX_LINE_BYTES, 10 * MAX_LINE_BYTES])
@pytest.mark.parametrize("ending", [b"", b"\nnext\n", b"\r\nnext\n"])
def test_a_long_line_is_cut_and_says_so(piece, ending):
    data = b"first\n" + b"x" * (3 * MAX_LINE_BYTES) + ending
    kept = through(*(data[start : start + piece] for start in range(0, len(data), piece)))
    first, long, *rest = kept.splitlines()
    assert (first, rest, long.count(b"x")) == (b"first", ending.split(), MAX_LINE_BYTES)
    assert b"[%d more bytes were dropped" % (2 * MAX_LINE_BYTES) in long


def test_a_long_line_can_be_redrawn_and_is_shown_in_brief():
    lines = Lines()
    lines.feed(b"x" * 2 * MAX_LINE_BYTES)
    assert len(lines.unfinished) < 2 * PREVIEW_BYTES
    assert lines.feed(b"\r") + lines.feed(b"short\n") == b"short\n"


def test_a_run_of_one_control_character_does_not_hang_the_agent():
    assert through(b"\r" * MAX_LINE_BYTES + b"a") == b"a\n"
    assert through(b"\n" * 900_000 + b"a\rb") == b"\n" * 900_000 + b"b\n"
