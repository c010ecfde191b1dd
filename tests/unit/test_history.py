from clustersession.history import logfiles, reader
from clustersession.history.writer import Writer
from clustersession.model.orders import Label
from clustersession.model.records import Chunk
from clustersession.wire.requests import ReadLogs


def add(writer, text):
    writer.add_lines(Chunk(0, 0.0, Label(1, 1, 0), "node-0", "stdout", text))


def read(writer):
    return reader.answer(writer.folder, writer.database, ReadLogs()).chunks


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


def test_the_cap_drops_the_oldest_lines_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(logfiles, "SEGMENT_BYTES", 6)
    monkeypatch.setattr(logfiles, "SEGMENTS", 2)
    writer = Writer(tmp_path)
    for number in range(10, 20):
        add(writer, b"%d\n" % number)
    notice, *kept = read(writer)
    assert (notice.stream, b"dropped" in notice.lines) == ("notice", True)
    assert [int(chunk.lines) for chunk in kept] == [16, 17, 18, 19]
    assert len(list((tmp_path / "logs").iterdir())) == 2
