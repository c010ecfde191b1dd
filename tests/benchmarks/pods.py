"""Start-up and a deleted pod, in the Kubernetes bed."""

import functools
import os
import time
from pathlib import Path

import clustersession as cs
from tests.benchmarks.launchers import WORKLOAD, Run
from tests.benchmarks.local import ROUNDS, say, verdict
from tests.cluster.bed import host_of, provider
from tests.kubernetes import bed

NODES = 3


@functools.cache
def _log_in():
    os.environ["KUBECONFIG"] = str(bed.log_in(Path.cwd(), bed.prepare()))
    bed.VOLUME.chmod(0o777)
    os.chdir(bed.VOLUME)


def pods_start():
    _log_in()
    bare, ours = [], []
    for _ in range(ROUNDS):
        bare.append(_time_of_bare_pods())
        began = time.time()
        with cs.start(cs.Kubernetes(bed.IMAGE), nodes=NODES, warm=False):
            ours.append(time.time() - began)
    extra = say("cs.start, three pods", ours) - say("Three bare pods, until they are ready", bare)
    verdict(f"{extra:.2f} s more (at most 2)", extra <= 2)


def _time_of_bare_pods():
    pod = {"apiVersion": "v1", "kind": "Pod", "spec": bed.plain_pod()}
    items = [{**pod, "metadata": {"name": f"bare-{n}"}} for n in range(NODES)]
    began = time.time()
    body = {"apiVersion": "v1", "kind": "List", "items": items}
    bed.admin("create", "--filename=-", "--validate=false", body=body)
    bed.admin("wait", "--for=condition=Ready", "pods", "--all", "--timeout=120s")
    took = time.time() - began
    bed.admin("delete", "pods", "--all")
    return took


def deleted_pod():
    _log_in()
    times = []
    for _ in range(ROUNDS):
        with cs.start(provider("kubernetes"), nodes=NODES, auto_replace=False) as s:
            run = Run("elastic", "small")
            run.log.chmod(0o666)
            s.run(WORKLOAD, args=run.args)
            run.trains_at(NODES, 30)
            pod, struck = host_of(s, "node-2"), time.time()
            bed.admin("delete", "pod", pod, "--force", "--grace-period=0")
            times.append(run.trains_at(NODES - 1, 1, after=struck) - struck)
    verdict("under 2 s", say("From kubectl delete --force to the next step", times) < 2)


BENCHMARKS = (pods_start, deleted_pod)
