"""Why the API server will not let us have a pod, in words that say what to do."""

import re
from pathlib import Path

from clustersession.model.errors import Hopeless
from clustersession.providers.kubernetes.kubectl import Kubectl, KubectlError

ROLE_FILE = Path(__file__).with_name("role.yaml")
# The Role also has `get` on pods/exec. Without that, kubectl falls back to its older protocol.
_RIGHTS = (
    *((verb, "pods") for verb in ("create", "get", "list", "watch", "delete")),
    ("create", "pods/exec"),
)
_PERMANENT = ("Forbidden", "Invalid", "BadRequest", "NotFound", "RequestEntityTooLarge")
# An API server that has just started knows no rights yet, and a new namespace takes a moment.
_BRIEF = re.compile(
    r"cannot \w+ resource|status unknown for quota|not yet ready to handle"
    r'|serviceaccount "default" not found'
)


async def check_rights(kubectl: Kubectl) -> None:
    """Before any pod is made, since one that we could not delete would be left behind."""
    namespace = kubectl.context.namespace
    reviews = [_review(namespace, verb, resource) for verb, resource in _RIGHTS]
    words = ["create", "--filename=-", "--validate=false", "--output=jsonpath={.status.allowed} "]
    try:
        answers = await kubectl.run(words, {"apiVersion": "v1", "kind": "List", "items": reviews})
    except KubectlError as error:
        if error.reason == "Forbidden":  # We may not even ask, so the first refusal will tell.
            return
        raise
    allowed = zip(_RIGHTS, answers.split(), strict=False)
    if missing := [" ".join(right) for right, answer in allowed if answer != b"true"]:
        raise Hopeless(
            f"you lack the rights to {', '.join(missing)} in the namespace {namespace!r}, so that "
            f"is forbidden. Pass another namespace=, or ask for the Role in {ROLE_FILE}"
        )


def may_pass(error: KubectlError) -> bool:
    """Whether the same call may work later, with nothing changed by the user."""
    return error.reason not in _PERMANENT or bool(_BRIEF.search(str(error)))


def is_over_quota(error: KubectlError) -> bool:
    return "exceeded quota" in str(error)


def explain(error: KubectlError, kubectl: Kubectl) -> str:
    said = re.sub(r'^pods "[^"]*" is forbidden: |^The Pod "[^"]*" is invalid: ', "", str(error))
    context = kubectl.context
    where = f"the namespace {context.namespace!r}"
    if error.reason == "Unauthorized":
        return f"{said}. Log in to the cluster again"
    if error.reason not in _PERMANENT:
        cluster = f"the cluster of the context {context.name!r}" if context.name else "the cluster"
        return f"{cluster} does not answer ({said})"
    if error.reason == "NotFound":
        return f"{where} does not exist. Pass another namespace="
    if is_over_quota(error):
        return f"{where} has no room for it ({said}). Ask for fewer or smaller nodes"
    if "failed quota" in said:
        return f"a quota of {where} needs its size ({said}). Pass cpus= and memory="
    if "violates PodSecurity" in said:
        return f"{where} does not admit its pod, which {said}. Change pod="
    if error.reason == "Forbidden":
        return f"its pod is forbidden in {where}: {said}"
    said = re.sub(
        r'^Pod in version "v1" cannot be handled as a Pod: (strict \w+ error: )?', "", said
    )
    return f"its pod's manifest is not valid: {said}. Check pod="


def _review(namespace: str, verb: str, resource: str) -> dict[str, object]:
    resource, _, part = resource.partition("/")
    asked = {"namespace": namespace, "verb": verb, "resource": resource, "subresource": part}
    return {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectAccessReview",
        "spec": {"resourceAttributes": asked},
    }
