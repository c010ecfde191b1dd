import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

import clustersession as cs
from tests.integration.helpers import (
    PATIENCE,
    hit_node,
    messages,
    printed,
    ranks_when,
    ray_of,
    write,
)
from tests.isolation import is_running, until

SPREAD = """
    import os, time, ray, helper
    ray.init()

    @ray.remote(num_cpus=ray.cluster_resources()["CPU"] // 3, max_retries=-1)
    def work(n):
        print("working on", n)
        while not os.path.exists("go"):
            time.sleep(0.05)
        return helper.twice(n), os.environ["FLAVOUR"]

    print("results", ray.get([work.remote(n) for n in range(3)]))
"""
RESULTS = "results [(0, 'mint'), (2, 'mint'), (4, 'mint')]"


@pytest.fixture(scope="module")
def _session(home):
    with cs.start(cs.Local(gpus=0), nodes=3, warm=False, name="ray") as session:
        yield session


@pytest.fixture
def s(_session):
    _session.scale(3, timeout=PATIENCE)
    yield _session
    for job in _session.jobs():
        job.cancel(timeout=PATIENCE)


def spread(session):
    """A job with a task at work on each of three nodes, until there is a file `go`."""
    write("helper.py", "def twice(n): return 2 * n")
    script = write("spread.py", SPREAD)
    job = session.run(script, runtime="ray", env={"FLAVOUR": "mint"})
    until(lambda: len(job.logs(grep="working on")) == 3)
    return job


def tasks_of(session):
    ranks = session.ranks()
    return ranks[ranks.role == "work"]


def not_the_head(session):
    return next(node for node in session.nodes().node if node != ray_of(session).head)


def finish(job):
    Path("go").touch()
    job.wait(PATIENCE)
    assert printed(job)[-1] == RESULTS


def test_an_unchanged_script_runs_and_each_worker_has_its_row_load_and_lines(s):
    job = spread(s)
    until(lambda: tasks_of(s).node.nunique() == 3)
    assert (tasks_of(s).rss_bytes > 0).all()
    until(lambda: (cpu := ray_of(s).usage.resources.get("CPU")) and cpu[0] == cpu[1])
    finish(job)
    lines = job.logs(grep="working on")
    assert sorted(lines.text) == [f"working on {n}" for n in range(3)]
    assert set(lines.role) == {"work"}
    assert lines.node.nunique() == 3
    assert {"driver", "work"} <= set(s.metrics().role)


def test_a_killed_nodes_work_runs_again_without_a_new_driver(s):
    job = spread(s)
    s.kill(not_the_head(s), replace=True)
    until(lambda: len(job.logs(grep="working on")) == 4)
    finish(job)
    assert job.attempt == 1


@pytest.mark.slow
def test_a_lost_head_starts_ray_and_the_driver_again_and_says_what_was_lost(s):
    job = spread(s)
    hit_node(s, ray_of(s).head)
    until(lambda: len(job.logs(grep="working on")) == 6)
    finish(job)
    assert job.attempt == 2
    assert "objects, actors and running tasks are gone" in messages(s, "ray_head_lost", job)[0]


@pytest.mark.slow
def test_shrinking_lets_running_tasks_end_and_spares_the_head(s):
    job, head = spread(s), ray_of(s).head
    s.scale(1, wait=False)
    until(lambda: list(s.nodes().state).count("draining") == 2)
    finish(job)
    assert len(job.logs(grep="working on")) == 3
    s.scale(1, timeout=PATIENCE)
    assert list(s.nodes().node) == [head]
    until(lambda: ray_of(s).usage.resources.get("CPU") == (0, s.nodes().cpus[0]))
    s.scale(2, timeout=PATIENCE)
    assert ray_of(s).nodes == 2


@pytest.mark.slow
def test_a_function_is_the_driver_and_a_tasks_error_fails_the_job(s):
    def drive(n):
        import ray

        return ray.get(ray.remote(lambda: 10 // n).remote())

    assert s.run(drive, args=[2], runtime="ray").wait(PATIENCE) == [5]
    with pytest.raises(cs.JobFailed, match=r"The driver on node-\d+ raised .*ZeroDivisionError"):
        s.run(drive, args=[0], runtime="ray").wait(PATIENCE)


@pytest.mark.slow
def test_tasks_get_the_jobs_variables_and_count_as_progress(s):
    def drive():
        import os
        import time

        import ray

        @ray.remote(num_cpus=0)
        def look(seconds):
            time.sleep(seconds)
            return hash("a"), os.environ["GLOO_SOCKET_IFNAME"], os.environ["OMP_NUM_THREADS"]

        seen = ray.get(look.remote(0))
        for _ in range(20):
            ray.get(look.remote(1))
        return seen == (hash("a"), "mine", "7")

    env = {"PYTHONHASHSEED": 1, "GLOO_SOCKET_IFNAME": "mine", "OMP_NUM_THREADS": 7}
    job = s.run(drive, runtime="ray", env=env, hang_timeout=18, max_restarts=0, warm=False)
    assert job.wait(PATIENCE) == [True]


def test_a_demand_that_no_node_can_meet_is_shown_and_a_ddp_job_can_follow(s):
    script = write("big.py", "import ray; ray.get(ray.remote(num_gpus=4)(lambda: 1).remote())")
    job = s.run(script, runtime="ray")
    until(lambda: (ray := ray_of(s)) and ray.shortfall)
    status = [sys.executable, "-m", "clustersession", "status", "--session", "ray"]
    assert "4 GPU" in " ".join(subprocess.check_output(status, text=True).split())
    job.cancel()
    ddp = s.run(["sh", "-c", "echo $RANK of $WORLD_SIZE"])
    ddp.wait(PATIENCE)
    assert sorted(printed(ddp)) == ["0 of 3", "1 of 3", "2 of 3"]


@pytest.mark.slow
def test_a_process_connects_to_each_of_two_sessions_and_one_outlives_the_other(s):
    program = """
        import clustersession as cs, ray
        def nodes():
            return ray.get(ray.remote(lambda: sum(n["Alive"] for n in ray.nodes())).remote())
        with cs.start(cs.Local(gpus=0), nodes=1, warm=False, name="other") as other:
            other.ray()
            print("other has", nodes())
        cs.attach("ray").ray()
        ray.init(address="auto", ignore_reinit_error=True)
        print("ray has", nodes())
    """
    said = subprocess.check_output([sys.executable, write("two.py", program)], text=True)
    assert re.findall(r"\w+ has \d", said) == ["other has 1", "ray has 3"]


@pytest.mark.slow
def test_rays_dashboard_answers_and_stopping_ray_keeps_the_nodes(s):
    verb = [sys.executable, "-m", "clustersession", "ray", "--session", "ray"]
    subprocess.run(verb, check=True)
    with urllib.request.urlopen(until(lambda: ray_of(s).dashboard, PATIENCE)) as page:
        assert b"Ray Dashboard" in page.read()
    job = spread(s)
    until(lambda: len(tasks_of(s)) == 3)
    workers = list(tasks_of(s).pid)
    finish(job)
    subprocess.run([*verb, "--stop"], check=True)
    until(lambda: not any(map(is_running, workers)))
    assert list(s.nodes().state) == ["ready"] * 3


def test_a_node_without_ray_is_named():
    hidden = write("hidden/ray.py", "raise ModuleNotFoundError(\"No module named 'ray'\")").parent
    env = {"PYTHONPATH": hidden.absolute()}
    with cs.start(cs.Local(gpus=0), nodes=1, warm=False, env=env) as session:
        with pytest.raises(cs.JobFailed, match=r"Ray on node-0 .*No module named 'ray'"):
            session.run(write("any.py", ""), runtime="ray").wait(PATIENCE)
        with pytest.raises(cs.ClusterError, match="No module named 'ray'"):
            session.ray()


def test_chaos_kills_as_many_nodes_as_asked_and_can_spare_the_head(light):
    job = light.run(["sleep", "600"])
    first = ranks_when(light, 3).node[0]
    light.chaos(every=0.05, count=6, seed=1, spare_head=True)
    until(lambda: len(messages(light, "kill")) == 6)
    assert ranks_when(light, 3, attempt=2).node[0] == first
    assert job.state == "running"
    with pytest.raises(cs.ClusterError, match="every must be"):
        light.chaos(every=0)
