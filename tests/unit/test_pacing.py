"""In a large session, agents hold their output back, and send it in fewer records."""

import asyncio

import pytest

from clustersession.agent.uplink import Uplink
from clustersession.model.orders import Label, Pace
from clustersession.model.records import Blob, Output, Reports
from clustersession.model.specs import SessionSpec
from clustersession.protocol import frames
from clustersession.protocol.agent import Batch
from clustersession.scheduler.pacing import usual_pace
from clustersession.scheduler.state import State

ONE, OTHER = Label(1, 1, 0), Label(1, 1, 1)


def batches_after(folder, hold, *groups):
    """The records of each batch, when the groups are added in separate turns of the event loop."""

    async def add():
        uplink = Uplink(folder, lambda: None, lambda _: None)
        uplink.keep_pace(Pace(hold=hold))
        for group in groups:
            for record in group:
                uplink.spool.add(record)
            await asyncio.sleep(0)
        while not uplink.spool.last:
            await asyncio.sleep(0.01)
        return [uplink.spool.frame_after(number) for number in range(uplink.spool.last)]

    return [list(frames.unpack(Batch, frame).records) for frame in asyncio.run(add())]


def line(time, text, label=ONE, stream="stdout"):
    return Output(time, label.rank, label, stream, text)


def test_held_records_are_joined_in_their_order_and_a_result_sends_them_at_once(tmp_path):
    result, error = Blob("result", 0, 1, b"x"), line(3, b"c\n", stream="stderr")
    assert batches_after(
        tmp_path,
        3600,
        [line(1, b"a\n"), Reports(ONE, b"1\n"), line(1, b"x\n", OTHER)],
        [line(2, b"b\n"), Reports(ONE, b"2\n"), error, line(4, b"d\n")],
        [result],
    ) == [
        [
            line(2, b"a\nb\n"),
            Reports(ONE, b"1\n2\n"),
            line(1, b"x\n", OTHER),
            error,
            line(4, b"d\n"),
            result,
        ]
    ]


@pytest.mark.parametrize(
    ("hold", "text"), [(0.01, b"a\n"), (3600, b"a\n" * 100_000)], ids=["time", "size"]
)
def test_held_output_goes_when_its_time_is_up_or_it_is_large(tmp_path, hold, text):
    assert batches_after(tmp_path, hold, [line(1, text)]) == [[line(1, text)]]


def test_only_large_sessions_hold_output_back():
    spec = SessionSpec("test", "ssh", {}, 1, "python")
    holds = [usual_pace(State(spec, nodes)).hold for nodes in (3, 255, 256, 1000, 10_000)]
    assert holds == [0, 0, 1, 2, 8]
