"""Controllers die, alone or with their host, and hosts share a home."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import clustersession as cs
from clustersession.history.sessions import newest
from clustersession.providers.slurm import commands
from tests.cluster.bed import bed, host_of, output, provider, queue
from tests.cluster.test_slurm import pretend
from tests.integration.helpers import FOREVER, PATIENCE, controller_pid, messages, ranks_when, write
from tests.integration.test_sessions import COUNT, counted_without_a_gap
from tests.isolation import until

AWAY_FROM_N4 = {"ssh": "cs.SSH('n[1-3]')", "slurm": "cs.Slurm(cpus=4, options=['--exclude=n4'])"}


def on_n4(code):
    return bed("on", "n4", sys.executable, "-c", f"import clustersession as cs\n{code}")


def count_from_n4(kind):
    write("count.py", COUNT.replace("0.001", "0.01"))
    start = f"cs.start({AWAY_FROM_N4[kind]}, nodes=2, name='roaming', warm=False)"
    on_n4(f"{start}.run('count.py').wait_for(log='^20$')")


def finish_counting(session):
    job = session.job()
    Path("stop").touch()
    job.wait(PATIENCE)
    assert (job.attempt, messages(session, "node_lost")) == (1, [])
    assert counted_without_a_gap(job, range(2))


@pytest.mark.parametrize("kind", ["ssh", "slurm"])
def test_after_its_host_has_restarted_the_next_client_adopts_the_nodes(kind):
    count_from_n4(kind)
    bed("crash", "n4")
    bed("boot", "n4")
    on_n4("s = cs.attach('roaming'); open('stop', 'w'); s.job().wait(); s.stop()")
    finish_counting(cs.attach("roaming"))


@pytest.mark.parametrize("old", ["alive", "frozen"])
def test_another_host_names_the_owner_and_can_take_over(old):
    count_from_n4("ssh")
    with pytest.raises(cs.ClusterError, match=r"run from n4\..*takeover=True"):
        cs.start(cs.SSH("n[1-3]"), name="roaming", warm=False)
    pid, history = newest("roaming").owner().pid, newest("roaming").path / "history.sqlite"
    inode = history.stat().st_ino
    if old == "frozen":
        bed("on", "n4", "kill", "-STOP", pid)
    session = cs.attach("roaming", takeover=True)
    assert (history.stat().st_ino != inode) == (old == "frozen")
    if old == "frozen":
        bed("on", "n4", "kill", "-CONT", pid)
    until(lambda: not bed("ps", "n4"))
    with pytest.raises(subprocess.CalledProcessError):
        on_n4("cs.attach('roaming')")
    os.kill(controller_pid(session), signal.SIGKILL)  # the next finds what this one has written
    finish_counting(session)
    assert len(messages(session, "adopted")) == 2


def test_a_session_moves_to_the_login_host_that_its_name_now_leads_to():
    ours = Path(os.environ["TESTBED_DIR"], "ssh_config")
    config = write("config", f"Host door-n0\n HostName n3\nHost *\nInclude {ours}")
    with cs.start(cs.SSH("n[1-2]", login="door-n0", config=config), nodes=2, warm=False) as s:
        s.run(write("count.py", COUNT)).wait_for(log="^20$", timeout=PATIENCE)
        bed("crash", "n3")
        with pytest.raises(cs.ClusterError, match="Cannot reach the login host"):
            cs.attach(s.name, takeover=True).nodes()
        config.write_text(config.read_text().replace("n3", "n4"))
        output(sys.executable, "-m", "clustersession", "takeover", s.name)
        assert ".controller" in bed("ps", "n4")
        finish_counting(s)


def test_a_controller_that_dies_in_sbatch_leaks_no_allocation(monkeypatch):
    die_once = '[ -e "$0.done" ] || { touch "$0.done"; kill -KILL $PPID; }'
    pretend(monkeypatch, "sbatch", f'/usr/bin/sbatch "$@"\n{die_once}')
    with cs.start(provider("slurm"), nodes=2, warm=False) as s:
        assert (len(messages(s, "adopted")), queue("%D")) == (1, ["2"])


def test_a_new_controller_clears_a_host_that_the_last_one_could_not_reach():
    with cs.start(provider("ssh"), nodes=2, warm=False) as s:
        s.run(FOREVER)
        ranks_when(s, 2)
        bed("cut", host := host_of(s, "node-1"))
        until(lambda: messages(s, "release_failed"))
        os.kill(controller_pid(s), signal.SIGKILL)
        bed("heal")
        until(lambda: messages(s, "node_fenced"))
        assert "sleep" not in bed("ps", host)


def test_a_slurm_job_that_nobody_uses_ends_itself_and_one_with_a_step_does_not(monkeypatch):
    monkeypatch.setattr(commands, "LOOK_SECONDS", 2)
    asyncio.run(commands.submit("used", 1, ["--output=/dev/null"]))
    until(lambda: queue("%T") == ["RUNNING"])
    with subprocess.Popen(
        ["srun", "--overlap", f"--jobid={queue()[0]}", "cat"], stdin=subprocess.PIPE
    ) as step:
        asyncio.run(commands.submit("unused", 1, ["--output=/dev/null"]))
        until(lambda: queue("%j %T") == ["used RUNNING"])
        step.stdin.close()
    until(lambda: not queue())
