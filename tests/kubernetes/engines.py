"""Real Docker and Podman, with an image built here, and the manual's recipes for them."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import clustersession as cs
from clustersession.host import pid_file
from tests.cluster.bed import output
from tests.integration.helpers import (
    FOREVER,
    PATIENCE,
    kill_controller,
    messages,
    ranks_when,
    write,
)
from tests.isolation import is_running, processes_with, until
from tests.kubernetes import bed

GUIDE = Path(__file__).parents[2] / "docs/guides/environment.md"
IMAGE = "localhost/node:1"
# The image has only links into /usr. Like a pod, a container gets its programs from the host.
PROGRAMS = dict.fromkeys(["/usr", "/etc/alternatives", sys.base_prefix, sys.prefix])
MOUNTS = [f"--volume={path}:{path}:ro" for path in PROGRAMS]


PODMAN_SETTINGS = """
    [containers]
    default_ulimits = []
    default_sysctls = []
    [engine]
    cgroup_manager = "cgroupfs"
    events_logger = "none"
    runtime = "runc"
    conmon_path = ["{tools}/bin/conmon"]
    [engine.runtimes]
    runc = ["{tools}/sbin/runc"]
"""


@contextlib.contextmanager
def engine_with_image(name, folder):
    daemon = None
    output("tar", "-C", bed.FOLDER / "node", "-cf", folder / "image.tar", ".")
    with pytest.MonkeyPatch.context() as patch:
        if name == "docker":
            (folder / "daemon.json").write_text("{}")
            flags = ["--iptables=false", "--ip-forward=false", "--bridge=none"]
            flags += [f"--config-file={folder}/daemon.json", "--oom-score-adjust=0"]
            with open(bed.FOLDER / "log/dockerd", "w") as log:
                daemon = subprocess.Popen(["dockerd", *flags], stdout=log, stderr=log)
            info = ["docker", "info"]
            until(lambda: subprocess.run(info, capture_output=True, check=False).returncode == 0)
        else:
            tools = f"{os.environ['KUBE_TOOLS']}/root/usr"
            settings = write(folder / "containers.conf", PODMAN_SETTINGS.format(tools=tools))
            patch.setenv("CONTAINERS_CONF", str(settings))
            policy = bed.FOLDER / "home/.config/containers/policy.json"
            policy.parent.mkdir(parents=True, exist_ok=True)
            policy.write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        path = f"--change=ENV PATH={sys.prefix}/bin:/usr/bin"
        output(name, "import", path, folder / "image.tar", IMAGE)
        yield
    if daemon:
        daemon.terminate()
        daemon.wait()


def recipe(beginning, **names):
    """The guide's own words, with these in place of its capitals."""
    [found] = re.findall(rf"^\| .*`({beginning} [^`]*)`", GUIDE.read_text(), re.M)
    return [each for word in found.split() for each in names.get(word, [word])]


def containers(engine):
    return output(engine, "ps", "--all", "--quiet").split()


@contextlib.contextmanager
def after_a_kill_in(wrapper):
    """Bytes cross, and a new controller finds the nodes. Yields the ranks' first cgroups."""
    with cs.start(cs.Local(gpus=0), nodes=2, warm=False, wrapper=wrapper, timeout=PATIENCE) as s:
        noise = bytes(range(256)) * 64
        job = s.run(lambda data: (data[::-1], os.path.exists("/etc/debian_version")), args=[noise])
        assert job.wait(PATIENCE) == [(noise[::-1], False)] * 2
        job = s.run(FOREVER)
        ranks_when(s, 2)
        ranks = [until(lambda r=rank: processes_with("RANK", r))[0].pid for rank in (0, 1)]
        cgroups = [Path(f"/proc/{pid}/cgroup").read_text() for pid in ranks]
        kill_controller(s)
        s.kill("node-1", timeout=PATIENCE)
        assert not is_running(ranks[1])
        assert list(ranks_when(s, 1, attempt=2).node) == ["node-0"]
        assert messages(s, "node_lost") == messages(s, "release_failed") == []
        yield cgroups
    until(lambda: not pid_file.marked_processes())
