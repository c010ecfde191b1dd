"""Fills the history's disk and the nodes' under an elastic loop, in its own mount namespace."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import clustersession as cs
from tests.integration.helpers import PATIENCE, controller_pid, messages, train_on, write
from tests.isolation import is_running, until

TRAINING = """
    import pathlib, time, torch
    from clustersession import elastic, report
    model = torch.nn.Linear(2, 1)
    loop = elastic.Loop(model, torch.optim.SGD(model.parameters(), lr=0.01))
    for step in loop.steps(10**6):
        with step:
            loop.model(torch.ones(1, 2)).sum().backward()
            step.update()
            step.report(loss=1)
        print(f"step {step.index} " * 50)
        time.sleep(0.01)
"""


def fill(disk):
    with open(disk / "filler", "ab", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(1 << 16))


def main(home, nodes):
    for variable, disk in (("CLUSTERSESSION_HOME", home), ("CLUSTERSESSION_TMP", nodes)):
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", disk], check=True)
        os.environ[variable] = str(disk)
    with cs.start(cs.Local(gpus=0), nodes=2, name="full") as session:
        job = session.run(write("training.py", TRAINING))
        train_on(job)
        fill(home)
        fill(nodes)
        until(lambda: messages(session, "history_full"))
        fill(home)  # also what the controller has given up
        session.kill("node-0", timeout=PATIENCE)
        until(lambda: messages(session, "recovered"))
        train_on(job)
        assert len(job.logs(grep="missing")) > 0

        (home / "filler").unlink()
        [gap] = until(lambda: messages(session, "history_gap"))
        assert " lines, " in gap
        job.wait_for(log=f"step {job.step + 5} ", timeout=PATIENCE)
        assert len(job.logs(grep="missing", node="node-1")) > 0
        os.kill(controller := controller_pid(session), signal.SIGKILL)
        until(lambda: not is_running(controller))
        train_on(job)
        assert list(session.nodes().node) == ["node-1"]

        job.cancel(timeout=PATIENCE)
        fill(nodes)
        assert session.run(bytes, args=[3 << 20]).wait(PATIENCE) == [bytes(3 << 20)]

        job = session.run(["yes"])
        until(lambda: len(messages(session, "history_full")) == 2)
        fill(home)
        session.stop(timeout=PATIENCE)
    ended = cs.attach("full")
    assert ended.job().state == "cancelled"
    assert len(messages(ended, "history_full")) == 2
    assert "missing" in ended.logs(tail=1).text[0]
    assert not list(nodes.glob("*/*node*"))
    assert "".join(log.read_text() for log in home.glob("**/controller.log")) == ""


if __name__ == "__main__":
    main(Path(sys.argv[1], "h"), Path(sys.argv[1], "n"))
