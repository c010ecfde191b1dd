from clustersession.agent import spool as spooling
from clustersession.agent.spool import Spool
from clustersession.model.orders import Label
from clustersession.model.records import Output, Parcel
from clustersession.wire import frames
from clustersession.wire.link import Batch


def fill(spool, numbers):
    for number in numbers:
        spool.add(Output(0.0, 1, Label(1, 1, 0), "stdout", b"%d\n" % number))
        spool.seal()


def records(spool, after=0):
    batches = (frames.unpack(Batch, spool.frame_after(n)) for n in range(after, spool.last))
    return [record for batch in batches for record in batch.records]


def test_what_does_not_fit_in_memory_waits_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(spooling, "MEMORY_BYTES", 1000)
    spool = Spool(tmp_path / "spool", lambda: None)
    fill(spool, range(100))
    assert (tmp_path / "spool").stat().st_size > 0
    spool.forget_through(40)
    assert [int(record.lines) for record in records(spool, 40)] == list(range(40, 100))
    spool.forget_through(100)
    assert (tmp_path / "spool").stat().st_size == 0


def test_a_gap_is_marked_and_results_are_never_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(spooling, "MEMORY_BYTES", 1000)
    monkeypatch.setattr(spooling, "DISK_BYTES", 1000)
    spool = Spool(tmp_path / "spool", lambda: None)
    fill(spool, range(100))
    spool.add(Parcel("result-1", 0, 1, b"x"))
    spool.seal()
    *kept, notice, parcel = records(spool)
    assert notice.lines.startswith(b"[%d lines were dropped" % (100 - len(kept)))
    assert parcel.data == b"x"
