import contextlib
import os
import signal
import textwrap
from pathlib import Path

import psutil
import pytest

from clustersession.client.background_loop import run_blocking
from clustersession.runtimes.ray.client import view_in
from tests.isolation import is_running, until
from tests.programs.training import plain

PROGRAMS = Path(__file__).parents[1] / "programs"
FOREVER = ["sleep", "600"]
PATIENCE = 120


def write(name, text):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def ranks_when(session, count, attempt=1):
    """The ranks, once that many are at work in that attempt or a later one."""

    def at_work():
        ranks = session.ranks()
        whole = len(ranks) == count and (ranks.attempt >= attempt).all()
        return [ranks] if whole and (ranks.state == "running").all() else None

    return until(at_work)[0]


def hit_node(session, node, number=signal.SIGKILL):
    """Signal a node's agent and ranks behind the session's back."""
    nodes, ranks = session.nodes(), session.ranks()
    for pid in (*nodes[nodes.node == node].pid.dropna(), *ranks[ranks.node == node].pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), number)


@contextlib.contextmanager
def frozen(session, node):
    """All of a local node's processes stand still, as in a paused container."""
    keeper = psutil.Process(int(session.nodes().set_index("node").pid[node])).parent()
    processes = [keeper, *keeper.children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()
    try:
        yield
    finally:
        for process in reversed(processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def node_of(session, rank):
    return session.ranks().set_index("rank").node[rank]


def messages(session, kind, job=None):
    events = session.events()
    events = events if job is None else events[events.job == job.id]
    return list(events[events.kind == kind].message)


def printed(job, **filters):
    logs = job.logs(**filters)
    return list(logs[logs.stream == "stdout"].text)


def ray_of(session):
    return view_in(run_blocking(session._async._connection.snapshot()))


def controller_pid(session):
    return session._async._connection.folder.owner().pid


def peak_memory(pid):
    """In bytes."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def kill_controller(session):
    os.kill(pid := controller_pid(session), signal.SIGKILL)
    until(lambda: not is_running(pid))


def finish_with_the_plain_weights(job):
    Path("stop").touch()
    results = job.wait(PATIENCE)
    steps = results[0]["steps"]
    expected = plain(steps)
    for result in results:
        assert result["weights"] == pytest.approx(expected, abs=1e-9, rel=0)
        assert result["evaluations"] == list(range(10, steps + 1, 10))
    return results


def train_on(job, steps=5):
    job.wait_for(step=(job.step or 0) + steps, timeout=PATIENCE)
