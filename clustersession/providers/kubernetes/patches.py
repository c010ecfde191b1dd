"""`pod=`: brings what users give into one form, and merges it into a manifest."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from clustersession.model import checks
from clustersession.model.errors import BadInput
from clustersession.providers.kubernetes.scripts import ABANDONED_VARIABLE

CONTAINER = "node"

_MOST_BYTES = 1 << 20
_MOST_VALUES = 50_000  # YAML's aliases can make a small file stand for far more
_MOST_DEPTH = 32
# All that is under these keys is text to Kubernetes, even if it looks like a number.
_TEXT_FIELDS = frozenset(
    {
        *("labels", "annotations", "nodeSelector", "matchLabels", "name", "key", "value", "values"),
        *("image", "namespace", "command", "args", "claimName", "secretName", "subPath"),
    }
)
_OF_CONTAINER = ("image", "env", "envFrom", "volumeMounts", "imagePullPolicy", "command", "args")
_PROBES = ("livenessProbe", "readinessProbe", "startupProbe")
_ONLY_WAITS = re.compile(
    r"((\S*/)?(ba)?sh( -l?c)?( --)? ?)?(exec )?"
    r"(sleep \S+|tail -f /dev/null|while (true|:) ?; ?do sleep \w+ ?; ?done;?)?"
)
# Labels and annotations that a cluster writes into a pod. Some would tie ours to that pod's owner.
_GENERATED = re.compile(
    r"(batch\.kubernetes\.io/)?(controller-uid|job-name)|(pod-template|controller-revision)-hash"
    r"|(statefulset|apps|kubectl)\.kubernetes\.io/.*|cni\.projectcalico\.org/.*|clustersession/.*"
    r"|kueue\.x-k8s\.io/(managed|role-hash|podset|workload)"
)
_ASSIGNED = ("nodeName", "hostname", "subdomain", "priority", "overhead", "ephemeralContainers")


def read_patch(given: object) -> dict[str, Any]:
    """A Pod with no more than `metadata` and `spec`, whose first container is the node's."""
    if given is None:
        return {}
    what = "pod"
    if isinstance(given, str | os.PathLike):
        from clustersession.providers.kubernetes.patch_files import parse

        text = os.fspath(given)
        if not text.lstrip().startswith("{") and "\n" not in text:
            what, text = f"The pod file {text}", _text_of(Path(os.path.expanduser(text)))
        given = parse(text, what, _TEXT_FIELDS)
    if not isinstance(given, Mapping):
        raise BadInput(
            f"{what} must be a part of a Pod's manifest, such as {{'spec': {{'tolerations': "
            f"[...]}}}}, not a {type(given).__name__}."
        )
    try:
        return _tidied(_pod_in(_plain(given, iter(range(_MOST_VALUES)))))
    except BadInput as error:
        raise BadInput(f"{what} cannot be used: {error}.") from None


def node_container(patch: Mapping[str, Any]) -> dict[str, Any]:
    return next(iter(patch.get("spec", {}).get("containers") or ()), {})


def merge(base: Any, patch: Any) -> Any:
    """Tables are merged, and null removes a key. Lists of tables add up, and other values replace.

    An item with the name of one that is there, or for a mount with its path, is merged into that.
    """
    if isinstance(patch, dict):
        merged = dict(base) if isinstance(base, dict) else {}
        for key, value in patch.items():
            merged[key] = merge(merged.get(key), value)
        return {key: value for key, value in merged.items() if value is not None}
    if not isinstance(patch, list) or not all(isinstance(item, dict) for item in patch):
        return patch
    items = list(base) if isinstance(base, list) else []
    places = {_identity(item): place for place, item in enumerate(items) if _identity(item)}
    for item in patch:
        if (place := places.get(_identity(item))) is not None:
            is_variable = "valueFrom" in item  # which cannot have a value as well
            items[place] = merge(None if is_variable else items[place], item)
        elif item not in items:
            items.append(merge(None, item))
    return items


def _identity(item: Any) -> str:
    return str(item.get("mountPath") or item.get("name") or "") if isinstance(item, dict) else ""


def _text_of(path: Path) -> str:
    if os.path.isfile(path) and os.path.getsize(path) > _MOST_BYTES:
        raise BadInput(f"The pod file {path} is larger than 1 MiB, so it is no pod's manifest.")
    return checks.read_text(path, "the pod file")


def _plain(value: Any, budget: Iterator[int], is_text: bool = False, depth: int = 0) -> Any:
    """A copy with JSON's types alone."""
    if next(budget, None) is None or depth > _MOST_DEPTH:
        raise BadInput("it is far larger or deeper than a pod's manifest")
    if isinstance(value, Mapping):
        return {
            str(key): _plain(each, budget, is_text or key in _TEXT_FIELDS, depth + 1)
            for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [_plain(each, budget, is_text, depth + 1) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, int | float) and is_text:
        return str(value).lower()
    if value is None or isinstance(value, str | int | float):
        return value
    raise BadInput(f"it can hold only text, numbers, lists and dicts, not {value!r:.60}")


def _pod_in(document: dict[str, Any]) -> dict[str, Any]:
    """Of a Pod, a workload with a template, or a pod's spec alone."""
    if isinstance(items := document.get("items"), list):
        if len(items) != 1 or not isinstance(items[0], dict):
            raise BadInput(f"it is a list of {len(items)} objects, and must be one pod")
        return _pod_in(items[0])
    metadata, spec = _table(document, "metadata"), _table(document, "spec")
    if template := _table(spec, "template") or _table(document, "template"):
        pod = _pod_in(template)
        if "namespace" in metadata:
            pod["metadata"].setdefault("namespace", metadata["namespace"])
        if "selector" in spec:  # With those labels, the workload would take our pods for its own.
            for label in _table(_table(spec, "selector"), "matchLabels"):
                _table(pod["metadata"], "labels").pop(label, None)
        return pod
    if str(kind := document.get("kind") or "Pod").lower() != "pod":
        raise BadInput(f"its kind is {kind!r}, and it must be a Pod, or have a pod's template")
    usual = ("apiVersion", "kind", "metadata", "spec", "status")
    loose = {key: value for key, value in document.items() if key not in usual}
    if "spec" in document and loose:
        raise BadInput(f"{next(iter(loose))!r} is beside 'spec', and must be indented under it")
    spec = spec or loose
    if "uid" in metadata:
        _forget_assignments(spec)
    return {"metadata": metadata, "spec": spec}


def _forget_assignments(spec: dict[str, Any]) -> None:
    """What the cluster gave the pod that was saved, it gives ours anew."""
    for key in _ASSIGNED:
        spec.pop(key, None)
    containers = (*_items(spec, "containers"), *_items(spec, "initContainers"))
    for holder, key in ((spec, "volumes"), *((each, "volumeMounts") for each in containers)):
        if items := _items(holder, key):
            holder[key] = [
                i for i in items if not str(i.get("name")).startswith("kube-api-access-")
            ]


def _tidied(pod: dict[str, Any]) -> dict[str, Any]:
    given, spec = pod["metadata"], pod["spec"]
    metadata = {"namespace": given["namespace"]} if given.get("namespace") else {}
    for key in ("labels", "annotations"):
        if kept := {k: v for k, v in _table(given, key).items() if not _GENERATED.fullmatch(k)}:
            metadata[key] = kept
    if misplaced := next((key for key in _OF_CONTAINER if key in spec), None):
        raise BadInput(f"{misplaced!r} belongs to a container, under spec.containers")
    if containers := _items(spec, "containers"):
        containers.sort(key=lambda each: each.get("name") != CONTAINER)
        _tidy_node_container(containers[0])
    lists = ("containers", "initContainers", "volumes", "tolerations")
    _drop_empty(spec, lists, tables=("securityContext",))
    return {key: value for key, value in (("metadata", metadata), ("spec", spec)) if value}


def _tidy_node_container(container: dict[str, Any]) -> None:
    container["name"] = container.get("name") or CONTAINER
    parts = [container.pop(key, None) or [] for key in ("command", "args")]
    words = [str(word) for part in parts for word in (part if isinstance(part, list) else [part])]
    command = " ".join(" ".join(words).split())
    if not _ONLY_WAITS.fullmatch(command) and "-mclustersession.agent" not in command:
        raise BadInput(
            f"the node's container, {container['name']!r}, has a command that would never run "
            f"({command[:60]}). Move that to setup= or to `run`. If the container is a sidecar, "
            f"list one named {CONTAINER!r} too"
        )
    for variable in _items(container, "env"):
        value = variable.get("value")
        is_seconds = not value or re.fullmatch(r"[1-9][0-9]{0,8}", str(value))
        if variable.get("name") == ABANDONED_VARIABLE and not is_seconds:
            raise BadInput(f"{ABANDONED_VARIABLE} must be whole seconds above 0, not {value!r}")
    for key in _PROBES:  # They ask after a program that does not run.
        container.pop(key, None)
    _drop_empty(container, lists=("env", "volumeMounts"), tables=("securityContext", "resources"))
    _drop_empty(_table(container, "resources"), lists=(), tables=("requests", "limits"))


def _drop_empty(holder: dict[str, Any], lists: tuple[str, ...], tables: tuple[str, ...]) -> None:
    """A heading with nothing under it is null to YAML, and must not remove what we put there."""
    for key in (*lists, *tables):
        if not (_items if key in lists else _table)(holder, key):
            holder.pop(key, None)


def _table(holder: dict[str, Any], key: str) -> dict[str, Any]:
    value = holder.get(key)
    if value is not None and not isinstance(value, dict):
        raise BadInput(f"{key!r} must be a table of names and values, not {value!r:.60}")
    return {} if value is None else value


def _items(holder: dict[str, Any], key: str) -> list[dict[str, Any]]:
    value = holder.get(key) or []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise BadInput(f"{key!r} must be a list of tables, each after a '-', not {value!r:.60}")
    return value
