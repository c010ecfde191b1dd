"""Makes one set of flags from the options that the providers declare."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import click

from clustersession.client.profiles import Typed
from clustersession.providers.options import Option, options_of

_METAVARS = {"number": "NUMBER", "table": "NAME=VALUE", "command": "COMMAND"}


@dataclass
class _Flag:
    names: list[str]
    options: dict[str, Option] = field(default_factory=dict)  # by provider

    @property
    def first(self) -> Option:
        return next(iter(self.options.values()))

    def fits(self, option: Option) -> bool:
        """Whether it is typed in the same way, so that one flag can serve for both."""
        first = self.first
        is_same_form = (first.kind == "switch") == (option.kind == "switch")
        return is_same_form and (first.name, first.is_repeated) == (option.name, option.is_repeated)


class ProviderFlags:
    """Providers share a flag where their options agree in name and form. An option whose flag is
    taken otherwise gets its provider's name in front, as in `--mycloud-timeout`.
    """

    def __init__(self, classes: Mapping[str, type], verb: click.Command) -> None:
        """`classes` are dataclasses, by their provider's name. The first has the first choice."""
        self._flags: dict[str, _Flag] = {}  # by the name under which click passes the value
        self._taken = {"-h", "--help"}
        for parameter in verb.params:
            self._taken.update(parameter.opts, parameter.secondary_opts)
        for provider, declaring in classes.items():
            for option in options_of(declaring).values():
                if option.name != "name":  # That is the provider's own name, and no setting.
                    self._flag_for(provider, option).options[provider] = option

    def click_options(self) -> list[click.Option]:
        """Those of one provider stand together in the help."""
        flags = sorted(self._flags.items(), key=lambda item: list(item[1].options))
        return [_click_option(key, flag) for key, flag in flags]

    def take_given(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Removes these flags from a verb's arguments, and returns those that were given."""
        values = {key: arguments.pop(key) for key in self._flags}
        return {key: value for key, value in values.items() if value not in (None, ())}

    def typed(self, given: Mapping[str, Any]) -> Typed:
        """By the names of the options."""
        return {self._flags[key].first.name: value for key, value in given.items()}

    def options(self, key: str) -> dict[str, Option]:
        """The option of each provider that has this flag."""
        return self._flags[key].options

    def name(self, key: str) -> str:
        return self._flags[key].names[0]

    def _flag_for(self, provider: str, option: Option) -> _Flag:
        if shared := next((flag for flag in self._flags.values() if flag.fits(option)), None):
            return shared
        dashed = option.name.replace("_", "-")
        names = list(option.info.flags or [f"--{dashed}"])
        if names[0] in self._taken:
            names[0] = f"--{provider}-{dashed}"
        names = [name for name in names if name not in self._taken]
        self._taken.update(names)
        flag = self._flags[f"provider_flag_{len(self._flags)}"] = _Flag(names)
        return flag


def _click_option(key: str, flag: _Flag) -> click.Option:
    option, (name, *aliases) = flag.first, flag.names
    if option.kind == "switch":
        both = f"{name}/--no-{name.removeprefix('--')}"
        return click.Option([key, both, *aliases], default=None, help=_help(flag))
    return click.Option(
        [key, name, *aliases],
        multiple=option.is_repeated,
        metavar=option.info.metavar or _METAVARS.get(option.kind),
        help=_help(flag),
    )


def _help(flag: _Flag) -> str:
    providers_by_help: dict[str, list[str]] = {}
    for provider, option in flag.options.items():
        providers_by_help.setdefault(option.info.help, []).append(provider)
    parts = [f"[{', '.join(names)}] {text}".strip() for text, names in providers_by_help.items()]
    if flag.first.is_repeated:
        parts.append("May be repeated.")
    return " ".join(parts)
