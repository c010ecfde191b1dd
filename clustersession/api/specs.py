"""Turns the arguments of `start` into a session's spec, or says what is wrong with them."""

import json
import os
import secrets
import sys
from collections.abc import Mapping
from typing import Any

from clustersession.model import checks
from clustersession.model.durations import seconds
from clustersession.model.errors import BadInput
from clustersession.model.sizes import size_in_bytes
from clustersession.model.specs import SessionSpec
from clustersession.providers import ProviderSpec


def with_given(profile: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The profile's arguments, under those that were given. Their `env`s add up."""
    env = {**checks.environment(profile.get("env")), **checks.environment(given.get("env"))}
    return {**profile, **{k: value for k, value in given.items() if value is not None}, "env": env}


def session_spec(provider: ProviderSpec, name: str | None, given: Mapping[str, Any]) -> SessionSpec:
    setup, network = given.get("setup"), given.get("network")
    idle = given.get("idle_timeout", getattr(provider, "idle_timeout", None))
    if setup is not None and not isinstance(setup, str):
        setup = " &&\n".join(checks.words(setup, "setup"))
    if network is not None and not isinstance(network, str):
        raise BadInput(f"network must be an interface's name or a subnet, not {network!r}.")
    wrapper = checks.words(given.get("wrapper", ()), "wrapper")
    elsewhere = not getattr(provider, "is_local", False) or bool(wrapper)
    usual = "python3" if wrapper else getattr(provider, "default_python", None) or sys.executable
    python = os.fspath(given.get("python") or usual)
    if not elsewhere and not setup:
        python = checks.program_on_path(python, "The interpreter")
    elif not python.startswith("~") and "/" in python:
        python = os.path.abspath(python)
    return SessionSpec(
        name=f"session-{secrets.token_hex(3)}" if name is None else checks.session_name(name),
        provider=provider.name,
        settings=json.loads(json.dumps(vars(provider), default=str)),  # as it will be read back
        nodes=checks.whole_number(given.get("nodes", 1), "nodes", 1, checks.MOST_NODES),
        spares=checks.whole_number(given.get("spares", 0), "spares", 0, checks.MOST_NODES),
        python=python,
        python_given=bool(given.get("python") or wrapper),
        origin=os.getcwd(),
        ranks_per_node=checks.ranks_per_node(given.get("ranks_per_node")),
        setup=setup or None,
        wrapper=wrapper,
        env=given["env"],
        workdir=_workdir(given.get("workdir"), elsewhere),
        network=network,
        sync_limit=size_in_bytes(given.get("sync_limit", SessionSpec.sync_limit), "sync_limit"),
        idle_timeout=_idle_timeout(idle),
        auto_replace=bool(given.get("auto_replace", True)),
        warm=bool(given.get("warm", True)),
        login=getattr(provider, "login", None),
        max_cost=getattr(provider, "max_cost", None),
    )


def _idle_timeout(given: Any) -> float | None:
    if given is None or given is False or given == "never":
        return None
    if (limit := seconds(given, "idle_timeout")) == 0:
        raise BadInput(
            "idle_timeout must be more than 0, which would stop the session as it starts. "
            "For no limit, give 'never'."
        )
    return limit


def _workdir(workdir: checks.PathLike | None, elsewhere: bool) -> str | None:
    if workdir is None:
        return None
    if elsewhere and os.path.isabs(workdir):  # the nodes may be alone in having it
        return os.path.normpath(workdir)
    try:
        return checks.folder(workdir, "workdir")
    except BadInput as error:
        hint = " For one that only the nodes have, give its whole path." if elsewhere else ""
        raise BadInput(f"{error}{hint}") from None
