"""What docs/reference/security.md promises."""

import contextlib
import os
import secrets
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import clustersession as cs
from clustersession.controller.state_rows import StateRows
from clustersession.history import database
from clustersession.model.orders import Directive, Edit, Seat
from clustersession.protocol import frames
from clustersession.protocol.agent import DamagedMessage, FromAgent
from clustersession.protocol.requests import Refused, Reply
from tests.engines import open_mpi
from tests.exposure import STRANGER, commands_with, listeners, needs_root, open_to_a_stranger
from tests.integration.helpers import (
    FOREVER,
    PATIENCE,
    controller_pid,
    messages,
    ranks_when,
    write,
)
from tests.isolation import is_running, processes_with, until
from tests.unit.test_fuzzing import framed

LOOPBACK = "127.0.0.1"
BAD_FRAMES = (
    b"GET / HTTP/1.1\r\n\r\n",
    b"cs\0\1" + struct.pack("!II", 1 << 31, 0),
    framed(b"[" * 50_000),
    framed(b'["\xff",[]]'),
    framed(b'[{"@":"Hello","epoch":"9","received":0},[]]'),
    framed(b'[{"@":"Watch","seconds":1%b},[]]' % (b"0" * 400)),
)
TRUNCATED = framed(b'[{"@":"Shutdown"},[]]')[:-1]


@pytest.fixture(scope="module")
def pair(home):
    with cs.start(cs.Local(gpus=0), nodes=2, warm=False, name="pair") as session:
        yield session


@pytest.fixture
def s(pair):
    yield pair
    for job in pair.jobs():
        job.cancel(timeout=PATIENCE)


@pytest.fixture
def shared(monkeypatch):
    """A folder like /tmp for all our files, and the worst umask."""
    folder = Path(tempfile.mkdtemp(prefix="cs-", dir="/tmp"))
    folder.chmod(0o1777)
    monkeypatch.setenv("CLUSTERSESSION_HOME", str(folder / "state/home"))
    monkeypatch.setenv("CLUSTERSESSION_TMP", str(folder))
    umask = os.umask(0)
    yield folder
    os.umask(umask)
    until(lambda: not processes_with("CLUSTERSESSION_TMP", folder))
    shutil.rmtree(folder)


def verb(*words):
    argv = [sys.executable, "-m", "clustersession", *map(str, words)]
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout


def state_of(session):
    """From a copy of the history, which the controller has open."""
    with tempfile.TemporaryDirectory() as copy:
        for file in session._async._connection.folder.path.glob("history.sqlite*"):
            shutil.copy(file, copy)
        with contextlib.closing(database.open_for_writing(Path(copy))) as history:
            rows = history.execute("SELECT frame FROM state WHERE frame NOT NULL ORDER BY id")
            return StateRows().load(frame for (frame,) in rows)


def ports_of(session):
    agents = [psutil.Process(int(pid)) for pid in session.nodes().pid]
    below = [process for agent in agents for process in agent.children(recursive=True)]
    return listeners([psutil.Process(controller_pid(session)), *agents, *below])


def on_loopback(*pids):
    return sorted((int(pid), LOOPBACK) for pid in pids)


@needs_root
@pytest.mark.parametrize("home_exists", [False, True])
def test_a_second_user_reaches_nothing_and_cannot_lock_us_out(shared, home_exists):
    if home_exists:
        (shared / "state").mkdir(0o755)
        (shared / "state/home").mkdir()
    planted = shared / "clustersession-0"
    planted.mkdir()
    os.chown(planted, STRANGER, STRANGER)
    with cs.start(cs.Local(gpus=0), warm=False) as s:
        roles = cs.Roles(worker=1, scratch=str(shared / "new/scratch"))
        argv = ["sh", "-c", "touch $0/made; echo up; exec sleep 600", "{scratch}"]
        s.run(argv, runtime=roles).wait_for(log="up", timeout=PATIENCE)
        verb("report", shared / "report.html")
        (shared / "bait").touch()
        paths = [path for path in shared.rglob("*") if path != planted]
        assert {"link.sock", "session.json", "key", "made"} <= {path.name for path in paths}
        assert open_to_a_stranger(paths) == [str(shared / "bait")]
    assert list(planted.iterdir()) == []


@needs_root
def test_a_client_says_nothing_to_a_socket_in_a_dead_controllers_place(shared):
    with cs.start(cs.Local(gpus=0), warm=False) as s, socket.socket(socket.AF_UNIX) as impostor:
        s.scale(0)
        owner = s._async._connection.folder.owner()
        os.kill(owner.pid, 9)
        until(lambda: not is_running(owner.pid))
        os.unlink(owner.socket)
        os.chown(Path(owner.socket).parent, STRANGER, STRANGER)
        impostor.bind(owner.socket)
        impostor.listen()
        impostor.setblocking(False)
        s.scale(1, timeout=PATIENCE)
        with pytest.raises(BlockingIOError):
            impostor.accept()


@pytest.mark.parametrize("runtimes", [("ddp", cs.Roles(worker=2)), ("mpi",)], ids=["own", "mpi"])
def test_secrets_reach_the_ranks_and_nowhere_else(home, monkeypatch, runtimes):
    secret, needs = secrets.token_hex(8), open_mpi(4) if "mpi" in runtimes else {}
    script = 'test "${#OF_SESSION} ${#OF_JOB}" = "16 16" && echo has; exec sleep 600'
    with cs.start(cs.Local(gpus=0), nodes=2, warm=False, env={"OF_SESSION": secret}) as s:
        for runtime in runtimes:
            env = {**needs, "OF_JOB": secret, "OMPI_MCA_anything": secret}
            job = s.run(["sh", "-c", script], runtime=runtime, env=env, max_restarts=0)
            until(lambda job=job: len(job.logs(grep="^has$")) == 2)
            assert commands_with(secret) == []
            os.kill(int(ranks_when(s, 2).pid[1]), 9)
            with pytest.raises(cs.JobFailed) as failure:
                job.wait(PATIENCE)
            assert secret not in repr(failure.value)
        seen = [repr((s, job, state_of(s))), s.events().to_csv(), s.logs().to_csv()]
        seen.append(verb("status", "--json", "-s", s.name))

        monkeypatch.setenv("OF_JOB", secret[::-1])
        source = "import os; e = os.environ; print(e['OF_SESSION'], e['OF_JOB'], e['OF_JOB'][:-2])"
        assert secret[::-1] in verb("run", "-s", s.name, "-e", "OF_JOB", write("tell.py", source))
    verb("report", "-s", s.name, "report.html")
    assert "[hidden] [hidden] [hidden]<" in Path("report.html").read_text()
    files = ("controller.log", "final.json")
    seen += ((home / "sessions" / s.name / "1" / name).read_text() for name in files)
    assert [text for text in seen if secret in text] == []


@pytest.mark.parametrize(
    "env", [{"A": ["s3cr3t"]}, {"A": "s3cr3t\0"}, {"A": "s3cr3t\ud800"}, {"A=s3cr3t": ""}]
)
def test_a_variable_that_is_refused_is_not_quoted(s, env):
    with pytest.raises(cs.BadInput) as refusal:
        s.run(FOREVER, env=env)
    assert "s3cr3t" not in str(refusal.value)


def test_bad_frames_cost_their_connection_and_nothing_else(s):
    job = s.run(FOREVER)
    before = (list(ranks_when(s, 2).pid), list(s.nodes().pid), controller_pid(s))
    facts = state_of(s).nodes["node-0"].facts
    doors = (
        (s._async._connection.folder.owner().socket, Reply, Refused),
        (f"{facts.folder}/link.sock", FromAgent, DamagedMessage),
    )
    for frame in (*BAD_FRAMES, TRUNCATED):
        for address, kind, refusal in doors:
            with socket.socket(socket.AF_UNIX) as line, line.makefile("rb") as answers:
                line.connect(address)
                line.sendall(frame)
                assert frame is TRUNCATED or isinstance(frames.read(kind, answers), refusal)
        with socket.create_connection((LOOPBACK, facts.probe_port)) as line:
            line.send(frame[:1000])
    with socket.create_connection((LOOPBACK, facts.probe_port)) as line:
        assert line.recv(100).decode().strip() == facts.identity
    assert (list(s.ranks().pid), list(s.nodes().pid), controller_pid(s)) == before
    assert (job.state, Path(facts.folder, "agent.log").read_text()) == ("running", "")


def test_a_link_that_carries_a_damaged_frame_is_opened_again(s):
    agents = list(s.nodes().pid)
    relays = psutil.Process(controller_pid(s)).children()
    assert len(relays) == 2
    for relay in relays:
        Path(f"/proc/{relay.pid}/fd/0").write_bytes(BAD_FRAMES[0])
    until(lambda: not any(is_running(relay.pid) for relay in relays))
    s.run(["true"]).wait(PATIENCE)
    assert (list(s.nodes().pid), messages(s, "node_lost")) == (agents, [])


def test_a_session_listens_only_where_the_docs_say_and_its_loop_takes_no_forgery(s):
    agents = list(s.nodes().pid)
    assert ports_of(s) == on_loopback(*agents)
    source = """
        import os, time, torch, torch.distributed as dist
        from clustersession import elastic

        dist.init_process_group("gloo")
        dist.barrier()
        print("plain")
        while not os.path.exists("go"):
            time.sleep(0.02)
        dist.destroy_process_group()
        model = torch.nn.Linear(1, 1)
        loop = elastic.Loop(model, torch.optim.SGD(model.parameters(), 0.1))
        for step in loop.steps(10**9):
            with step:
                loop.model(torch.ones(1)).sum().backward()
                step.update()
                step.report(loss=0)
                time.sleep(0.02)
    """
    job = s.run(write("train.py", source))
    until(lambda: len(job.logs(grep="^plain$")) == 2)
    first, second = ranks_when(s, 2).pid
    expected = on_loopback(*agents, first, second, first)  # probes, gloo, and the store
    assert ports_of(s) == expected
    Path("go").touch()
    job.wait_for(step=1, timeout=PATIENCE)
    assert ports_of(s) == expected

    assert job.eval("'x' * dist.get_rank()") == ["", "x"]

    # Rank 1 turns into a program that has the group's ports, and not the session's key.
    keyless = "from clustersession.rank import signatures as s\nif dist.get_rank(): s._key = bytes"
    with pytest.raises(cs.ClusterError):
        job.eval(keyless)
    with pytest.raises(cs.JobFailed, match=r"\(transfer\) lacks this session's signature"):
        job.wait(PATIENCE)


def test_a_value_in_the_store_counts_only_with_the_signature_for_its_place():
    import torch.distributed as dist

    from clustersession.elastic.group import Group

    def exchange(store, port):
        return Group(Seat(1, 0, 2, LOOPBACK, port), lambda _: store, None).exchange(Directive())

    store, edit = dist.HashStore(), Directive(edit=Edit(1, "print()"))
    store.set("exchange/1", "")
    with pytest.raises(cs.ClusterError, match="signature"):  # but rank 1 has left its value
        Group(Seat(1, 1, 2, LOOPBACK, 1), lambda _: store, None).exchange(edit)
    assert exchange(store, port=1) == [Directive(), edit]
    with pytest.raises(cs.ClusterError, match="signature"):
        exchange(store, port=2)
    store.set("exchange/1/1", store.get("exchange/1/1").replace(b"print", b"input"))
    with pytest.raises(cs.ClusterError, match="signature"):
        exchange(store, port=1)
