import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import clustersession as cs
from clustersession.host.cpus import usable_cpus
from tests.integration.helpers import PATIENCE, PROGRAMS, messages, printed, ranks_when, write
from tests.isolation import until

SHOW_GPUS = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES; sleep 600"]


def test_load_is_that_of_the_whole_tree(light):
    busy = "ballast = b'x' * 200_000_000\nwhile True: pass"
    light.run(["sh", "-c", f'[ $RANK = 1 ] && {sys.executable} -c "{busy}"; sleep 600'])

    def peaks():
        most = light.metrics().groupby("rank")[["cpu_percent", "rss_bytes"]].max()
        return (
            [most]
            if len(most) == 3 and most.rss_bytes[1] > 2e8 and most.cpu_percent[1] > 20
            else None
        )

    [most] = until(peaks)
    assert most.cpu_percent[0] < 20
    assert most.rss_bytes[0] < 5e7
    assert light.metrics()[["gpu_percent", "gpu_memory_bytes"]].isna().all().all()


def test_reports_become_the_history(light):
    def report():
        cs.report(step=1, loss=0.5, time=3)
        cs.report(accuracy=float("inf"))

    job = light.run(report, nodes=1)
    job.wait(PATIENCE)
    history = job.history().drop(columns="time").fillna(-1)
    assert list(history) == [
        "attempt",
        "step",
        "rank",
        "world_size",
        "loss",
        "reported_time",
        "accuracy",
    ]
    assert history.values.tolist() == [[1, 1, 0, 1, 0.5, 3, -1], [1, 1, 0, 1, -1, -1, float("inf")]]
    with pytest.raises(cs.JobFailed, match="takes single numbers, but loss is 'high'"):
        light.run(lambda: cs.report(loss="high")).wait(PATIENCE)


@pytest.mark.parametrize(("nodes", "env"), [(1, {}), (3, {}), (1, {"OMP_NUM_THREADS": "7"})])
def test_ranks_share_the_cpus_unless_the_user_has_chosen(light, nodes, env):
    job = light.run(["sh", "-c", "echo $OMP_NUM_THREADS"], nodes=nodes, env=env)
    job.wait(PATIENCE)
    chosen = {**os.environ, **env}.get("OMP_NUM_THREADS")
    assert set(printed(job)) == {chosen or str(max(1, usable_cpus() // nodes))}


@pytest.fixture
def up(tmp_path, monkeypatch):
    """Starts a session from a process that sees the stand-in's four GPUs."""
    compiler = ["cc", "-shared", "-fPIC", "-o", "libnvidia-ml.so.1", PROGRAMS / "fake_nvml.c"]
    subprocess.run(compiler, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("FAKE_NVML", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def start(*options):
        command = [sys.executable, "-m", "clustersession", "up", "--no-warm", "--json", *options]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return done.stderr if done.returncode else cs.attach(json.loads(done.stdout)["name"])

    yield start
    for session in cs.sessions():
        session.stop()


def test_nodes_split_the_gpus_and_each_rank_has_its_own_figures(up):
    session = up("--nodes", "2")
    job = session.run(SHOW_GPUS)
    write("pid", str(ranks_when(session, 4).pid[0]))
    until(lambda: list(session.ranks().gpu_memory_scope) == ["rank", "device", "device", "device"])
    ranks = session.ranks()
    assert list(ranks.gpu_memory_bytes) == [12345, 2 << 30, 3 << 30, 4 << 30]
    assert list(ranks.gpu_percent.fillna(-1)) == [10, 20, 30, -1]
    assert printed(job, rank=2) == printed(job, rank=3) == ["GPU-20000000,GPU-30000000"]
    with pytest.raises(cs.BadInput, match="each takes 2 GPUs, and this machine has 4"):
        session.scale(3)
    with pytest.raises(cs.BadInput, match="3 ranks a node need a GPU each"):
        session.run(SHOW_GPUS, ranks_per_node=3)
    session.kill("node-0", replace=True)
    assert until(lambda: printed(job, node="node-2"))[0] == "GPU-00000000,GPU-10000000"


def test_the_users_own_list_of_gpus_is_never_widened(up, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,GPU-1,MIG-abc")
    assert "4 ranks need a GPU each, but this machine has 3" in up("--nodes", "4")
    session = up("--nodes", "3")
    job = session.run(SHOW_GPUS)
    until(lambda: list(session.ranks().gpu_percent.fillna(-1)) == [30, 20, -1])
    assert [until(lambda r=r: printed(job, rank=r)) for r in range(3)] == [
        ["2"],
        ["GPU-1"],
        ["MIG-abc"],
    ]


def test_a_hung_nvml_call_stops_nothing_else(up):
    session = up("--gpus", "1")
    session.run(SHOW_GPUS)
    until(lambda: session.ranks().gpu_percent.notna().any())
    Path("hang").touch()
    until(lambda: session.ranks().gpu_percent.isna().all())
    assert session.ranks().rss_bytes.notna().all()
    assert messages(session, "node_silent") == []


def test_jobs_side_by_side_share_the_cpus(light):
    light.run(["sleep", "600"], nodes=1)
    job = light.run(["sh", "-c", "echo $OMP_NUM_THREADS"], nodes=1)
    job.wait(PATIENCE)
    share = max(1, light.nodes().cpus[0] // 3)
    assert list(job.logs().text) == [os.environ.get("OMP_NUM_THREADS", str(share))]
