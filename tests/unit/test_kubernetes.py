"""The Kubernetes provider's settings, manifests and sentences, which need no cluster."""

import json
import os
import re
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import clustersession as cs
from clustersession.agent import unattended
from clustersession.frontends.jupyter.views import forms
from clustersession.model.errors import Hopeless
from clustersession.model.specs import Allocation
from clustersession.providers.kubernetes import manifest, refusals
from clustersession.providers.kubernetes.kubectl import KubectlError
from clustersession.providers.kubernetes.pods import Pod
from clustersession.scheduler.events import Lost
from tests.unit.test_scheduler_clusters import running

CLEAN = """\
apiVersion: v1
kind: Pod
spec:
  nodeSelector:
    pool: "010"
  containers:
    - name: trainer
      env:
        - name: CITY
          value: Zürich
      volumeMounts:
        - name: data
          mountPath: /data
  volumes:
    - name: data
      persistentVolumeClaim:
        claimName: images
"""
TREE = yaml.safe_load(CLEAN)
JOB = {"kind": "Job", "spec": {"backoffLimit": 2, "template": {"spec": TREE["spec"]}}}
SAME = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "trailing-space": CLEAN.replace("\n", " \t\n\t\n").encode(),
    "markers": f"# Ours\n---\n{CLEAN}---\n# nothing more\n".encode(),
    "indented": textwrap.indent(CLEAN, "    ").encode(),
    "unquoted": CLEAN.replace('"010"', "010").encode(),
    "spec-alone": textwrap.dedent(CLEAN.partition("spec:\n")[2]).encode(),
    "empty-headings": f"{CLEAN}  tolerations:\n  securityContext:\nmetadata:\n".encode(),
    "json-with-tabs": json.dumps(TREE, indent="\t").encode(),
    "job": yaml.safe_dump(JOB).encode(),
    "list": yaml.safe_dump({"kind": "List", "items": [TREE]}).encode(),
}
BOMB = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30))
REFUSED = {
    "a tab, and YAML takes only spaces": CLEAN.replace("  nodeSelector", "\tnodeSelector"),
    "not a plain one in line 5": CLEAN.replace("    pool", "\xa0\xa0\xa0\xa0pool"),
    "curly quotation mark in line 5": CLEAN.replace('"010"', "\u201c010\u201d"),
    "'volumes' a second time in line 18": CLEAN + "  volumes: []\n",
    "has 2 documents": f"kind: PersistentVolumeClaim\n---\n{CLEAN}",
    "is empty": "# nothing\n",
    "its kind is 'Service'": "kind: Service\nspec: {ports: []}",
    "'tolerations' is beside 'spec'": CLEAN + "tolerations: []\n",
    "'volumeMounts' belongs to a container": "volumeMounts: []",
    "'containers' must be a list": "containers: {name: a}",
    "has a command that would never run": "containers: [{command: [python, train.py]}]",
    "must be whole seconds above 0, not '10m'": (
        "containers: [{env: [{name: CLUSTERSESSION_POD_TIMEOUT, value: 10m}]}]"
    ),
    "not a list": "- a\n- b\n",
    "not valid YAML in line 1": "a: !!python/object/apply:os.getpid []",
    "far larger or deeper": BOMB,
    "larger than 1 MiB": "#" * (2 << 20),
}


@pytest.fixture(autouse=True)
def _outside_a_hub(monkeypatch, tmp_path):
    for name in ("JUPYTER_IMAGE", "JUPYTER_IMAGE_SPEC", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CLUSTERSESSION_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def manifest_for(pod=None, resources=None, session="Big_Run.2", avoid=()):
    spec = cs.Kubernetes("image:1", pod=pod)
    assert cs.Kubernetes(**json.loads(json.dumps(vars(spec)))) == spec  # as a controller reads it
    request = manifest.PodRequest(
        session, "0123456789", spec.image, resources or {}, None, spec.pod
    )
    return manifest.manifest_of(request, "node-7", avoid)


@pytest.mark.parametrize("saved", SAME)
def test_a_pod_file_means_the_same_however_it_was_saved(saved):
    Path("pod.yaml").write_bytes(SAME[saved])
    assert manifest_for(Path("pod.yaml")) == manifest_for(TREE)


@pytest.mark.parametrize("cause", REFUSED)
def test_a_pod_file_that_cannot_be_meant_is_refused_with_the_cause(cause):
    Path("pod.yaml").write_text(REFUSED[cause])
    with pytest.raises(cs.BadInput, match=f"^The pod file pod.yaml .*{re.escape(cause)}"):
        cs.Kubernetes("image:1", pod="pod.yaml")


def test_a_patch_adds_to_the_node_s_container_whatever_it_calls_that():
    pod = manifest_for(TREE, {"cpu": "2"})
    [container] = pod["spec"]["containers"]
    assert pod["metadata"]["name"] == "cs-big-run-2-0123456789-node-7"
    assert (container["name"], container["image"]) == ("trainer", "image:1")
    assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/dev/shm", "/data"]
    assert container["resources"] == {"requests": {"cpu": "2"}, "limits": {"cpu": "2"}}
    assert {each["name"] for each in container["env"]} == {"CITY", "NVIDIA_VISIBLE_DEVICES"}
    assert len(manifest_for(session="x" * 60)["metadata"]["name"]) <= 63


def test_a_sidecar_keeps_its_command_and_null_removes_a_default():
    sidecar = {"name": "proxy", "image": "proxy:1", "command": ["serve"]}
    patch = {"containers": [sidecar, {"name": "node"}], "securityContext": {"runAsUser": None}}
    spec = manifest_for({**patch, "restartPolicy": "Always"})["spec"]
    assert [each["name"] for each in spec["containers"]] == ["node"]
    assert spec["initContainers"] == [{**sidecar, "restartPolicy": "Always"}]  # ends with the node
    assert spec["securityContext"].keys() == {"runAsNonRoot", "seccompProfile"}
    assert spec["restartPolicy"] == "Never"
    as_root = manifest_for({"securityContext": {"runAsUser": 0}})
    assert "runAsNonRoot" not in as_root["spec"]["securityContext"]


def test_a_pod_saved_from_a_cluster_ties_ours_to_nothing_of_its_own():
    token = {"name": "kube-api-access-x7k2p"}
    labels = {"team": "vision", "pod-template-hash": "5d9c", manifest.SESSION_LABEL: "other"}
    metadata = {"name": "a", "uid": "1", "namespace": "ml", "labels": labels, "finalizers": ["f"]}
    container = {"image": "saved:2", "volumeMounts": [token], "livenessProbe": {"tcpSocket": {}}}
    spec = {"nodeName": "gpu07", "volumes": [token], "containers": [container]}
    saved = {"metadata": metadata, "spec": spec, "status": {"phase": "Running"}}
    provider = cs.Kubernetes(pod=saved)
    assert (provider.image, provider.namespace) == ("saved:2", "ml")
    assert provider.pod == {
        "metadata": {"namespace": "ml", "labels": {"team": "vision"}},
        "spec": {"containers": [{"image": "saved:2", "name": "node"}]},
    }


@pytest.mark.parametrize("resource", ["nvidia.com/gpu", "nvidia.com/mig-1g.10gb"])
def test_a_pod_with_gpus_may_run_on_their_machines_and_sees_them(resource):
    own = {"key": "spot", "operator": "Exists"}
    patch = {"tolerations": [own], "containers": [{"resources": {"limits": {resource: 2}}}]}
    spec = manifest_for(patch)["spec"]
    assert [each["key"] for each in spec["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert "env" not in spec["containers"][0]


def test_a_replacement_prefers_another_machine_than_one_that_keeps_failing():
    affinity = manifest_for(avoid={"gpu07"})["spec"]["affinity"]["nodeAffinity"]
    [term] = affinity["preferredDuringSchedulingIgnoredDuringExecution"]
    wanted = {"key": "metadata.name", "operator": "NotIn", "values": ["gpu07"]}
    assert term["preference"] == {"matchFields": [wanted]}


def test_sizes_are_written_as_kubernetes_reads_them():
    provider = cs.Kubernetes("a", cpus="1500m", memory="64G")
    assert (provider.cpus, provider.memory) == ("1.5", "65536Mi")
    assert [cs.Kubernetes(cpus=n).cpus for n in (100, 0.5, 8.0)] == ["100", "0.5", "8"]


@pytest.mark.parametrize(
    "settings",
    [
        *({"image": bad} for bad in ("", "two words", "-flag", 3)),
        *({"cpus": bad} for bad in (0, -1, "many", True, float("nan"))),
        *({"memory": bad} for bad in (64, "lots")),
        *({"namespace": bad} for bad in ("../other", "Team")),
        {"gpus": 1.5},
        {"queue": "a,b"},
        {"pod": 7},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(cs.BadInput, match=f"^{next(iter(settings))} must be"):
        cs.Kubernetes(**settings)


def test_what_is_missing_on_this_machine_is_named_before_a_session_is_made(monkeypatch, tmp_path):
    def refusal(config=None, **settings):
        if config is not None:
            (kubectl := tmp_path / "kubectl").write_text(f"#!/bin/sh\necho '{json.dumps(config)}'")
            kubectl.chmod(0o755)
        with pytest.raises(cs.BadInput) as refused:
            cs.start(cs.Kubernetes(**{"image": "a", **settings}))
        return str(refused.value)

    monkeypatch.setenv("PATH", str(tmp_path))
    known = {"contexts": [{"name": "production", "context": {}}]}
    assert "needs image" in refusal(image=None)
    assert "'kubectl' was not found" in refusal()
    assert "did you mean 'production'?" in refusal(known, context="prodution")
    assert "no current context" in refusal(known)
    assert "knows no cluster" in refusal({"contexts": None})
    if not os.path.exists("/var/run/secrets/kubernetes.io"):
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "10.79.1.1")
        assert "singleuser.serviceAccountName" in refusal({})
    assert cs.sessions() == []


def test_the_panel_s_form_and_a_profile_make_the_same_provider(monkeypatch, tmp_path):
    monkeypatch.setenv("JUPYTER_IMAGE", "hub/lab:3")
    Path("pod.yaml").write_text(CLEAN)
    Path("clustersession.toml").write_text('[k]\nprovider="kubernetes"\ncpus=0.5\npod="pod.yaml"')
    typed = {"image": "", "cpus": "0.5", "pod": json.dumps(TREE)}
    provider = forms.provider_of("kubernetes", typed, tmp_path)
    monkeypatch.chdir("/")
    assert provider == forms.provider_of("k", {}, tmp_path)
    assert (provider.image, provider.cpus) == ("hub/lab:3", "0.5")
    with pytest.raises(forms.FieldError) as refused:
        forms.read("kubernetes", {**typed, "memory": "lots"}, tmp_path)
    assert refused.value.field == "memory"


def pod_that(is_deleted=False, **status):
    raw = manifest_for()
    raw["spec"]["nodeName"] = "gpu07"
    return Pod({**raw, "status": status}, is_deleted)


def test_a_busy_registry_is_waited_for_and_a_missing_image_is_not():
    def pulling(message):
        waiting = {"waiting": {"reason": "ErrImagePull", "message": message}}
        return pod_that(containerStatuses=[{"name": "node", "image": "a:1", "state": waiting}])

    assert pulling("pull QPS exceeded").is_pull_delayed
    assert not pulling("a:1: not found").is_pull_delayed
    assert pulling("429 Too Many Requests").obstacle(may_pull_later=True).endswith("trying again")
    with pytest.raises(Hopeless, match="a:1 cannot be pulled"):
        pulling("a:1: not found").obstacle(may_pull_later=False)


def test_a_pod_s_end_is_told_in_the_words_of_whoever_ended_it():
    low = "The node was low on resource: memory. "
    assert pod_that(phase="Failed", reason="Evicted", message=low).ending() == (
        "its pod was evicted from gpu07: The node was low on resource: memory"
    )
    kueue = {"type": "TerminationTarget", "status": "True", "message": "Preempted by job b"}
    assert pod_that(True, conditions=[kueue]).ending() == "its pod is evicted (Preempted by job b)"
    assert pod_that(conditions=[{**kueue, "status": "False"}]).warning() is None


@pytest.mark.parametrize(
    ("stderr", "may_pass"),
    [
        ("Unable to connect to the server: net/http: TLS handshake timeout", True),
        ("Error from server (InternalError): failed calling webhook", True),
        ('Error from server (Forbidden): User "a" cannot create resource "pods"', True),
        ('Error from server: admission webhook "policy" denied the request: no', False),
        ('Warning: old\nThe pods "a" is invalid: : ValidatingAdmissionPolicy denied', False),
    ],
)
def test_an_outage_is_told_from_a_refusal(stderr, may_pass):
    assert refusals.may_pass(KubectlError(stderr)) == may_pass


@pytest.mark.parametrize("kind", ["ordinary", "elastic"])
def test_a_job_that_keeps_filling_its_pods_memory_gives_up(kind):
    world = running(kind, nodes=2)
    for _ in range(10):
        if world.job.state == "running":
            world.event(Lost(world.view.ranks[-1].node, None, "it ran out of memory (OOMKilled)"))
            world.settle()
    assert (world.job.state, world.job.diagnosis.kind) == ("failed", "host_oom")
    assert 1 < world.kinds().count("node_lost") < 10


def test_the_guide_shows_the_role_that_is_shipped_and_a_patch_that_works():
    guide = Path(__file__).parents[2] / "docs/guides/kubernetes.md"
    role, patch = re.findall(r"```yaml\n(.*?)```", guide.read_text(), re.DOTALL)
    assert role == refusals.ROLE_FILE.read_text()
    [container] = manifest_for(patch)["spec"]["containers"]
    assert {"name": "data", "mountPath": "/data"} in container["volumeMounts"]


@pytest.mark.parametrize(
    ("hold_hours", "has_results", "ends_after_hours"),
    [(72, True, 72), (72, False, 1), (0, True, 1)],
)
def test_a_pod_waits_longer_for_a_controller_while_it_has_a_finished_run(
    monkeypatch, hold_hours, has_results, ends_after_hours
):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(unattended, "time", SimpleNamespace(monotonic=lambda: clock.now))
    allocation = Allocation("pod", disposable=True, hold_seconds=3600 * hold_hours)
    config = SimpleNamespace(allocation=allocation, session_folder="/", node="n", copies="/none")
    uplink = SimpleNamespace(linked=False, spool=SimpleNamespace(last=0, forgotten=0))
    status = SimpleNamespace(workers=[SimpleNamespace(exit=0)] if has_results else [])
    agent = unattended.Unattended(config, SimpleNamespace(identity="n-1"), uplink, lambda: status)
    while not agent.may_end:
        clock.now += 30
        agent.note(is_working=False)
    assert clock.now == 3600 * ends_after_hours
