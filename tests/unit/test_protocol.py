import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clustersession.model.errors import ProtocolError
from clustersession.model.orders import Label, NodeOrders
from clustersession.model.records import Output
from clustersession.protocol import codec, frames
from clustersession.protocol.agent import Ack, Batch, FromAgent, ToAgent

BATCH = Batch(1, (Output(1.5, 2, Label(1, 1, 0), "stdout", b"\xff\n", b"\r"),))


@given(st.binary(), st.binary())
def test_bytes_travel_unchanged(lines, unfinished):
    batch = Batch(1, (Output(1.5, 2, Label(1, 1, 0), "stderr", lines, unfinished),))
    assert frames.read(FromAgent, io.BytesIO(frames.pack(batch))) == batch


@given(st.integers(0, len(frames.pack(BATCH)) - 1), st.binary(min_size=1, max_size=4))
def test_a_damaged_frame_is_refused_or_is_still_a_message(position, damage):
    frame = bytearray(frames.pack(BATCH))
    frame[position : position + len(damage)] = damage
    try:
        outcome = frames.unpack(FromAgent, bytes(frame))
    except ProtocolError as error:
        outcome = error
    assert isinstance(outcome, Batch | ProtocolError)


def test_another_version_is_named():
    frame = frames.pack(Ack(1))
    with pytest.raises(ProtocolError, match="speaks protocol 9"):
        frames.unpack(ToAgent, frame[:2] + b"\0\x09" + frame[4:])


def test_an_oversized_frame_is_refused_before_it_is_read():
    with pytest.raises(ProtocolError, match="over the limit"):
        frames.read(ToAgent, io.BytesIO(frames.pack(Ack(1))[:4] + b"\xff" * 8))


def test_fields_can_be_added_but_not_mistyped():
    assert codec.decode(NodeOrders, {"later": 1}) == NodeOrders()
    with pytest.raises(ProtocolError):
        codec.decode(Ack, {"stored": "1"})
