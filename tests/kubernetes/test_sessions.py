"""The product on pods: what they are like inside, and that nothing is left of them."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import clustersession as cs
from clustersession.providers.kubernetes.scripts import ABANDONED_VARIABLE
from tests.cluster.bed import host_of
from tests.integration.helpers import PATIENCE, kill_controller, messages, printed, write
from tests.isolation import until
from tests.kubernetes import bed

SAVED_ON_WINDOWS = """\ufeff---
apiVersion: v1
kind: Pod
metadata:
  name: mine
  labels: {cost-centre: 0042}
spec:
  containers:
    - name: trainer
      image: bed.test/node:1
      command: ["sleep", "infinity"]
      env:
        - {name: COUNTRY, value: NO}
"""
REPORT = """
    import getpass, json, os, pathlib, shutil, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.tensor(int(pathlib.Path("number.txt").read_text()))
    dist.all_reduce(total)
    (pathlib.Path.home() / "cache").touch()
    pathlib.Path(f"result-{dist.get_rank()}").write_text(str(total.item()))
    shm = shutil.disk_usage("/dev/shm").total >> 20
    names = ("COUNTRY", "NVIDIA_VISIBLE_DEVICES")
    print(json.dumps([os.getuid(), getpass.getuser(), shm, *map(os.environ.get, names)]))
"""


def cli(*words, check=True):
    argv = [sys.executable, "-m", "clustersession", *words]
    return subprocess.run(argv, stdout=subprocess.PIPE, text=True, check=check).stdout


def test_scripts_cells_and_files_work_on_pods_that_the_command_line_has_made():
    Path("pod.yaml").write_text(SAVED_ON_WINDOWS, newline="\r\n")
    cli("up", "--pod", "pod.yaml", "--nodes", "2", "--cpus", "0.9", "--memory", "2G")
    s = cs.attach()
    assert {pod["metadata"]["labels"]["cost-centre"] for pod in bed.pods().values()} == {"0042"}
    assert list(s.nodes().cpus) == [1, 1]
    assert not any(s.doctor().problems)
    write("number.txt", "21")
    job = s.run(write("report.py", REPORT))
    job.wait(PATIENCE)
    assert list(map(json.loads, printed(job))) == [[1000, "user", 2048, "NO", "none"]] * 2
    assert [Path(f"result-{rank}").read_text() for rank in (0, 1)] == ["42", "42"]
    total = "import torch; x = torch.tensor(1); torch.distributed.all_reduce(x); x.item()"
    assert s.execute(total) == [2, 2]
    assert s.shell("node-0", ["sh", "-c", "(true &); exit 0"]) == 0
    zombies = "cat /proc/[0-9]*/status 2>/dev/null | grep -c zombie || true"
    until(lambda: bed.admin("exec", host_of(s, "node-0"), "--", "sh", "-c", zombies) == "0\n")
    cli("down")


def test_abandoned_pods_end_themselves_and_gc_removes_only_ours(monkeypatch, tmp_path):
    impatient = {"containers": [{"env": [{"name": ABANDONED_VARIABLE, "value": 6}]}]}
    s = cs.start(cs.Kubernetes(bed.IMAGE, pod=impatient), nodes=2, warm=False)
    [(left, agent), (kept, _)] = s.nodes()[["host", "pid"]].values
    original = bed.pods()[left]["metadata"]
    marks = {key: original[key] for key in ("labels", "annotations")}
    bed.create("Pod", "copy", metadata={"name": "copy", **marks}, spec=bed.plain_pod())
    assert [each["kept"] for each in json.loads(cli("gc", "kubernetes", "--json", "-y"))] == [
        True
    ] * 2

    kill_controller(s)
    bed.admin("exec", left, "--", "sh", "-c", f"kill -KILL {agent}")  # as after its idle hour
    until(lambda: bed.pods()[left]["status"]["phase"] == "Succeeded")
    assert bed.pods()[kept]["status"]["phase"] == "Running"

    [refusal] = until(lambda: messages(s, "node_failed") if s.nodes().size else None)
    assert "it was to replace node-0, and its pod has ended itself" in refusal
    until(lambda: set(bed.pods()) == {"copy", kept})

    kill_controller(s)
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("CLUSTERSESSION_HOME", str(tmp_path / "another"))
        assert kept in cli("gc", "kubernetes", "--yes")
    assert set(bed.pods()) == {"copy"}
    s.stop(timeout=PATIENCE)
    assert set(bed.pods()) == {"copy"}
    bed.admin("delete", "pod", "copy", "--now")


def test_a_hub_pod_starts_nodes_with_its_own_image_user_and_pull_secrets():
    tools = Path(tempfile.mkdtemp(dir=bed.VOLUME))
    tools.chmod(0o755)
    shutil.copy(shutil.which("kubectl"), tools)
    shutil.copytree(Path(cs.__file__).parent, tools / "clustersession")
    program = """if True:
        import clustersession as cs, subprocess
        with cs.start(cs.Kubernetes(), warm=False) as s:
            fields = "-o=jsonpath={.spec.containers[0].image} {.spec.imagePullSecrets[0].name} "
            subprocess.run(["kubectl", "get", "pod", s.nodes().host[0], fields])
            s.shell("node-0", ["id", "-u"])
    """
    [mounts], env = bed.WITH_VOLUME["containers"], {"JUPYTER_IMAGE": bed.IMAGE, "HOME": "/tmp"}
    env |= {"PYTHONPATH": str(tools), "PATH": f"{tools}:{os.path.dirname(sys.executable)}:/usr/bin"}
    container = {**mounts, "env": [{"name": name, "value": value} for name, value in env.items()]}
    spec = bed.plain_pod(
        container={**container, "workingDir": "/tmp"},
        volumes=bed.WITH_VOLUME["volumes"],
        serviceAccountName="user",
        imagePullSecrets=[{"name": "registry"}],
    )
    bed.create("Pod", "jupyter-ada", spec=spec)
    bed.admin("wait", "--for=condition=Ready", "pod/jupyter-ada", f"--timeout={PATIENCE}s")
    said = bed.admin("exec", "jupyter-ada", "--", "python3", "-c", program)
    assert said == f"{bed.IMAGE} registry 1234\n"
    bed.admin("delete", "pod", "jupyter-ada", "--now")
