"""The Kubernetes bed, as its administrator and as a user who has only the Role that we ship."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import psutil

from clustersession.providers.kubernetes.refusals import ROLE_FILE
from tests.isolation import until

FOLDER = Path(os.environ.get("KUBEBED_DIR", "/nonexistent"))
IMAGE = "bed.test/node:1"
NAMESPACE = "team"
VOLUME = FOLDER / "volume"  # Pods that mount it have it at the same path.
WITH_VOLUME = {
    "volumes": [{"name": "work", "persistentVolumeClaim": {"claimName": "work"}}],
    "containers": [{"volumeMounts": [{"name": "work", "mountPath": str(VOLUME)}]}],
}
_CREDENTIAL = "client.authentication.k8s.io/v1"


def admin(*words, body=None, namespace=NAMESPACE):
    argv = ["kubectl", f"--kubeconfig={FOLDER}/pki/admin.conf", f"--namespace={namespace}", *words]
    text = None if body is None else json.dumps(body)
    return subprocess.run(argv, input=text, check=True, stdout=subprocess.PIPE, text=True).stdout


def create(kind, name, namespace=NAMESPACE, api="v1", **fields):
    body = {"apiVersion": api, "kind": kind, "metadata": {"name": name}, **fields}
    admin("create", "--filename=-", body=body, namespace=namespace)


def pods(namespace=NAMESPACE):
    listed = json.loads(admin("get", "--raw", f"/api/v1/namespaces/{namespace}/pods"))
    return {pod["metadata"]["name"]: pod for pod in listed["items"]}


def plain_pod(**spec):
    """The spec of a pod that is not ours, and that the namespace admits."""
    confined = {
        "runAsNonRoot": True,
        "runAsUser": 1234,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    powerless = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    container = {"name": "main", "image": IMAGE, "securityContext": powerless}
    return {
        "containers": [{**container, **spec.pop("container", {})}],
        "securityContext": confined,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        **spec,
    }


def make_namespace(name, verbs=None):
    """One that is restricted, where the user has the shipped Role, or only these verbs on pods."""
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    create("Namespace", name, metadata={"name": name, "labels": labels})
    if verbs:
        admin(
            "create", "role", "clustersession", "--resource=pods", f"--verb={verbs}", namespace=name
        )
    else:
        admin("create", f"--filename={ROLE_FILE}", namespace=name)
    account = f"--serviceaccount={NAMESPACE}:user"
    admin("create", "rolebinding", "user", "--role=clustersession", account, namespace=name)


def prepare():
    """Makes the user's namespace and volume, and returns the user's token."""
    make_namespace(NAMESPACE)
    create("ServiceAccount", "user")
    VOLUME.mkdir()
    size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"]}
    path = {"path": str(VOLUME)}
    create("PersistentVolume", "work", spec={**modes, "capacity": size, "hostPath": path})
    create("PersistentVolumeClaim", "work", spec={**modes, "resources": {"requests": size}})
    return admin("create", "token", "user", "--duration=24h").strip()


def log_in(folder, token):
    """Writes a kubeconfig there, whose token comes from a credential plug-in, as in a cloud."""
    credential = {"apiVersion": _CREDENTIAL, "kind": "ExecCredential", "status": {"token": token}}
    (folder / "token.new").write_text(json.dumps(credential))
    (folder / "token.new").replace(folder / "token")
    plugin = {"apiVersion": _CREDENTIAL, "command": "cat", "args": [str(folder / "token")]}
    bed = {"server": "https://10.79.0.1:443", "certificate-authority": f"{FOLDER}/pki/ca.crt"}
    config = {
        "current-context": "team",
        "clusters": [
            {"name": "bed", "cluster": bed},
            {"name": "down", "cluster": {**bed, "server": "https://10.79.0.1:1"}},
        ],
        "users": [{"name": "user", "user": {"exec": {**plugin, "interactiveMode": "Never"}}}],
        "contexts": [
            {"name": "team", "context": {"cluster": "bed", "user": "user", "namespace": NAMESPACE}},
            {"name": "down", "context": {"cluster": "down", "user": "user"}},
        ],
    }
    if not (path := folder / "kubeconfig").exists():
        path.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
    return path


@contextlib.contextmanager
def stopped(daemon):
    script = Path(__file__).with_name("kubebed")
    subprocess.run([script, "stop", daemon], check=True)
    try:
        yield
    finally:
        subprocess.run([script, "start", daemon], check=True)
        until(_is_healthy)


def _is_healthy():
    argv = ["kubectl", f"--kubeconfig={FOLDER}/pki/admin.conf", "get", "--raw"]
    paths = ("/readyz", "/api/v1/nodes/bed/proxy/healthz")
    return all(
        subprocess.run([*argv, p], capture_output=True, check=False).returncode == 0 for p in paths
    )


def streams_of(controller):
    """A controller's `kubectl exec` processes."""
    found = []
    for child in psutil.Process(controller).children():
        with contextlib.suppress(psutil.Error):
            if "exec" in child.cmdline():
                found.append(child)
    return found


def evict(pod):
    """As `kubectl drain` does with each pod."""
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    url = f"/api/v1/namespaces/{NAMESPACE}/pods/{pod}/eviction"
    admin("create", "--raw", url, "--filename=-", body=body)
