import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import clustersession as cs
from tests.cluster.bed import host_of, output, queue
from tests.integration.helpers import (
    FOREVER,
    PATIENCE,
    finish_with_the_plain_weights,
    messages,
    printed,
    ranks_when,
    train_on,
    write,
)
from tests.isolation import until
from tests.programs.training import plain, train


@contextlib.contextmanager
def own_job(nodes):
    number = output("sbatch", "--parsable", f"-N{nodes}", "-c4", "-o/dev/null", "--wrap=sleep 600")
    until(lambda: "RUNNING" in queue("%T"))
    try:
        yield number.strip()
    finally:
        output("scancel", number.strip())


def pretend(monkeypatch, command, script):
    """Put a site's wrapper around one of Slurm's commands."""
    write(f"bin/{command}", f"#!/bin/sh\n{script}\n").chmod(0o700)
    monkeypatch.setenv("PATH", f"{Path.cwd()}/bin:{os.environ['PATH']}")


def test_ranks_are_told_what_the_job_really_has():
    slurm = cs.Slurm(partition="main", time="2h", cpus=3, gpus=1, memory="1GB")
    with cs.start(slurm, nodes=2, warm=False) as s:
        assert queue("%D %l %m %b") == ["2 2:00:00 1G gres:gpu:1"]
        job = s.run(["sh", "-c", "echo $OMP_NUM_THREADS $CUDA_VISIBLE_DEVICES ${SLURM_PROCID-no}"])
        job.wait(PATIENCE)
        assert printed(job) == ["3 0 no"] * 2
        nodes = s.nodes()
        assert (list(nodes.cpus), list(nodes.gpus)) == ([3, 3], [1, 1])
        assert nodes.time_left.dt.total_seconds().between(7000, 7200).all()
        assert s.shell("node-1", ["sh", "-c", f"test $SLURM_JOB_ID = {queue()[0]}"]) == 0


def test_steps_that_only_look_at_files_end():
    with cs.start(cs.Slurm(), warm=False) as s:
        s.run(["true"]).wait(PATIENCE)
        # The node's own two, for its agent and for its link.
        until(lambda: output("squeue", "--steps", "--format=%j").count("clustersession") == 2, 30)


def test_a_node_has_its_whole_share_where_tasks_must_be_small():
    slurm = cs.Slurm(gpus=2, options=["--ntasks-per-node=2", "--cpus-per-task=2"])
    with cs.start(slurm, warm=False) as s:
        job = s.run(["sh", "-c", "echo $LOCAL_RANK $OMP_NUM_THREADS $CUDA_VISIBLE_DEVICES"])
        job.wait(PATIENCE)
        assert sorted(printed(job)) == ["0 2 0,1", "1 2 0,1"]


def test_the_queues_reason_is_shown_and_an_interrupt_cancels_the_request():
    up = [sys.executable, "-m", "clustersession", "up", "slurm", "--nodes", "2", "--cpus", "4"]
    up = ["env", "--default-signal=INT", *up, "--option=--begin=now+1hour"]
    with subprocess.Popen(up, stderr=subprocess.PIPE, text=True) as waiting:
        assert any("is queued for BeginTime, expected to start at" in x for x in waiting.stderr)
        waiting.send_signal(signal.SIGINT)
        waiting.communicate()
    assert (waiting.returncode, queue()) == (130, [])


def test_wanting_fewer_nodes_shrinks_a_request_that_is_still_queued():
    with own_job(3), cs.start(cs.Slurm(cpus=4), nodes=3, warm=False, wait=False) as s:
        until(lambda: "queued for Resources" in s.nodes().detail[0])
        s.scale(1, timeout=PATIENCE)
        assert list(s.nodes().host) == ["n4"]


def test_a_released_node_goes_back_to_slurm_or_the_user_is_told_why_not():
    with cs.start(cs.Slurm(cpus=4), nodes=3, warm=False) as s:
        s.run(FOREVER)
        [first] = queue()
        s.kill("node-2")
        assert queue("%i %N") == [f"{first} n[1-2]"]
        s.kill("node-0")
        assert "n1 stays in Slurm job" in messages(s, "release_failed")[0]
        s.scale(3, timeout=PATIENCE)
        assert sorted(s.nodes().host) == ["n1", "n2", "n3"]
        assert sorted(queue("%D")) == ["1", "2"]
        assert messages(s, "node_lost") == []
        ranks_when(s, 3)


def test_with_a_job_for_each_node_one_that_is_cancelled_is_replaced():
    with cs.start(cs.Slurm(cpus=4, job_per_node=True), nodes=2, warm=False) as s:
        assert queue("%D") == ["1", "1"]
        job = s.run(FOREVER, max_restarts=0)
        ranks_when(s, 2)
        output("scancel", f"--nodelist={host_of(s, 'node-1')}")
        assert list(ranks_when(s, 2, attempt=2).node) == ["node-0", "node-2"]
        assert "its Slurm job" in messages(s, "node_lost")[0]
        assert job.why().kind == "node_lost"


def test_an_existing_allocation_is_used_and_never_cancelled(monkeypatch):
    with own_job(2) as number:
        monkeypatch.setenv("SLURM_JOB_ID", number)
        with cs.start(cs.Slurm(), nodes=2, warm=False) as s:
            assert (queue(), list(s.nodes().cpus)) == ([number], [4, 4])
            s.kill("node-1", replace=True)
            s.run(["true"]).wait(PATIENCE)
        assert queue("%i %T %D") == [f"{number} RUNNING 2"]
    with pytest.raises(cs.ClusterError, match="you have no Slurm job 9999"):
        cs.start(cs.Slurm(job_id=9999))


def test_it_works_from_inside_another_job():
    script = write(
        "inside.py",
        """
        import clustersession as cs
        with cs.start(cs.Slurm(cpus=2), nodes=2, warm=False) as s:
            job = s.run(["sh", "-c", "echo $SLURM_JOB_ID [$CUDA_VISIBLE_DEVICES] $OMP_NUM_THREADS"])
            job.wait()
            print(*job.logs().text, sep="\\n")
        """,
    )
    outer = f"echo $SLURM_JOB_ID; {sys.executable} {script}"
    number, *lines = output("srun", "--gres=gpu:1", "--mem=100", "sh", "-c", outer).splitlines()
    assert lines == [f"{int(number) + 1} [] 2"] * 2


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"partition": "nope"}, "Slurm refused the job: .*Invalid partition"),
        ({"partition": "short", "time": "1h"}, r"would never start its job \(Partition"),
    ],
)
def test_a_request_that_can_never_be_met_fails_with_slurms_reason(settings, words):
    with pytest.raises(cs.ClusterError, match=words):
        cs.start(cs.Slurm(**settings), nodes=2)


def test_a_chatty_sbatch_that_times_out_after_succeeding_submits_one_job(monkeypatch):
    timed_out = "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1"
    pretend(monkeypatch, "sbatch", f'echo "Quota: 42 hours"; /usr/bin/sbatch "$@"; {timed_out}')
    flaky = f"mkdir {Path.cwd()}/once 2>/dev/null && echo 'Unable to contact slurm controller' >&2"
    pretend(monkeypatch, "squeue", f'{flaky} && exit 1; exec /usr/bin/squeue "$@"')
    monkeypatch.setenv("SQUEUE_PARTITION", "short")
    with cs.start(cs.Slurm(), nodes=2, warm=False):
        monkeypatch.delenv("SQUEUE_PARTITION")
        assert queue("%D") == ["2"]


def test_renewal_moves_a_running_loop_onto_the_next_allocation():
    with cs.start(cs.Slurm(cpus=4, time="3m", renew="110s"), nodes=2) as s:
        job, [first] = s.run(train), queue()
        train_on(job)
        until(lambda: first not in queue(), 120)
        assert list(ranks_when(s, 2).node) == ["node-2", "node-3"]
        train_on(job)
        results = finish_with_the_plain_weights(job)
        assert [result["redone"] for result in results] == [0, 0]
        assert messages(s, "node_lost") + messages(s, "time_limit") == []


@pytest.mark.slow
def test_before_the_limit_a_loop_checkpoints_and_a_script_gets_its_signal(unshared):
    script = write(
        "save.py",
        """
        import pathlib, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        signal.sigwait([signal.SIGUSR1])
        pathlib.Path("saved").write_text("in time")
        """,
    )
    slurm = cs.Slurm(cpus=4, time=2, margin=55)
    with cs.start(slurm, warm=False) as plain_session, cs.start(slurm, nodes=2) as s:
        saver = plain_session.run(script, signal="USR1", outputs=["saved"], warm=False)
        job = s.run(train, args=[None, (), {"checkpoint": "checkpoints"}])
        for each in (saver, job):
            with pytest.raises(cs.JobFailed, match="just before its allocation's time limit"):
                each.wait(PATIENCE)
        until(lambda: s.state == "stopped")
    assert Path("saved").read_text() == "in time"
    saved = torch.load(max(Path("checkpoints").iterdir()), weights_only=False)
    assert saved["position"]["step"] == job.step + 1
    weights = torch.cat([tensor.flatten() for tensor in saved["model"].values()]).tolist()
    assert weights == pytest.approx(plain(job.step + 1), abs=1e-9, rel=0)


def test_growth_beyond_a_job_of_the_users_is_like_that_job():
    flags = ["--partition=main", "--cpus-per-task=3", "--gres=gpu:2", "--time=20", "--job-name=a|b"]
    job = output(
        "sbatch", "--parsable", *flags, "--output=/dev/null", "--wrap=exec sleep 600"
    ).strip()
    with cs.start(cs.Slurm(job_id=job), nodes=2, warm=False) as s:
        assert s.nodes()[["cpus", "gpus"]].values.tolist() == [[3, 2]] * 2
        assert queue("%l") == ["20:00"] * 2
    output("scancel", job)
