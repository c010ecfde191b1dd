"""Profiles: a provider and its settings under a name, in `clustersession.toml`."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomllib

from clustersession.host.trust import reason_to_distrust
from clustersession.model.checks import read_text
from clustersession.model.errors import BadInput
from clustersession.model.words import suggestion
from clustersession.providers import ProviderSpec, find_provider, provider_names
from clustersession.providers.options import options_of

Typed = Mapping[str, str | bool | Sequence[str]]

FILE = "clustersession.toml"
SESSION_KEYS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("nodes", "spares", "ranks_per_node"), (int,)),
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
_SESSION_PATHS = {"workdir": Path.is_dir, "python": Path.is_file}


@dataclass(frozen=True)
class Profile:
    """A table of a profiles file or, where a provider was named directly, an empty one."""

    name: str
    keys: dict[str, Any]
    file: Path | None = None

    @property
    def provider_name(self) -> str:
        if "provider" not in self.keys and self.name not in provider_names():
            near = next((key for key in self.keys if suggestion(key, ["provider"]) != "."), None)
            if near:
                raise self._error(f"{near!r} is not a setting; did you mean 'provider'?")
            raise self._error(f"it needs a provider, one of: {', '.join(provider_names())}.")
        return str(self.keys.get("provider", self.name)).lower()

    def build(self, typed: Typed) -> tuple[ProviderSpec, dict[str, Any]]:
        name = self.provider_name
        try:
            return self._provider(find_provider(name), typed), self._session_arguments()
        except BadInput as error:
            raise self._error(str(error)) from None

    def _provider(self, spec: type[ProviderSpec], typed: Typed) -> ProviderSpec:
        options = options_of(spec)
        own = {k: v for k, v in self.keys.items() if k != "provider" and k not in SESSION_KEYS}
        if unknown := next((key for key in (*own, *typed) if key not in options), None):
            hint = suggestion(unknown.lower(), [*options, *SESSION_KEYS])
            hint = f". It has: {', '.join(options)}." if hint == "." else hint
            raise BadInput(f"{unknown!r} is not a setting of the {spec.name} provider{hint}")
        settings = {
            key: self._located(value, Path.is_file) if options[key].is_path else value
            for key, value in own.items()
        }
        settings.update({key: options[key].parse(text) for key, text in typed.items()})
        for key, option in options.items():
            if option.required and key not in settings:
                raise BadInput(f"The {spec.name} provider needs {key}.")
        return spec(**settings)

    def _session_arguments(self) -> dict[str, Any]:
        arguments = {key: self.keys[key] for key in SESSION_KEYS if key in self.keys}
        for key, value in arguments.items():
            if not isinstance(value, SESSION_KEYS[key]):
                shown = f"a {type(value).__name__}" if key == "env" else repr(value)
                raise BadInput(f"{key} must be {_KINDS[SESSION_KEYS[key][0]]}, not {shown}.")
            if key in _SESSION_PATHS:
                arguments[key] = self._located(value, _SESSION_PATHS[key])
        return arguments

    def _located(self, value: Any, exists: Callable[[Path], bool]) -> Any:
        """A path is relative to the profiles file, if it names something there."""
        if self.file and isinstance(value, str) and exists(self.file.parent / value):
            return str(self.file.parent / value)
        return value

    def _error(self, message: str) -> BadInput:
        return BadInput(
            f"Profile {self.name!r} in {self.file}: {message}" if self.file else message
        )


def find(name: str, folder: Path | None = None) -> Profile:
    """The profile of that name, or else an empty one for the provider of that name."""
    known: list[str] = []
    for path in profile_files(folder or Path.cwd()):
        profiles = _read(path)
        if name in profiles:
            keys = {key.replace("-", "_"): _plain(value) for key, value in profiles[name].items()}
            return Profile(name, keys, path)
        known += profiles
    if name not in (providers := provider_names()):
        hint = suggestion(name, [*known, *providers])
        listed = f"; there are: {', '.join([*known, *providers])}." if hint == "." else hint
        raise BadInput(f"There is no profile or provider {name!r}{listed}")
    return Profile(name, {"provider": name})


def resolve(
    name: str, typed: Typed, folder: Path | None = None
) -> tuple[ProviderSpec, dict[str, Any]]:
    """The provider and the arguments for `start` of a profile, or of a provider by its name.

    `typed` are provider options from flags or a form, which replace the profile's.
    """
    return find(name, folder).build(typed)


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
    """A profile's `setup` runs as this user, so a file that another user put there is ignored."""
    if not (folder / FILE).is_file():
        return False
    if reason := reason_to_distrust(folder / FILE):
        _warn_once(f"The profiles in {folder / FILE} are ignored, since {reason}.")
    return reason is None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _read(path: Path) -> dict[str, Any]:
    def check(opened: os.stat_result) -> None:
        if reason := reason_to_distrust(path, opened):
            raise BadInput(f"The profiles in {path} are not used, since {reason}.")

    try:
        tables = tomllib.loads("\n".join(read_text(path, "the profiles in", check).splitlines()))
    except tomllib.TOMLDecodeError as error:
        unquoted = "Invalid value" in str(error) or "Expected newline" in str(error)
        quotes = ' Text needs plain quotes, as in time = "2h".' if unquoted else ""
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


def _plain(value: Any) -> Any:
    """TOML reads an unquoted 02:00:00 as a time of day."""
    return value.isoformat() if hasattr(value, "isoformat") else value
