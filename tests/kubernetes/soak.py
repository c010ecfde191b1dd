"""`make soak-kubernetes`: what is too slow for `make test`. FAULTS and SEED vary the last test."""

import os
import random
import re
import shutil
from pathlib import Path

import pytest

import clustersession as cs
from clustersession.providers.kubernetes.scripts import ABANDONED_VARIABLE
from tests.cluster.bed import host_of, output, provider
from tests.integration.helpers import (
    FOREVER,
    PATIENCE,
    controller_pid,
    finish_with_the_plain_weights,
    kill_controller,
    messages,
    printed,
    ranks_when,
    train_on,
    write,
)
from tests.isolation import until
from tests.kubernetes import bed
from tests.kubernetes.engines import IMAGE, MOUNTS, PROGRAMS, after_a_kill_in, recipe
from tests.programs.training import train

APPTAINER = Path(__file__).parents[2] / ".venv-apptainer/bin"

pytestmark = pytest.mark.timeout(3600)


def test_ray_runs_tasks_on_every_pod():
    program = """
        import ray, socket
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On
        ray.init()
        host = ray.remote(lambda: socket.gethostname())
        asked = [host.options(scheduling_strategy=On(n["NodeID"], False)) for n in ray.nodes()]
        print(ray.cluster_resources()["CPU"], *sorted(ray.get([each.remote() for each in asked])))
    """
    with cs.start(cs.Kubernetes(bed.IMAGE), nodes=2, warm=False) as s:
        job = s.run(write("hosts.py", program), runtime="ray")
        job.wait(2 * PATIENCE)
        assert " ".join(["2.0", *s.nodes().host]) in printed(job)


def test_the_magics_start_pods_and_run_cells_on_them():
    program = f"""
        %load_ext clustersession
        %cluster up --image {bed.IMAGE} --nodes 2 --no-warm
        get_ipython().run_cell_magic("cluster", "", "import os; print(rank, os.uname().nodename)")
        %cluster down
    """
    said = output(Path(os.environ["VENV"], "bin/ipython"), write("cells.ipy", program))
    for rank, node in enumerate(("node-0", "node-1")):
        assert re.search(rf"{rank} cs-default-\w+-{node}", said)


def test_setup_finds_what_the_image_has_on_its_path():
    with cs.start(
        cs.Kubernetes(bed.IMAGE), warm=False, setup="export FOUND=$(which torchrun)"
    ) as s:
        job = s.run(["sh", "-c", "echo $FOUND; which python3"])
        job.wait(PATIENCE)
        assert printed(job) == [f"{os.environ['VENV']}/bin/{n}" for n in ("torchrun", "python3")]


def test_a_pod_that_the_kubelet_evicts_says_why_and_is_replaced():
    scratch = {
        "volumes": [{"name": "scratch", "emptyDir": {"sizeLimit": "1Mi"}}],
        "containers": [{"volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}]}],
    }
    with cs.start(cs.Kubernetes(bed.IMAGE, pod=scratch), nodes=2, warm=False) as s:
        s.run(FOREVER)
        s.shell("node-1", ["sh", "-c", "head -c 5M /dev/zero >/scratch/large"])
        [loss] = until(lambda: messages(s, "node_lost"))
        assert 'its pod was evicted from bed: Usage of EmptyDir volume "scratch" exceeds' in loss
        assert list(ranks_when(s, 2, attempt=2).node) == ["node-0", "node-2"]


def test_the_first_run_uses_the_links_of_the_start_and_a_quiet_pod_s_loss_is_no_warning(caplog):
    with cs.start(cs.Kubernetes(bed.IMAGE), warm=False) as s:
        streams = set(bed.streams_of(controller_pid(s)))
        assert len(streams) == 2
        job = s.run(["sh", "-c", "sleep 8; echo quiet; exec sleep 600"])
        job.wait_for(log="quiet", timeout=PATIENCE)
        assert streams <= set(bed.streams_of(controller_pid(s)))
        bed.admin("delete", "pod", host_of(s, "node-0"), "--force", "--grace-period=0")
        until(lambda: messages(s, "output_unchecked") + messages(s, "output_stranded"))
        assert messages(s, "output_stranded") == []
    assert "lost with it" not in caplog.text


def test_a_sidecar_does_not_keep_an_abandoned_pod_running():
    node = {"name": "node", "env": [{"name": ABANDONED_VARIABLE, "value": 6}]}
    command = ["sh", "-c", "trap exit TERM; sleep infinity & wait"]
    sidecar = {**bed.plain_pod()["containers"][0], "name": "proxy", "command": command}
    with cs.start(cs.Kubernetes(bed.IMAGE, pod={"containers": [node, sidecar]}), warm=False) as s:
        [(pod, agent)] = s.nodes()[["host", "pid"]].values
        assert "running" in bed.pods()[pod]["status"]["initContainerStatuses"][0]["state"]
        kill_controller(s)
        bed.admin("exec", pod, "--", "sh", "-c", f"kill -KILL {agent}")
        until(lambda: bed.pods()[pod]["status"]["phase"] == "Succeeded")


@pytest.mark.parametrize("may_read_events", [False, True])
def test_a_volume_that_cannot_be_mounted_is_shown_as_far_as_our_rights_allow(may_read_events):
    bed.make_namespace(namespace := f"events-{may_read_events}".lower())
    if may_read_events:
        bed.admin(
            "create", "role", "events", "--verb=list", "--resource=events", namespace=namespace
        )
        account = f"--serviceaccount={bed.NAMESPACE}:user"
        bed.admin("create", "rolebinding", "events", "--role=events", account, namespace=namespace)
    missing = {
        "volumes": [{"name": "keys", "secret": {"secretName": "keys"}}],
        "containers": [{"volumeMounts": [{"name": "keys", "mountPath": "/keys"}]}],
    }
    words = 'secret "keys" not found' if may_read_events else "kubectl describe pod"
    with cs.start(cs.Kubernetes(bed.IMAGE, namespace=namespace, pod=missing), wait=False) as s:
        until(lambda: words in "".join(s.nodes().detail))
    assert bed.pods(namespace) == {}


def test_a_node_that_is_killed_while_the_token_has_expired_loses_its_pod_later(tmp_path, token):
    with cs.start(cs.Kubernetes(bed.IMAGE), nodes=2, warm=False) as s:
        pod = host_of(s, "node-1")
        bed.log_in(tmp_path, "expired")
        s.kill("node-1", replace=True, timeout=PATIENCE)
        [problem] = until(lambda: messages(s, "release_failed"))
        assert f"its pod {pod} could not be deleted: your credentials" in problem
        until(lambda: "Log in to the cluster again; trying again" in "".join(s.nodes().detail))
        bed.log_in(tmp_path, token)
        until(lambda: pod not in bed.pods() and list(s.nodes().state) == ["ready"] * 2)


def test_a_new_controller_keeps_to_the_first_context_and_sees_what_it_has_missed(monkeypatch):
    with cs.start(cs.Kubernetes(bed.IMAGE), nodes=2, warm=False) as s:
        pod = host_of(s, "node-0")
        kill_controller(s)
        bed.admin("delete", "pod", pod, "--now")
        output("kubectl", "config", "use-context", "down")
        monkeypatch.setenv("KUBECONFIG", os.devnull)
        until(lambda: list(s.nodes().query("state == 'ready'").node) == ["node-1", "node-2"])
        assert messages(s, "node_lost") == [f"node-0 ({pod}) was lost: its pod no longer exists."]


def test_nodes_leave_nothing_in_a_container_that_already_runs(engine):
    flags = ["--detach", "--network=host", "--name=mine", *MOUNTS]
    output(engine, "run", *flags, IMAGE, "bash", "-c", "while :; do sleep 600 & wait; done")
    try:
        with after_a_kill_in(recipe(f"{engine} exec", NAME=["mine"])):
            assert "python" in output(engine, "top", "mine")
        until(lambda: "python" not in output(engine, "top", "mine"), 30)
    finally:
        output(engine, "kill", "mine")
        output(engine, "rm", "--force", "mine")


def test_nodes_run_in_an_apptainer_image(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{APPTAINER}")
    monkeypatch.setenv("APPTAINERENV_PREPEND_PATH", f"{os.environ['VENV']}/bin")
    shutil.copytree(bed.FOLDER / "node", tree := tmp_path / "tree", symlinks=True)
    output("apptainer", "--quiet", "build", image := tmp_path / "node.sif", tree)
    # As root it would ask for every capability, and a test machine may not have them all.
    words = ["--no-privs", f"--bind={','.join(PROGRAMS)}", str(image)]
    with after_a_kill_in(recipe("apptainer exec", IMAGE=words)):
        pass


@pytest.mark.usefixtures("on_volume")
def test_random_faults_leave_the_undisturbed_weights():
    rng = random.Random(int(os.environ.get("SEED", "0")))

    def restart(daemon):
        with bed.stopped(daemon):
            pass

    losses = [
        lambda pod: bed.admin("delete", "pod", pod, "--force", "--grace-period=0"),
        lambda pod: bed.admin("delete", "pod", pod, "--wait=false"),
        bed.evict,
    ]
    outages = [
        lambda: rng.choice(until(lambda: bed.streams_of(controller_pid(s)))).kill(),
        lambda: kill_controller(s),
        lambda: restart("kubelet"),
        lambda: restart("kube-apiserver"),
    ]
    with cs.start(provider("kubernetes"), nodes=3) as s:
        job = s.run(train)
        for _ in range(int(os.environ.get("FAULTS", "20"))):
            until(lambda: list(s.nodes().state) == ["ready"] * 3, 2 * PATIENCE)
            ranks_when(s, 3)
            train_on(job)
            hosts = list(s.nodes().host)
            if rng.random() < 0.5:
                rng.choice(outages)()
                until(lambda: list(s.nodes().state) == ["ready"] * 3)
                train_on(job)
                assert list(s.nodes().host) == hosts
            else:
                rng.choice(losses)(pod := rng.choice(hosts))
                until(lambda pod=pod: pod not in list(s.nodes().host), PATIENCE)
        finish_with_the_plain_weights(job)
        assert messages(s, "rank_failed") == messages(s, "resumed") == []
