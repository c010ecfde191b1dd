"""Each of our parsers returns a value or raises our own error, whatever it is given."""

import contextlib
import io
import json
import math
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clustersession.model.checks import rank_list
from clustersession.model.commands import Chaos, Run
from clustersession.model.durations import seconds
from clustersession.model.errors import BadInput, ClusterError, ProtocolError
from clustersession.model.orders import Label, NodeOrders, Peer, WorkerOrder
from clustersession.model.records import Output
from clustersession.model.sizes import size_in_bytes
from clustersession.model.specs import JobSpec, Program
from clustersession.protocol import codec, frames
from clustersession.protocol.agent import Batch, FromAgent, JobCode, ToAgent
from clustersession.protocol.requests import ReadCurves, Request, Submit
from clustersession.providers.hostlists import expand, read_hosts
from clustersession.providers.slurm import Slurm, commands
from clustersession.providers.slurm.commands import HostResources

PROGRAM = Program("script", "train.py", ("--epochs", "3"), env={"TOKEN": "s3cr3t"})
ORDER = WorkerOrder(1, Label(1, 1, 0), PROGRAM, {"RANK": "0"}, 0, 1, stop_within=1.5)
MESSAGES = st.sampled_from(
    [
        (Request, Submit("id", Run(JobSpec("job", PROGRAM, size=(1, 2))), b"s3cr3t")),
        (Request, Submit("id", Chaos(1.5, 2))),
        (Request, ReadCurves((1,), 10, (0.5, 1.5))),
        (ToAgent, NodeOrders((ORDER,), (1, 2), (Peer("peer", ("a", "b"), 1),))),
        (FromAgent, Batch(1, (Output(1.5, 2, Label(1, 1, 0), "stdout", b"s3cr3t\n", b"\r"),))),
    ]
)
ODD = st.sampled_from([10**400, -1, True, None, math.nan, "ab", "Stop", [], {}, [1, 2], {"@": []}])
JSON = st.recursive(
    ODD | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)
NUMBERS = ("0", "1", "08", "22", "1.5", "999999999", "9" * 400, "9" * 5000, "²", "٣")
LONG = 300_000  # a parser that takes the square of this runs into the test's time limit


def texts(*words):
    """Mostly of the parser's own words, which random text would never hit upon."""
    pieces = st.sampled_from([*words, *NUMBERS, *" \n,-:"]) | st.text(max_size=1)
    return st.lists(pieces, max_size=8).map("".join)


def framed(text, rest=b""):
    return struct.pack("!2sHII", b"cs", frames.VERSION, len(text), len(rest)) + text + rest


def refusal_of(kind, frame):
    """Nothing if it is still a message, which can then be sent on."""
    try:
        frames.pack(frames.read(kind, io.BytesIO(frame)))
    except (ProtocolError, EOFError) as error:
        return repr(error)
    return ""


def places_in(data):
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield data, key
            yield from places_in(data[key])


@given(MESSAGES, st.integers(0, 999), st.integers(0, 4), st.binary(max_size=4))
def test_a_frame_with_other_bytes(example, at, removed, added):
    kind, frame = example[0], bytearray(frames.pack(example[1]))
    at %= len(frame)
    frame[at : at + removed] = added
    assert "s3cr3t" not in refusal_of(kind, frame)


@given(MESSAGES, JSON)
def test_a_frame_with_another_value_in_any_place(example, value):
    (kind, message), blobs = example, []
    data = [codec.encode(message, blobs), [len(blob) for blob in blobs]]
    for holder, key in list(places_in(data)):
        before, holder[key] = holder[key], value
        assert "s3cr3t" not in refusal_of(kind, framed(json.dumps(data).encode(), b"".join(blobs)))
        holder[key] = before


@pytest.mark.parametrize(
    ("kind", "frame"),
    [
        (Request, framed(b"[" * LONG)),
        (Request, framed(b'["s3cr3t\xff",[]]')),
        (Request, framed(b'[{"@":"Doctor"},[]] and more')),
        (Request, framed(b'[{"@":"Watch","seconds":1%b},[]]' % (b"0" * 400))),
        (JobCode, framed(b'[{"job":1,"code":0},[2,-2,2]]', b"ab")),
        (JobCode, framed(b'[{"job":1,"code":0},[1%b,0.5]]' % (b"0" * 400))),
        (JobCode, framed(b'[{"job":1,"code":-1},[2]]', b"ab")),
        (tuple[str, str], framed(b'["ab",[]]')),
    ],
    ids=["nested", "encoding", "trailer", "overflow", "size", "sum", "index", "pair"],
)
def test_a_malformed_frame_is_refused_and_not_quoted(kind, frame):
    with pytest.raises(ProtocolError) as refusal:
        frames.unpack(kind, frame)
    assert "s3cr3t" not in str(refusal.value)


HOSTS = texts("n", "[", "]", "[1-4]", "n[1-999999999]", "n:", "slots=", "10.0.0.1", "#", "~", "\0")


@given(HOSTS)
def test_hostlists(text):
    with contextlib.suppress(BadInput):
        assert all(host and not host.startswith("-") for host in read_hosts([text]))
    with contextlib.suppress(BadInput):
        assert read_hosts(text)


@given(content=HOSTS.map(lambda text: text.encode(errors="replace")) | st.binary())
def test_host_files(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    with contextlib.suppress(BadInput):
        assert read_hosts(tmp_path / "hosts")


@pytest.mark.parametrize(
    "text",
    [
        "n[1-999999999]",
        "a[1-999]b[1-999]",
        "n[" + "1-99999," * 9999 + "1]",
        "n[1-99999]," * 9999,
        "n[1-99999]\n" * 9999,
        "n" * LONG + "[1-99999]",
        "a-" * LONG,
    ],
    ids=["range", "product", "ranges", "items", "lines", "name", "dashes"],
)
def test_too_many_hosts_are_refused_and_not_cut_short(tmp_path, text):
    (tmp_path / "hosts").write_text(text)
    for hosts in (text, text.split(), tmp_path / "hosts"):
        with pytest.raises(BadInput):
            read_hosts(hosts)


@given(st.integers(0, 999), st.integers(0, 20), st.integers(1, 4))
def test_a_range_keeps_its_padding(first, more, width):
    hosts = expand(f"n[{first:0{width}}-{first + more}]")
    assert hosts == [f"n{number:0{width}}" for number in range(first, first + more + 1)]


AMOUNTS = ODD | st.integers() | st.floats() | st.timedeltas()


@given(texts("h", "min", "s", "days", ":00:00", ".") | AMOUNTS)
def test_durations(value):
    with contextlib.suppress(BadInput):
        assert 0 <= seconds(value, "timeout") < math.inf
    with contextlib.suppress(BadInput):
        Slurm(time=value)


@given(texts("k", "G", "MiB", "tb", ".") | AMOUNTS)
def test_sizes(value):
    with contextlib.suppress(BadInput):
        assert size_in_bytes(value, "memory") >= 0


@given(texts("[", "]", "0-3"))
def test_lists_of_ranks(text):
    with contextlib.suppress(BadInput):
        assert min(rank_list(text, "ranks")) >= 0


@pytest.mark.parametrize("read", [seconds, size_in_bytes, rank_list])
@pytest.mark.parametrize("word", ["9", "0-99999,"])
def test_endless_numbers_are_refused(read, word):
    with pytest.raises(BadInput):
        read(word * LONG, "it")


FIELD = texts("RUNNING", "N/A", "(null)", "n[1-2]", "[", "|", "gpu:", "(IDX:0)", "a100:")
QUEUE_LINE = ("7", "a", "RUNNING", "2", "1-00:00:00", "30:00", "N/A", "n[1-2]", "None")


@given(FIELD)
def test_slurms_queue(field):
    for at in range(len(QUEUE_LINE)):
        with contextlib.suppress(ClusterError):
            line = "|".join([*QUEUE_LINE[:at], field, *QUEUE_LINE[at + 1 :]])
            for job in commands.read_jobs(line, "", now=0):
                assert int(job.id) >= 0
                assert math.isfinite((job.ends_at or 0) + (job.seconds or 0))


@given(FIELD)
def test_slurms_details(field):
    usual = {"Nodes=": "n[1-2]", "CPU_IDs=": "0-3", "Mem=": "100", "GRES=gpu:": "2"}
    for name in usual:
        details = " ".join(map("".join, {**usual, name: field}.items()))
        with contextlib.suppress(ClusterError):
            commands.read_shares(details, set())
        with contextlib.suppress(ClusterError):
            assert all(flag.startswith("--") for flag in commands.read_flags(details))


def test_endless_details_are_read_to_their_end():
    details = "\n" * LONG + "Nodes=a CPU_IDs=0 GRES=" + "gpu:" * LONG
    assert commands.read_shares(details, set()) == {"a": HostResources(1, None)}
