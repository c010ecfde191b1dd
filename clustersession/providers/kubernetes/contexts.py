"""Which cluster and namespace a session uses. They are fixed when it starts."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from clustersession.model.errors import BadInput
from clustersession.model.words import suggestion

_FILE = "kubernetes.json"  # in the session's folder
_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_VIEW_SECONDS = 60.0


@dataclass(frozen=True)
class KubeContext:
    kubectl: str
    kubeconfig: str  # as in $KUBECONFIG
    name: str | None  # None is the cluster of the pod that we run in
    namespace: str

    def __str__(self) -> str:
        return f"{self.name}/{self.namespace}" if self.name else self.namespace


def hub_image() -> str | None:
    """The image that JupyterHub has started us in."""
    return os.environ.get("JUPYTER_IMAGE") or os.environ.get("JUPYTER_IMAGE_SPEC") or None


def check_namespace(name: object) -> None:
    if name is not None and not (
        isinstance(name, str) and re.fullmatch(r"[a-z\d]([a-z\d-]{0,61}[a-z\d])?", name)
    ):
        raise BadInput(f"namespace must be up to 63 small letters, digits and '-', not {name!r}.")


def resolve(name: str | None, namespace: str | None, folder: str) -> KubeContext:
    """What kubectl would use if it ran in `folder` now. It asks no cluster."""
    if (found := shutil.which("kubectl")) is None:
        raise BadInput("The program 'kubectl' was not found. Install it, and put it on your PATH.")
    listed = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    files = os.pathsep.join(os.path.join(folder, f) for f in listed.split(os.pathsep) if f)
    kubectl = os.path.abspath(found)
    config = _view(kubectl, files)
    known = {each["name"]: each["context"] for each in config.get("contexts") or ()}
    if name := name or config.get("current-context"):
        if name not in known:
            raise BadInput(f"kubectl has no context {name!r}{suggestion(name, known)}")
        namespace = namespace or known[name].get("namespace") or "default"
        return KubeContext(kubectl, files, name, namespace)
    _check_in_pod(files, list(known))
    # With no file of settings, kubectl takes the pod's service account, whatever is written later.
    namespace = namespace or (_SERVICE_ACCOUNT / "namespace").read_text().strip()
    return KubeContext(kubectl, os.devnull, None, namespace)


def fixed(session_folder: Path, name: str | None, namespace: str | None, cwd: str) -> KubeContext:
    """The session's first controller resolves it, and later ones find it stored."""
    if (context := stored(session_folder)) is None:
        context, draft = resolve(name, namespace, cwd), session_folder / f"{_FILE}.new"
        draft.write_text(json.dumps(asdict(context)))
        draft.replace(session_folder / _FILE)
    return context


def stored(session_folder: Path) -> KubeContext | None:
    path = session_folder / _FILE
    return KubeContext(**json.loads(path.read_text())) if path.exists() else None


def _view(kubectl: str, files: str) -> Any:
    try:
        viewed = subprocess.run(
            [kubectl, "config", "view", "--output=json"],
            env={**os.environ, "KUBECONFIG": files},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="backslashreplace",
            timeout=_VIEW_SECONDS,
            check=False,
        )
        if viewed.returncode == 0:
            return json.loads(viewed.stdout)
        problem = viewed.stderr.strip().removeprefix("error: ")
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        problem = str(error)
    raise BadInput(f"kubectl cannot read its settings: {problem.rstrip('.')}.")


def _check_in_pod(files: str, known: list[str]) -> None:
    is_in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    if is_in_pod and (_SERVICE_ACCOUNT / "token").exists():
        return
    if known:
        raise BadInput(
            f"kubectl has no current context. Pass context=, one of: {', '.join(known)}."
        )
    if is_in_pod:
        raise BadInput(
            "This pod has no service account token, so it cannot make pods. Ask its administrator "
            "for a service account, which on JupyterHub is singleuser.serviceAccountName."
        )
    raise BadInput(
        f"kubectl knows no cluster, since there is no context in {files}. Log in to your "
        "cluster, or set KUBECONFIG."
    )
