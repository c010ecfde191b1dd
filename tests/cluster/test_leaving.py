"""The controller's host sends SIGTERM to everything, or a cleaner empties the hosts' /tmp."""

import os
import signal
from pathlib import Path

import psutil
import pytest

import clustersession as cs
from tests.cluster.bed import bed, host_of, provider
from tests.cluster.test_controllers import count_from_n4, finish_counting
from tests.cluster.test_slurm import pretend
from tests.integration.helpers import PATIENCE, controller_pid, messages, write
from tests.integration.test_sessions import COUNT
from tests.isolation import until


def counting(session):
    job = session.run(write("count.py", COUNT.replace("0.001", "0.01")))
    job.wait_for(log="^20$", timeout=PATIENCE)
    return job


def signal_all_on(host, name):
    """As a reboot does, to the processes that the test has started on that host of the bed."""
    pids = [line.split()[0] for line in bed("ps", host).splitlines()]
    bed("on", host, "sh", "-c", f"kill -{name} {' '.join(pids)} 2>/dev/null; true")
    until(lambda: not bed("ps", host))


@pytest.mark.parametrize(("kind", "name"), [("slurm", "TERM"), ("slurm", "HUP"), ("ssh", "TERM")])
def test_training_outlives_a_signal_to_all_on_the_controllers_host(kind, name):
    count_from_n4(kind)
    signal_all_on("n4", name)
    session = cs.attach("roaming")  # another host needs no takeover, since the controller has left
    finish_counting(session)
    assert len(messages(session, "adopted")) == 1


def test_training_outlives_sigterm_on_both_the_laptop_and_the_login_host():
    with cs.start(cs.Slurm(cpus=4, login="n4", options=["--exclude=n4"]), nodes=2, warm=False) as s:
        counting(s)
        gateway = psutil.Process(controller_pid(s))
        os.kill(gateway.pid, signal.SIGTERM)
        until(lambda: not s._async._connection.folder.owner().is_alive)
        signal_all_on("n4", "TERM")
        finish_counting(s)


def test_an_sbatch_that_sigterm_ends_is_no_refusal(monkeypatch):
    die_once = '[ -e "$0.done" ] || { touch "$0.done"; kill -TERM $$; }'
    pretend(monkeypatch, "sbatch", f'/usr/bin/sbatch "$@"\n{die_once}')
    with cs.start(provider("slurm"), warm=False, timeout=PATIENCE) as s:
        assert messages(s, "node_failed") == []


def test_a_run_outlives_an_emptied_temp_folder_on_the_login_host_and_the_node():
    temp = "/run/local/temp"
    slurm = cs.Slurm(cpus=4, login="n4", options=["--exclude=n4"])
    with cs.start(slurm, warm=False, env={"CLUSTERSESSION_TMP": temp}) as s:
        job = counting(s)
        for host in ("n4", host_of(s, "node-0")):
            bed("on", host, "sh", "-c", f"mv {temp} {temp}.old && rm -r {temp}.old")
        s.restart("node-0", timeout=PATIENCE)
        Path("stop").touch()
        job.wait(PATIENCE)
        assert (job.attempt, messages(s, "node_lost")) == (2, [])
