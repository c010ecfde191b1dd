"""SIGTERM to all on the controller's host, emptied temp folders, and interrupted starts."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import clustersession as cs
from clustersession.history.sessions import newest
from tests.cluster.bed import bed, host_of, output, provider, queue
from tests.cluster.test_controllers import count_from_n4, finish_counting
from tests.cluster.test_slurm import pretend
from tests.integration.helpers import PATIENCE, controller_pid, messages, printed, write
from tests.integration.test_interrupted_start import MAIN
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
        os.kill(controller_pid(s), signal.SIGTERM)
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


def test_a_nodes_copy_of_the_folder_is_made_again_for_the_next_job(unshared):
    temp, script = "/run/local/temp", write("read.py", "print(open('data').read())")
    write("data", "kept")
    with cs.start(cs.SSH(["n1"]), warm=False, env={"CLUSTERSESSION_TMP": temp}) as s:
        s.run(script).wait(PATIENCE)
        output("ssh", "n1", f"mv {temp} {temp}.old && rm -r {temp}.old")
        job = s.run(script)
        job.wait(PATIENCE)
        assert (printed(job), Path("data").read_text()) == (["kept"], "kept")


@pytest.mark.parametrize("moment", ["at once", "queued"])
def test_an_interrupted_start_through_a_login_host_leaves_nothing(moment):
    argv = ["up", "slurm", "--login", "n4", "--no-warm", "--nodes", "4"]
    with subprocess.Popen([sys.executable, "-c", MAIN, *argv]) as up:
        until(queue if moment == "queued" else lambda: newest("default"))
        up.send_signal(signal.SIGINT)
    assert (up.returncode, newest("default").has_ended, queue()) == (130, True, [])
