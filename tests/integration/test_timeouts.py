"""With a frozen controller, timeouts hold, and the async API's properties do not block."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import clustersession as cs
from clustersession.history.sessions import newest
from tests.integration.helpers import FOREVER, PATIENCE, messages
from tests.isolation import until


@contextlib.contextmanager
def frozen_controller(name):
    pid = newest(name).owner().pid
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_every_timeout_covers_the_first_request():
    async def main():
        s = await cs.aio.start(cs.Local(gpus=0), warm=False)
        job = await s.run(FOREVER)
        down = [sys.executable, "-m", "clustersession", "down", s.name, "--timeout", "1"]
        with frozen_controller(s.name):
            command = subprocess.Popen(down, stderr=subprocess.PIPE, text=True)
            errors = await asyncio.gather(
                cs.aio.start(cs.Local(gpus=0), warm=False, name=s.name, timeout=1),
                cs.aio.attach(s.name, timeout=1),
                *(job.wait(1), job.wait_for(step=1, timeout=1), job.wait_for(log="a", timeout=1)),
                *(job.pause(1), job.resume(1), job.eval("1", 1), job.cancel(timeout=1)),
                *(s.scale(1, timeout=1), s.restart("node-9", timeout=1), s.stop(timeout=1)),
                s.kill("node-0", wait=False, timeout=1),
                return_exceptions=True,
            )
            errors.append(command.communicate()[1])
        await s.stop(timeout=PATIENCE)
        return errors

    for error in asyncio.run(main()):
        assert "Timed out after 1 s" in str(error)
        assert "controller has not answered" in str(error)


def test_async_properties_answer_without_the_controller_and_still_change():
    def train():
        while not os.path.exists("stop"):
            cs.report(7 if os.path.exists("later") else 1, loss=0)
            time.sleep(0.05)

    async def poll(condition):
        async with asyncio.timeout(PATIENCE):
            while not condition():
                await asyncio.sleep(0.01)

    async def main():
        async with await cs.aio.start(cs.Local(gpus=0), warm=False) as s:
            job = await s.run(train)
            await poll(lambda: job.step == 1)
            with frozen_controller(s.name):  # a request would raise Timeout
                assert (s.state, job.state, job.attempt, job.step) == ("ready", "running", 1, 1)
                assert "ready, 1 node" in repr(s)
                assert "running" in repr(job)
            Path("later").touch()
            await poll(lambda: s._connection.latest.jobs[0].step == 7)  # with no property read
            os.kill(newest(s.name).owner().pid, signal.SIGKILL)
            Path("stop").touch()
            await poll(lambda: job.state == "succeeded")
            await s.scale(2, wait=False)
            assert s.state == "changing"
            [listed] = [each for each in await cs.aio.sessions() if each.name == s.name]
            assert listed.state in ("changing", "ready")
            return s

    assert asyncio.run(main()).state == "stopped"


def test_blocking_properties_are_exact_inside_a_loop():
    async def main():
        with cs.start(cs.Local(gpus=0), warm=False) as s:
            job = s.run(FOREVER)
            cs.attach(s.name).job().cancel()
            return job.state

    assert asyncio.run(main()) == "cancelled"


@pytest.mark.slow
def test_a_hung_job_counts_as_idle():
    with cs.start(cs.Local(gpus=0), warm=False, idle_timeout=3, wait=False) as s:

        def hang():
            while True:
                print("waiting for the other ranks")
                time.sleep(0.5)

        job = s.run(hang)
        until(lambda: s.state == "stopped", PATIENCE)
        assert "job 1 has hung for 3 s" in messages(s, "stop")[0]
        assert job.why().kind == "hang"
        with pytest.raises(cs.JobCancelled):
            job.wait(0)
