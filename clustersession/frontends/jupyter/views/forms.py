"""The panel's form for a new session: its fields, and which of them an error is about."""

import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from clustersession.api.specs import session_spec, with_given
from clustersession.api.starting import checked_capacity
from clustersession.client import profiles
from clustersession.frontends.jupyter.views.messages import Choice, Field
from clustersession.model.errors import BadInput
from clustersession.providers import DEFAULT_PROVIDER, HasOffers, ProviderSpec, all_providers
from clustersession.providers.options import Option, options_of

_FIRST = (Field("name", "Name", "default", main=True), Field("nodes", "Nodes", "1", "number", True))
_LAST = (
    Field("ranks_per_node", "Ranks a node", "one a GPU", "number"),
    Field("spares", "Spare nodes", "0", "number"),
    Field("setup", "Set-up commands", "conda activate ml"),
    Field("python", "Python", "the server's own"),
    Field("idle_timeout", "Stop when idle for", "such as 30m"),
)
_OF_SESSION = {field.name: field for field in (*_FIRST, *_LAST)}


class FieldError(BadInput):
    def __init__(self, message: str, field: str | None) -> None:
        super().__init__(message)
        self.field = field


def choices(folder: Path) -> tuple[tuple[Choice, ...], str | None]:
    """The profiles and then the providers, and any error in the profiles file."""
    own, problem = [], None
    try:
        own = profiles.own_names(folder)
    except BadInput as error:
        problem = str(error)
    first = (_FIRST[0], Field("nodes", "Nodes", "as in the profile", "number", True))
    providers = [
        Choice(
            name,
            getattr(spec, "title", name),
            _fields_of(name),
            issubclass(spec, HasOffers),
        )
        for name, spec in all_providers().items()
        if name not in own
    ]
    providers.sort(key=lambda choice: (choice.name != DEFAULT_PROVIDER, choice.title.lower()))
    return (*(Choice(name, f"Profile: {name}", first) for name in own), *providers), problem


def read(
    choice: str, typed: Mapping[str, str], folder: Path
) -> tuple[ProviderSpec, dict[str, Any]]:
    """The provider and the arguments for `start`. Raises FieldError."""
    given = {name: text.strip() for name, text in typed.items() if text.strip()}
    try:
        return _read(choice, given, folder)
    except BadInput as error:
        field = _at_fault(str(error), choice, given, folder)
        raise FieldError(in_session_words(str(error), choice), field) from None


def failure(message: str, choice: str, typed: Mapping[str, str]) -> FieldError:
    """Why a session did not start, beside the field that it quotes or names."""
    worded, words = in_session_words(message, choice), set(re.split(r"[\s,:;'\"()]+", message))
    fields = [each for each in _fields_of(choice) if each.kind == "text" and each.name != "name"]
    named = (each.name for each in fields if f"“{each.label}”" in worded)
    quoted = (
        each.name
        for each in fields
        if words & set(typed.get(each.name, "").replace(",", " ").split())
    )
    return FieldError(worded, next(itertools.chain(named, quoted), None))


def in_session_words(message: str, provider: str) -> str:
    return in_form_words(message, _fields_of(provider))


def in_form_words(message: str, fields: Iterable[Field]) -> str:
    """Errors name Python's arguments, and a form has labels for them."""
    for field in fields:
        name = re.escape(field.name)
        # A name that is also a plain word counts only where it is used as a name.
        forms = [rf"`{name}=`", rf"{name}=(?:\[\.\.\.\])?(?![^\s,.])", rf"^{name}(?= must)"]
        forms += [rf"(?<=provider needs ){name}\b", *([rf"{name}\b"] if "_" in name else [])]
        pattern = rf"(?<![\w'\"/.-])(?:{'|'.join(forms)})"
        message = re.sub(pattern, f"“{field.label}”".replace("\\", r"\\"), message)
    return re.sub(r"\bPass (?=“)", "Set ", message)


def provider_of(choice: str, typed: Mapping[str, str], folder: Path) -> ProviderSpec:
    """Of a form that may not be finished yet."""
    given = {name: text.strip() for name, text in typed.items() if name not in _OF_SESSION}
    return profiles.resolve(choice, {name: text for name, text in given.items() if text}, folder)[0]


def _fields_of(choice: str) -> tuple[Field, ...]:
    provider = all_providers().get(choice)
    return (*_FIRST, *(_fields(provider) if provider else ()), *_LAST)


def _fields(provider: type[ProviderSpec]) -> list[Field]:
    return [_field(each) for each in options_of(provider).values() if each.name not in _OF_SESSION]


def _field(option: Option) -> Field:
    info, default = option.info, option.default
    shown_default = str(default) if isinstance(default, str | int | float) else ""
    return Field(
        option.name,
        info.label or option.name.replace("_", " ").capitalize(),
        info.hint or shown_default,
        option.kind if option.kind in ("number", "switch") else "text",
        main=info.main or option.required,
        help=info.help,
        checked=default is True,
    )


def _read(
    choice: str, given: Mapping[str, str], folder: Path
) -> tuple[ProviderSpec, dict[str, Any]]:
    session = {name: _value(name, text) for name, text in given.items() if name in _OF_SESSION}
    name = str(session.pop("name", "default"))
    typed = {name: text for name, text in given.items() if name not in _OF_SESSION}
    provider, profile = profiles.resolve(choice, typed, folder)
    arguments = with_given(profile, session)
    checked_capacity(session_spec(provider, name, arguments), provider)
    return provider, {**arguments, "name": name}


def _value(name: str, text: str) -> int | str:
    """Text that is no number is passed on, so that `start` says what is wrong with it."""
    is_number = _OF_SESSION[name].kind == "number" and re.fullmatch(r"-?\d+", text)
    return int(text) if is_number else text


def _at_fault(message: str, choice: str, given: Mapping[str, str], folder: Path) -> str | None:
    """The field that is missing, or else the first one whose removal changes the error."""
    if missing := re.search(r"provider needs (\w+)\.", message):
        return missing[1]
    needed = None  # Removing a required field always changes the error, so it is blamed last.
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
