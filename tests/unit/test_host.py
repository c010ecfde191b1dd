import io
import os
import sys
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest

import clustersession as cs
from clustersession.host import processes
from clustersession.host.cpus import cgroup_limits
from clustersession.host.folders import private_folder
from clustersession.model.durations import seconds
from clustersession.model.errors import BadInput, ClusterError
from clustersession.transport import bootstrap


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/cpu.max": "250000 100000",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000",
        },
        {
            "proc/self/cgroup": "5:cpuset:/\n4:cpu,cpuacct:/job\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "300000",
            "sys/fs/cgroup/cpu/job/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_a_quota_anywhere_above_us_counts(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_limits(tmp_path) == [3]


def test_proc_is_read_as_psutil_reads_it():
    ours, theirs = processes.look(os.getpid()), psutil.Process()
    assert (ours.parent, ours.session, ours.zombie) == (theirs.ppid(), os.getsid(0), False)


def test_another_system_is_refused_as_a_client_and_as_a_node(monkeypatch, tmp_path):
    monkeypatch.setenv("CLUSTERSESSION_HOME", str(tmp_path))
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(sysname="Darwin"))
    with pytest.raises(ClusterError, match="needs Linux, and this is Darwin"):
        cs.start()
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"{}\n")))
    with pytest.raises(SystemExit, match="it runs Darwin"):
        bootstrap.main()


def test_a_planted_link_is_not_used_as_a_private_folder(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(ClusterError, match="not safe"):
        private_folder(tmp_path / "link")


@pytest.mark.parametrize(
    "text", [5400, "5400", "1.5h", "1h 30m", "90 min", "01:30:00", timedelta(0, 5400)]
)
def test_a_time_reads_the_same_however_it_is_written(text):
    assert seconds(text, "timeout") == 5400


@pytest.mark.parametrize("text", ["", "soon", "1:30", "5 months", -1, float("nan"), True])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(BadInput, match="timeout must be"):
        seconds(text, "timeout")
