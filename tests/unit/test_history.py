import contextlib
import json
import re
from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from clustersession.client.literals import required_words
from clustersession.client.logs import lines_of
from clustersession.history import logfiles, reader, search, thinning
from clustersession.history import writer as writing
from clustersession.history.thinning import Limit
from clustersession.history.word_filter import WordFilter
from clustersession.history.writer import Writer
from clustersession.model.metrics import Load
from clustersession.model.orders import Label
from clustersession.model.records import Chunk, Report, Sample
from clustersession.model.snapshot import TimelineEvent
from clustersession.protocol import frames
from clustersession.protocol.requests import ReadLogs, ReadTable


@pytest.fixture
def writer(tmp_path):
    with contextlib.closing(Writer(tmp_path)) as made:
        yield made


def add(writer, text, job=1, rank=0):
    writer.add_lines(Chunk(0, 0.0, Label(job, 1, rank), "node-0", "stdout", text))


def pages(writer, query):
    while True:
        yield (page := reader.answer(writer.folder, writer.database, query))
        if not page.more:
            return
        query = replace(query, cursor=page.cursor)


def read(writer, **filters):
    return [chunk for page in pages(writer, ReadLogs(**filters)) for chunk in page.chunks]


def table(writer, *query):
    found = pages(writer, ReadTable(*query))
    return [dict(zip(page.columns, row, strict=True)) for page in found for row in page.rows]


def test_lines_that_were_not_committed_are_not_doubled(tmp_path):
    writer = Writer(tmp_path)
    add(writer, b"one\n")
    writer.commit()
    add(writer, b"two\n")
    writer.database.close()
    writer = Writer(tmp_path)
    add(writer, b"two\n")
    assert [chunk.lines for chunk in read(writer)] == [b"one\n", b"two\n"]
    assert logfiles.segment_path(tmp_path, 0).read_bytes() == b"one\ntwo\n"


def test_the_cap_drops_the_oldest_lines_and_says_so(writer, monkeypatch):
    monkeypatch.setattr(logfiles, "SEGMENT_BYTES", 2 * (3 + logfiles.ROW_BYTES))
    monkeypatch.setattr(logfiles, "SEGMENTS", 2)
    for number in range(10, 20):
        add(writer, b"%d\n" % number, job=1 if number < 18 else 2)
    writer.commit()
    notice, *kept = read(writer)
    assert (notice.stream, b"dropped" in notice.lines) == ("notice", True)
    assert [int(chunk.lines) for chunk in kept] == [16, 17, 18, 19]
    assert read(writer, backwards=True) == [*kept[::-1], notice]
    assert read(writer, job=2) == kept[2:]
    assert read(writer, cursor=notice.id) == kept
    assert len(list((writer.folder / "logs").iterdir())) == 2
    assert [event["kind"] for event in table(writer, "events")] == ["history_thinned"]


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("grep", ["", "77", "(?i)LINE 1.5$", r"line 3\b|line 40", "none", "xff"])
def test_a_search_finds_the_same_however_it_is_paged(writer, monkeypatch, grep, backwards):
    monkeypatch.setattr(logfiles, "SEGMENT_BYTES", 2000)
    monkeypatch.setattr(search, "WINDOW_CHUNKS", 7)
    monkeypatch.setattr(search, "WINDOW_BYTES", 100)
    monkeypatch.setattr(search, "PAGE_WINDOWS", 2)
    for number in range(300):
        text = b"line %d\n" % number * (number % 5) + b"\xff\n" * (number == 100) + b"end\n"
        add(writer, text, job=1 + number // 200, rank=number % 3)
    pattern, everything = re.compile(grep), list(lines_of(read(writer)))
    assert len(everything) == 901
    chunks = read(writer, job=1, ranks=(0, 1), words=required_words(pattern), backwards=backwards)
    found = list(lines_of(chunks[::-1] if backwards else chunks, pattern))
    assert found == [x for x in everything if x.job == 1 and x.rank < 2 and pattern.search(x.text)]


def test_a_search_sends_few_lines_and_looks_through_a_bounded_stretch(writer):
    for number in range(50_000):
        add(writer, b"step %d: loss %s\n" % (number, b"nan" if number == 777 else b"0.5"))
    found = list(pages(writer, ReadLogs(words=required_words(re.compile(r"step \d+: .*nan")))))
    assert [chunk.lines for page in found for chunk in page.chunks] == [b"step 777: loss nan\n"]
    assert len(found) > 2


PIECES = ["a", "b", "K", "s", "é", ".", "|", "(", ")", "(?i:", "(?!", "?", "*", "+", "{0}", "xff"]
PIECES += ["[a|(]", "[^]]", "\\.", "\\(", "\\w", "\\x61", "{", "{,2}", "(?#(", "(?x:", " "]


@given(
    st.lists(st.sampled_from(PIECES), max_size=7).map("".join),
    st.lists(st.sampled_from([*"abABkéÉ\u212a\u017f\n", "\udcff"]), max_size=20).map("".join),
    st.sampled_from([0, re.IGNORECASE]),
)
@example("s", "\u017f", re.IGNORECASE)
@example("(?i:a)b", "Ab", 0)
@example("b.a|ab?k", "a\nak\nbba", 0)
@example("ab+?k|\\x61b{0}", "a\nabbk", 0)
@example("a(b|k)*[(|]b", "a|b", 0)
@example("a.*b", "a\nb\nba\nab", 0)
def test_the_word_filter_loses_no_line_that_matches(source, text, flags):
    with contextlib.suppress(re.error):
        pattern, data = re.compile(source, flags), text.encode(errors="surrogateescape") + b"\n"
        if (words := required_words(pattern)) and (word_filter := WordFilter(words)).can_filter(
            data
        ):
            filtered = b"".join(data[start:end] for start, end in word_filter.lines(data))
            shown = (
                each.decode(errors="backslashreplace").split("\n") for each in (data, filtered)
            )
            everything, passed = (list(filter(pattern.search, lines)) for lines in shown)
            assert passed == everything


@pytest.mark.parametrize(
    ("source", "groups"),
    [
        ("loss is nan", [["loss is nan"]]),
        (re.escape("model.pt (1)"), [["model.pt (1)"]]),
        (r"rank \d+ step (7|8):", [["rank "], [" step "], [":"]]),
        ("(?i)out of memory|tracebacks?", [["out of memory", "traceback"]]),
    ],
)
def test_the_plain_text_of_usual_searches_is_found(source, groups):
    assert list(map(list, required_words(re.compile(source)).groups)) == groups


def test_old_load_samples_are_thinned_evenly(writer, monkeypatch):
    monkeypatch.setitem(thinning.LIMITS, "metrics", Limit(1000, 200))
    for second in range(5000):
        writer.add_samples("node-0", [Sample(second, Label(1, 1, r), Load()) for r in range(4)])
    rows = table(writer, "metrics")
    assert 900 <= len(rows) <= 1000
    times = [row["time"] for row in rows if row["rank"] == 3]
    assert {*range(0, 5000, 32), *range(4950, 5000)} <= set(times)
    assert next(pages(writer, ReadTable("metrics"))).thinned
    assert [event["kind"] for event in table(writer, "events")] == ["history_thinned"]


def test_thinning_spares_rare_reports_and_other_jobs(writer, monkeypatch):
    monkeypatch.setitem(thinning.LIMITS, "reports", Limit(1000, 200))
    writer.add_reports(1, [Report(0, 1, step, 0, 1, {"loss": 1}) for step in range(100)])
    for step in range(10_000):
        names = ["loss", *["accuracy"] * (step % 333 == 1)]
        writer.add_reports(2, [Report(step, 1, step, 0, 1, {name: 1}) for name in names])
    rows = table(writer, "reports", 2, 0)
    steps = {"loss": [], "accuracy": []}
    for row in rows:
        steps[next(iter(json.loads(row["reported"])))].append(row["step"])
    assert len(rows) <= 1000
    assert steps["accuracy"] == list(range(1, 10_000, 333))
    assert {*range(0, 10_000, 16), *range(9900, 10_000)} <= set(steps["loss"])
    assert len(table(writer, "reports", 1)) == 100
    assert not next(pages(writer, ReadTable("reports", 1))).thinned


def test_only_the_newest_events_and_commands_are_kept(writer, monkeypatch):
    monkeypatch.setattr(writing, "MOST_EVENTS", 10)
    monkeypatch.setattr(writing, "MOST_COMMANDS", 10)
    for number in range(15):
        writer.add_event(TimelineEvent(number, "kind", None, ""))
        writer.save_answer(str(number), number)
    kinds = [event["kind"] for event in table(writer, "events")]
    assert (len(kinds), kinds.count("history_thinned")) == (10, 1)
    assert (writer.answer_to("4"), writer.answer_to("5")) == (None, 5)


def test_what_a_full_database_refused_is_not_lost(writer):
    writer.commit()
    add(writer, b"before\n")
    writer.save_state(state := {0: frames.pack({"nodes": 1})})
    writer.database.execute("PRAGMA max_page_count = 1")  # no more than it has
    with pytest.raises(writing.StorageError):
        writer.add_event(TimelineEvent(0, "kind", None, "x" * 100_000))
    add(writer, b"during\n")
    add(writer, b"during\n")
    writer.commit()
    writer.journal.look_for_room()
    add(writer, b"after\n")
    assert [chunk.stream for chunk in read(writer)] == ["stdout", "notice", "stdout"]
    assert (writer.state(), writer.missing) == (state, {"line": 2})
