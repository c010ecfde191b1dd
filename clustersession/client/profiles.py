"""Profiles: a provider and its settings under a name, in `clustersession.toml`."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomllib

from clustersession.host.folders import is_planted
from clustersession.model.checks import read_text
from clustersession.model.errors import BadInput
from clustersession.model.words import suggestion
from clustersession.providers import ProviderSpec, find_provider, provider_names

FILE = "clustersession.toml"
SESSION_KEYS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("nodes", "ranks_per_node"), (int,)),
    **dict.fromkeys(("python", "workdir", "network"), (str,)),
    **dict.fromkeys(("idle_timeout", "sync_limit"), (str, int, float)),
    **dict.fromkeys(("auto_replace", "warm"), (bool,)),
    "setup": (str, list),
    "wrapper": (list,),
    "env": (dict,),
}
_KINDS = {
    int: "a whole number",
    str: "text",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}
# These are relative to the file, where they name something there.
_PATHS = {"workdir": Path.is_dir, **dict.fromkeys(("config", "hosts", "python"), Path.is_file)}


def resolve(
    name: str, settings: Mapping[str, Any], folder: Path | None = None
) -> tuple[ProviderSpec, dict[str, Any]]:
    """The provider and the arguments for `start` of a profile, or of a provider by its name.

    `settings` are the provider's, and replace the profile's.
    """
    known: list[str] = []
    folder = folder or Path.cwd()
    for path in profile_files(folder):
        profiles = _read(path)
        if name in profiles:
            try:
                return _build(name, profiles[name], settings, path.parent)
            except BadInput as error:
                raise BadInput(f"Profile {name!r} in {path}: {error}") from None
        known += profiles
    if name not in (providers := provider_names()):
        hint = suggestion(name, [*known, *providers])
        listed = f"; there are: {', '.join([*known, *providers])}." if hint == "." else hint
        raise BadInput(f"There is no profile or provider {name!r}{listed}")
    return _build(name, {}, settings, folder)


def own_names(folder: Path) -> list[str]:
    return list(dict.fromkeys(name for path in profile_files(folder) for name in _read(path)))


def profile_files(folder: Path) -> list[Path]:
    """The project's, in this folder or the nearest above it, and then the user's."""
    import platformdirs

    project = next((p for p in (folder, *folder.parents) if _has_profiles(p)), None)
    own = os.environ.get("CLUSTERSESSION_HOME")
    folders = (project, own, platformdirs.user_config_path("clustersession"))
    paths = (Path(each).expanduser() for each in folders if each)
    return [path / FILE for path in paths if _has_profiles(path)]


def _has_profiles(folder: Path) -> bool:
    """A profile's `setup` runs as this user, so not one that a stranger has left in /tmp."""
    return (folder / FILE).is_file() and not is_planted(folder / FILE)


def _read(path: Path) -> dict[str, Any]:
    try:
        tables = tomllib.loads("\n".join(read_text(path, "the profiles in").splitlines()))
    except tomllib.TOMLDecodeError as error:
        unquoted = "Invalid value" in str(error) or "Expected newline" in str(error)
        quotes = ' Text needs plain quotes, as in time = "2h".' * unquoted
        raise BadInput(f"{path} is not valid TOML: {error}.{quotes}") from None
    for group in ("profiles", "profile"):
        if isinstance(tables.get(group), dict):
            tables.update(tables.pop(group))
    for name, table in tables.items():
        is_group = isinstance(table, dict) and all(isinstance(v, dict) for v in table.values())
        if is_group and suggestion(name.lower(), ["profiles"]) != ".":
            raise BadInput(f"{path}: [{name}.NAME] must be [profiles.NAME].")
    if loose := next((key for key, value in tables.items() if not isinstance(value, dict)), None):
        raise BadInput(f"{path}: {loose!r} belongs under a heading such as [profiles.NAME].")
    return tables


def _build(
    name: str, profile: dict[str, Any], settings: Mapping[str, Any], folder: Path
) -> tuple[ProviderSpec, dict[str, Any]]:
    keys = {key.replace("-", "_"): _value(key, value, folder) for key, value in profile.items()}
    if "provider" not in keys and name not in provider_names():
        near = next((key for key in keys if suggestion(key, ["provider"]) != "."), None)
        hint = f"{near!r} is not a setting; did you mean 'provider'?" if near else None
        raise BadInput(hint or f"it needs a provider, one of: {', '.join(provider_names())}.")
    kind = find_provider(str(keys.pop("provider", name)).lower())
    parameters = inspect.signature(kind).parameters
    session = {key: keys.pop(key) for key in SESSION_KEYS if key in keys}
    for key, value in session.items():
        if not isinstance(value, SESSION_KEYS[key]):
            shown = f"a {type(value).__name__}" if key == "env" else repr(value)
            raise BadInput(f"{key} must be {_KINDS[SESSION_KEYS[key][0]]}, not {shown}.")
    keys.update(settings)
    if unknown := next((key for key in keys if key not in parameters), None):
        hint = suggestion(unknown.lower(), [*parameters, *SESSION_KEYS])
        hint = f". It has: {', '.join(parameters)}." if hint == "." else hint
        raise BadInput(f"{unknown!r} is not a setting of the {kind.name} provider{hint}")
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in keys:
            raise BadInput(f"The {kind.name} provider needs {key}.")
    return kind(**keys), session


def _value(key: str, value: Any, folder: Path) -> Any:
    if key in ("config", "login") and not isinstance(value, str):
        raise BadInput(f"{key} must be text, not {value!r}.")
    if key in _PATHS and isinstance(value, str) and _PATHS[key](folder / value):
        return str(folder / value)
    return value.isoformat() if hasattr(value, "isoformat") else value  # 02:00:00, unquoted
