import pytest

from clustersession.agent import spool as spooling
from clustersession.agent.spool import Spool
from clustersession.model.orders import Label
from clustersession.model.records import Blob, Output, Reports
from clustersession.protocol import frames
from clustersession.protocol.agent import Batch


def fill(spool, numbers):
    for number in numbers:
        spool.add(Output(0.0, 1, Label(1, 1, 0), "stdout", b"%d\n" % number))
        spool.close_batch()


def records(spool, after=0):
    batches = (frames.unpack(Batch, spool.frame_after(n)) for n in range(after, spool.last))
    return [record for batch in batches for record in batch.records]


@pytest.fixture
def spool(tmp_path, monkeypatch):
    limits = {"MEMORY_BYTES": 1000, "DISK_BYTES": 30_000, "FILE_BYTES": 2000, "SPARE_BYTES": 0}
    for name, value in limits.items():
        monkeypatch.setattr(spooling, name, value)
    made = Spool(tmp_path, lambda: None)
    yield made
    made.forget_through(made.last)
    assert not made._ends


def test_a_flood_that_is_stored_late_loses_nothing_however_long_it_lasts(spool):
    fill(spool, range(50))
    for stored in range(0, 1000, 50):
        fill(spool, range(stored + 50, stored + 100))
        waiting = [int(record.lines) for record in records(spool, stored)]
        assert waiting == list(range(stored, stored + 100))
        spool.forget_through(stored + 50)


def test_a_gap_is_marked_and_results_are_never_dropped(spool):
    fill(spool, range(300))
    spool.add(Reports(Label(1, 1, 0), b"{}\n" * 200))
    spool.close_batch()
    spool.add(Blob("result-1", 0, 1, b"x"))
    spool.close_batch()
    *kept, notice, blob = records(spool)
    assert notice.lines.endswith(b": %d lines, 200 reports.]\n" % (300 - len(kept)))
    assert blob.data == b"x"


def test_the_last_of_the_disk_is_left_to_the_ranks(spool, monkeypatch):
    monkeypatch.setattr(spooling, "SPARE_BYTES", 1 << 60)
    fill(spool, range(50))
    assert records(spool)[-1].stream == "notice"
