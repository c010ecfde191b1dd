"""Finds providers and runtimes by name, so that lower layers never import one.

A built-in is a module or folder under `providers/` or `runtimes/` that defines `PLUGIN`. It needs
no entry point, which a controller that runs from the bundle would not have. Other packages name
theirs in the entry point groups `clustersession.providers` and `clustersession.runtimes`.
"""

import functools
import importlib
import importlib.util
import pkgutil
from dataclasses import dataclass
from typing import Any, Literal

from clustersession.model.errors import BadInput

Group = Literal["providers", "runtimes", "frontends"]
RuntimePart = Literal["messages", "policy", "service", "controller", "node", "client", "verbs"]


@dataclass(frozen=True)
class Runtime:
    """A package with one module for each place where the runtime has code. Only `policy` is
    required. Each is imported when it is first needed, and only by the process that it is for.
    """

    package: str
    libraries: tuple[str, ...] = ()  # distributions whose versions a report should list

    def has(self, part: RuntimePart) -> bool:
        return importlib.util.find_spec(f"{self.package}.{part}") is not None

    def load(self, part: RuntimePart) -> Any:
        return importlib.import_module(f"{self.package}.{part}")


def names(group: Group) -> list[str]:
    package = importlib.import_module(f"clustersession.{group}")
    modules = (module.name for module in pkgutil.iter_modules(package.__path__))
    return sorted({*(name for name in modules if _built_in(group, name)), *_installed(group).names})


@functools.cache
def find(group: Group, name: str) -> Any:
    if plugin := _built_in(group, name):
        return plugin
    if name not in (installed := _installed(group)).names:
        kind = group.removesuffix("s")
        raise BadInput(f"There is no {kind} {name!r}; there are: {', '.join(names(group))}.")
    return installed[name].load()


def find_runtime(name: str) -> Runtime:
    runtime: Runtime = find("runtimes", name)
    return runtime


@functools.cache
def is_local_provider(name: str) -> bool:
    """As its spec declares. One that is no longer installed may still have stored sessions."""
    try:
        return bool(getattr(find("providers", name), "is_local", False))
    except BadInput:
        return False


def _built_in(group: Group, name: str) -> Any:
    module = f"clustersession.{group}.{name}"
    if not name.isidentifier() or importlib.util.find_spec(module) is None:
        return None
    return getattr(importlib.import_module(module), "PLUGIN", None)


def _installed(group: Group) -> Any:
    from importlib import metadata  # slow to import, and the built-ins do without it

    return metadata.entry_points(group=f"clustersession.{group}")
