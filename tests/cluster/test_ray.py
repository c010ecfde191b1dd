import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import clustersession as cs
from tests.cluster.bed import HOSTS, bed, provider
from tests.integration.helpers import PROGRAMS, messages, printed, ray_of, write
from tests.isolation import until

PATIENCE = 400
pytestmark = pytest.mark.timeout(2 * PATIENCE)


def unroutable(host):
    """How often a process there has aimed at an address outside the bed, which has no route."""
    names, counts = bed("on", host, "grep", "^Ip:", "/proc/net/snmp").splitlines()
    return int(counts.split()[names.split().index("OutNoRoutes")])


def tune(session, kind):
    script = shutil.copy(PROGRAMS / "tuning.py", ".")
    return session.run(script, args=[kind, Path("results").absolute()], runtime="ray")


@pytest.mark.slow
def test_tune_runs_ddp_trials_over_slurm_nodes_and_ray_never_reaches_outside():
    before = [unroutable(host) for host in HOSTS]
    with cs.start(provider("slurm"), nodes=3, warm=False) as s:
        job = tune(s, "ddp")
        until(lambda: len(job.logs(grep="^trained")) >= 4 or job.state == "failed", PATIENCE)
        until(lambda: ray_of(s).dashboard, PATIENCE)
        used, total = ray_of(s).usage.resources["CPU"]
        assert 8 <= used <= total == s.nodes().cpus.sum() == 12
        until(lambda: sorted(s.ranks().query("role.str.match('train/')")["rank"]) == [0, 0, 1, 1])
        Path("go").touch()
        job.wait(PATIENCE)
        assert "finished 2 of 2" in printed(job)
        lines = job.logs(grep="^trained")
    assert sorted(lines["rank"]) == [0, 0, 1, 1]
    results = [json.loads(text.partition(" ")[2]) for text in lines.text]
    assert len({(result["lr"], result["weight"]) for result in results}) == 2
    assert len({result["host"] for result in results}) == 3
    assert [unroutable(host) for host in HOSTS] == before
    subprocess.run(["testbed", "on", "n1", "bash", "-c", ": >/dev/udp/192.0.2.1/9"], check=False)
    assert unroutable("n1") > before[0]


@pytest.mark.slow
def test_population_based_training_finishes_every_trial_under_chaos():
    with cs.start(provider("slurm"), nodes=3, warm=False) as s:
        job = tune(s, "pbt")
        for kills in (1, 2):
            climbers = len(set(job.logs(grep="climbed").pid))
            until(lambda n=climbers: job.logs(grep="climbed").pid.nunique() >= max(3, n + 1), 300)
            s.chaos(every=0.1, count=1, seed=kills, spare_head=True)
            until(lambda n=kills: len(messages(s, "kill")) == n)
        Path("enough").touch()
        job.wait(PATIENCE)
        assert "finished 3 of 3" in printed(job)
        assert job.attempt == 1
        assert len(job.logs(grep="climbed to 1$")) < job.logs(grep="climbed").pid.nunique()


@pytest.mark.slow
@pytest.mark.usefixtures("unshared")
def test_a_process_uses_ray_where_only_ssh_reaches_the_nodes():
    program = """
        import clustersession as cs, ray, socket
        with cs.start(cs.SSH(["far"]), nodes=1, warm=False) as s:
            s.ray()
            print("ran on", ray.get(ray.remote(lambda: socket.gethostname()).remote()))
    """
    bed("cut", "login", "n4")
    said = subprocess.check_output([sys.executable, write("use.py", program)], text=True)
    assert re.findall(r"ran on \w+", said) == ["ran on n4"]


def test_another_version_on_one_node_is_named_before_ray_starts():
    write("other/sitecustomize.py", "import platform; platform.python_version = lambda: '3.11.99'")
    setup = f'[ "$(hostname)" != n2 ] || export PYTHONPATH={Path("other").absolute()}'
    with cs.start(cs.SSH(HOSTS[:2]), nodes=2, warm=False, setup=setup) as s:
        with pytest.raises(cs.JobFailed, match=r"node-\d has Ray \S+ on Python 3.11.99") as failure:
            s.run(write("any.py", ""), runtime="ray").wait(PATIENCE)
        assert failure.value.diagnosis.kind == "version_mismatch"
