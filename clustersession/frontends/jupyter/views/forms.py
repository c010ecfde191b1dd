"""The panel's form for a new session: its fields, and which of them an error is about."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clustersession.api.specs import session_spec, with_given
from clustersession.api.starting import checked_capacity
from clustersession.client import profiles
from clustersession.frontends.cli.common import words
from clustersession.frontends.jupyter.views.messages import Choice, Field
from clustersession.model.errors import BadInput
from clustersession.providers import ProviderSpec, find_provider, provider_names

_FIRST = (Field("name", "Name", "default", main=True), Field("nodes", "Nodes", "1", "number", True))
_LAST = (
    Field("ranks_per_node", "Ranks a node", "one a GPU", "number"),
    Field("setup", "Set-up commands", "conda activate ml"),
    Field("python", "Python", "the server's own"),
    Field("idle_timeout", "Stop when idle for", "such as 30m"),
)
_KNOWN = {
    field.name: field
    for field in (
        Field("hosts", "Hosts", "gpu[01-08], or a host file", main=True),
        Field("argv", "Command", "kubectl exec -i {host} --", main=True),
        Field("partition", "Partition", "the site's default", main=True),
        Field("time", "Time limit", "such as 2h", main=True),
        Field("gpus", "GPUs a node", "", main=True),
        Field("login", "Login host", "me@cluster, from a laptop", main=True),
        Field("instance_type", "Instance type", "g5.xlarge", main=True),
        Field("region", "Region", "as in your AWS settings", main=True),
        Field("spot", "Spot instances", "", "switch", main=True),
        Field("max_cost", "Stop at a cost of", "US dollars", main=True),
        Field("fallback", "On-demand if there is no spot", "", "switch"),
        Field("image", "Image", "the newest with PyTorch"),
        Field("disk", "Disk a node", "such as 200G"),
        Field("subnet", "Subnets", "those of the default VPC"),
        Field("security_groups", "Security groups", "one of the session's own"),
        Field("ssh_from", "Admit SSH from", "this machine"),
        Field("jump", "Jump host", "me@bastion"),
        Field("role", "Instance profile", ""),
        Field("aws_profile", "AWS profile", "your usual credentials"),
        Field("cpus", "CPUs a node", "", "number"),
        Field("memory", "Memory a node", "such as 64G"),
        Field("account", "Account", ""),
        Field("renew", "Renew before the limit", "", "switch"),
        Field("job_id", "Existing job", "its number"),
        Field("config", "SSH config file", "~/.ssh/config"),
        Field("options", "More for sbatch", "--qos=high"),
    )
}
_OF_SESSION = {field.name for field in (*_FIRST, *_LAST)}


class FieldError(BadInput):
    def __init__(self, message: str, field: str | None) -> None:
        super().__init__(message)
        self.field = field


def choices(folder: Path) -> tuple[tuple[Choice, ...], str | None]:
    """Profiles first, and what is wrong with their file."""
    own, problem = [], None
    try:
        own = profiles.own_names(folder)
    except BadInput as error:
        problem = str(error)
    first = (_FIRST[0], Field("nodes", "Nodes", "as in the profile", "number", True))
    providers = sorted(
        set(provider_names()) - set(own), key=lambda n: (n != "local", n == "command", n)
    )
    listed = (
        *(Choice(name, True, first) for name in own),
        *(Choice(name, False, (*_FIRST, *_fields(name), *_LAST)) for name in providers),
    )
    return listed, problem


def read(
    choice: str, typed: Mapping[str, str], folder: Path
) -> tuple[ProviderSpec, dict[str, Any]]:
    """The provider and the arguments for `start`. Raises FieldError."""
    given = {name: text.strip() for name, text in typed.items() if text.strip()}
    try:
        return _read(choice, given, folder)
    except BadInput as error:
        raise FieldError(str(error), _at_fault(str(error), choice, given, folder)) from None


def _fields(provider: str) -> list[Field]:
    parameters = inspect.signature(find_provider(provider)).parameters
    needed = (name for name, p in parameters.items() if p.default is p.empty and name not in _KNOWN)
    known = (field for name, field in _KNOWN.items() if name in parameters)
    return [*(Field(name, name, "", main=True) for name in needed), *known]


def _read(
    choice: str, given: Mapping[str, str], folder: Path
) -> tuple[ProviderSpec, dict[str, Any]]:
    values = {name: _value(name, text) for name, text in given.items()}
    session = {name: values.pop(name) for name in _OF_SESSION & values.keys()}
    name = str(session.pop("name", "default"))
    provider, profile = profiles.resolve(choice, values, folder)
    arguments = with_given(profile, session)
    checked_capacity(session_spec(provider, name, arguments), provider)
    return provider, {**arguments, "name": name}


def _value(name: str, text: str) -> object:
    if name in ("argv", "options"):
        return words(text)
    if name in ("nodes", "ranks_per_node", "cpus", "gpus") and re.fullmatch(r"-?\d+", text):
        return int(text)
    return True if name in _KNOWN and _KNOWN[name].kind == "switch" else text


def _at_fault(message: str, choice: str, given: Mapping[str, str], folder: Path) -> str | None:
    """A field that is missing, or else the first one without which the error is another."""
    if missing := re.search(r"provider needs (\w+)\.", message):
        return missing[1]
    needed = None  # without it the error is always another, so it is the last suspect
    for name in sorted(given, key=lambda name: name not in _OF_SESSION):
        try:
            _read(choice, {key: text for key, text in given.items() if key != name}, folder)
        except BadInput as error:
            if f"provider needs {name}." in str(error):
                needed = needed or name
            if str(error) == message or name == needed:
                continue
        return name
    return needed
