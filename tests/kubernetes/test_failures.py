"""Each way in which a pod fails has its sentence."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

import clustersession as cs
from tests.cluster.bed import host_of
from tests.integration.helpers import FOREVER, PATIENCE, messages, ranks_when, write
from tests.isolation import until
from tests.kubernetes import bed

FROM_SECRET = {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "hf"}}}


def start(nodes=1, wait=True, **settings):
    provider = cs.Kubernetes(**{"image": bed.IMAGE, **settings})
    return cs.start(provider, nodes=nodes, warm=False, wait=wait, timeout=PATIENCE)


def detail_with(session, words):
    return until(lambda: next((each for each in session.nodes().detail if words in each), None))


@pytest.mark.parametrize(
    ("settings", "sentence"),
    [
        ({"image": "bed.test/typo:1"}, "the image bed.test/typo:1 cannot be pulled"),
        (
            {"image": "bed.test/no-python:1"},
            "the image bed.test/no-python:1 has no python3",
        ),
        ({"image": "bed.test/pause:1"}, "the image bed.test/pause:1 cannot run `sh`"),
        ({"context": "down"}, "the cluster of the context 'down' does not answer"),
        ({"namespace": "default"}, "you lack the rights to create pods, get pods, .* 'default'"),
        ({"pod": {"hostPID": True}}, "does not admit its pod, which violates PodSecurity.*hostPID"),
        ({"pod": {"toleration": []}}, 'not valid: unknown field "spec.toleration". Check pod='),
        ({"pod": {"dnsPolicy": "Mine"}}, "not valid: spec.dnsPolicy: Unsupported value"),
        ({"pod": {"containers": [{"env": [FROM_SECRET]}]}}, 'secret "keys" not found'),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value[:30],
)
def test_a_pod_that_can_never_run_fails_the_start_at_its_first_try(settings, sentence):
    with pytest.raises(cs.ClusterError, match=f"^node-.* could not start: .*{sentence}") as failure:
        start(**settings)
    assert not isinstance(failure.value, cs.Timeout)
    assert len(messages(cs.attach(), "node_requested")) <= 2


def test_no_pod_is_made_that_could_not_be_reached_or_deleted():
    bed.make_namespace("narrow", verbs="create,get,list,watch")
    with pytest.raises(cs.ClusterError, match="rights to delete pods, create pods/exec in") as no:
        start(namespace="narrow")
    assert Path(str(no.value).split()[-1].rstrip(".")).name == "role.yaml"
    assert bed.pods("narrow") == {}


def test_credentials_that_have_expired_fail_the_start(tmp_path):
    bed.log_in(tmp_path, "expired")
    with pytest.raises(cs.ClusterError, match=r"may have expired.*Log in to the cluster again"):
        start()


def test_a_quota_refuses_more_nodes_at_once_and_lets_a_replacement_wait_for_room():
    bed.make_namespace("small")
    bed.admin("create", "quota", "cap", "--hard=pods=1,requests.memory=8Gi", namespace="small")
    until(lambda: bed.admin("get", "quota", "-o=jsonpath={..used}", namespace="small"))
    with pytest.raises(
        cs.ClusterError, match=r"must specify requests.memory.*Pass cpus= and memory="
    ):
        start(namespace="small")
    with start(namespace="small", memory="1G") as s:
        s.kill("node-0", replace=True, timeout=PATIENCE)
        until(lambda: list(s.nodes().query("state == 'ready'").node) == ["node-1"])
        with pytest.raises(
            cs.ClusterError, match=r"'small' has no room for it \(exceeded quota: cap"
        ):
            s.scale(2, timeout=PATIENCE)
    assert bed.pods("small") == {}


def test_a_pod_that_fits_nowhere_says_what_is_short_and_is_withdrawn():
    with start(cpus=999, gpus=2, wait=False) as s:
        detail = detail_with(s, "no machine fits")
        assert "Insufficient cpu" in detail
        assert "Insufficient nvidia.com/gpu" in detail


def test_a_kueue_queue_is_shown_until_it_admits_the_pod():
    """Kueue's webhook would add this gate, and its controller remove it."""
    gated = {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}
    with start(queue="research", pod=gated, wait=False) as s:
        assert detail_with(s, "queue") == "waiting in the Kueue queue 'research'"
        [(name, pod)] = bed.pods().items()
        assert pod["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"
        bed.admin("patch", "pod", name, "--type=merge", '--patch={"spec":{"schedulingGates":null}}')
        until(lambda: list(s.nodes().state) == ["ready"])
        assert messages(s, "queue_unused") == []


def test_a_preemption_is_a_warning_and_results_are_fetched_in_its_grace_period():
    bed.create("PriorityClass", "urgent", api="scheduling.k8s.io/v1", value=1000)
    node = json.loads(bed.admin("get", "node", "bed", "--output=json"))
    most = 0.6 * int(node["status"]["allocatable"]["cpu"])
    script = write(
        "saves.py",
        """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (open("saved", "w").write("all"), sys.exit()))
        print("running", flush=True)
        time.sleep(600)
        """,
    )
    with start(cpus=round(most, 1), queue="research") as s:
        assert "Kueue does not manage pods" in messages(s, "queue_unused")[0]
        s.run(script).wait_for(log="running", timeout=PATIENCE)
        preempted, needs = (
            host_of(s, "node-0"),
            {"resources": {"requests": {"cpu": round(most, 1)}}},
        )
        bed.create("Pod", "urgent", spec=bed.plain_pod(container=needs, priorityClassName="urgent"))
        [warning] = until(lambda: messages(s, "preempted"))
        assert "its pod must make way for one of a higher priority" in warning
        until(lambda: preempted not in bed.pods())
        assert Path("saved").read_text() == "all"
        assert messages(s, "node_lost") == messages(s, "output_stranded") == []
        bed.admin("delete", "pod", "urgent", "--now", "--wait=false")
        assert list(ranks_when(s, 1, attempt=2).node) == ["node-1"]


HOG = "import itertools; hoard = [b'x' * (8 << 20) for _ in itertools.count()]"


def test_a_rank_that_runs_out_of_memory_is_named():
    with start(memory="300M") as s, pytest.raises(cs.JobFailed, match="too much memory") as failure:
        s.run(["python3", "-c", HOG], max_restarts=0).wait(PATIENCE)
    assert failure.value.diagnosis.kind == "host_oom"


def test_a_pod_that_runs_out_of_memory_as_a_whole_fails_its_job_and_is_replaced():
    """Under cgroup v2 the kernel kills the whole container. The bed has v1, so we do that."""
    with start(nodes=2, memory="300M") as s:
        job = s.run(FOREVER, max_restarts=0)
        ranks_when(s, 2)
        pod = host_of(s, "node-1")
        bed.admin("exec", pod, "--", "sh", "-c", f'python3 -c "{HOG}" || true')
        os.kill(main_process_of(pod), signal.SIGKILL)
        with pytest.raises(cs.JobFailed, match=r"ran out of memory .*300 MiB") as failure:
            job.wait(PATIENCE)
        assert (failure.value.diagnosis.kind, failure.value.diagnosis.node) == (
            "host_oom",
            "node-1",
        )
        until(lambda: list(s.nodes().query("state == 'ready'").node) == ["node-0", "node-2"])


def main_process_of(pod):
    for process in psutil.process_iter(["cmdline"]):
        is_main = "termination-log" in "".join(process.info["cmdline"] or ())
        if is_main and process.environ().get("HOSTNAME") == pod:
            return process.pid
    raise AssertionError(f"{pod} does not run")
