"""A provider's options, read from its dataclass. Flags, the form and profiles are made of these."""

import dataclasses
import functools
import inspect
import json
import shlex
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from clustersession.model.errors import BadInput

OptionKind = Literal["text", "number", "switch", "list", "command", "table"]

_METADATA_KEY = "clustersession"
_USUAL_PATHS = ("hosts", "config")  # These are paths for every provider that has them.


@dataclass(frozen=True)
class OptionInfo:
    """How an option is presented to users. Everything has a default."""

    help: str = ""
    label: str = ""  # in the form; by default the field's name
    hint: str = ""  # what the form shows while the field is empty
    main: bool = False  # The form shows it without being unfolded.
    flags: tuple[str, ...] = ()  # in place of `--field-name`
    metavar: str | None = None
    selects: bool = False  # Giving it is enough to choose this provider.
    is_path: bool = False  # In a profile, it may name a file relative to the profile's own.
    is_command: bool = False  # It is a list that is typed as one text, and split as by a shell.


def option(help: str, **info: Any) -> dict[str, OptionInfo]:
    """The metadata of a field: `field(default=1, metadata=option("CPUs for each node."))`.

    The keywords are those of `OptionInfo`. A field without any metadata is an option too.
    """
    return {_METADATA_KEY: OptionInfo(help, **info)}


@dataclass(frozen=True)
class Option:
    name: str
    kind: OptionKind
    types: frozenset[Any]  # of the value or, for a list or a table, of its items
    default: Any
    required: bool
    info: OptionInfo

    @property
    def is_path(self) -> bool:
        return self.info.is_path or self.name in _USUAL_PATHS

    @property
    def is_repeated(self) -> bool:
        """Whether its flag is given once for each item."""
        return self.kind in ("list", "table")

    def parse(self, typed: str | bool | Sequence[str]) -> Any:
        """The value for what was typed: a form's text, or what a flag was given."""
        if isinstance(typed, bool):
            return typed
        if not isinstance(typed, str):
            return self._table(typed) if self.kind == "table" else list(map(self._scalar, typed))
        if self.kind == "switch":
            return typed != "no"
        if self.kind in ("text", "number"):
            return self._scalar(typed)
        is_json = self.kind == "table" and typed.startswith("{")
        return self.parse([typed] if is_json else split_words(typed))

    def _scalar(self, text: str) -> Any:
        for number in (int, float):
            # Text that is allowed stays text, unless it is a plain whole number.
            if number in self.types and (number is int or str not in self.types):
                try:
                    return number(text)
                except ValueError:
                    continue
        if self.types and self.types <= {int, float}:
            wanted = "a number" if float in self.types else "a whole number"
            raise BadInput(f"{self.name} must be {wanted}, not {text!r}.")
        return text

    def _table(self, items: Iterable[str]) -> dict[str, Any]:
        table = {}
        for item in items:
            name, equals, value = item.partition("=")
            if item.startswith("{"):
                try:
                    table.update(json.loads(item))
                except ValueError as error:
                    raise BadInput(f"{self.name} is not valid JSON: {error}.") from None
            elif name and equals:
                table[name] = self._scalar(value)
            else:
                raise BadInput(f"{self.name} takes NAME=VALUE or a JSON object, not {item!r}.")
        return table


def split_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BadInput(f"Cannot split {text!r} into words: {error}.") from None


@functools.cache
def options_of(spec: type) -> dict[str, Option]:
    """One for each argument of the class, in their order."""
    try:
        signature = inspect.signature(spec, eval_str=True)
    except (NameError, AttributeError):  # An annotation names what only a type checker imports.
        signature = inspect.signature(spec)
    fields = dataclasses.fields(spec) if dataclasses.is_dataclass(spec) else ()
    metadata = {field.name: field.metadata for field in fields}
    return {
        name: _option(parameter, metadata.get(name, {}))
        for name, parameter in signature.parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _option(parameter: inspect.Parameter, metadata: Mapping[str, Any]) -> Option:
    info = metadata.get(_METADATA_KEY) or OptionInfo(metadata.get("help", ""))
    required = parameter.default is parameter.empty
    default = None if required else parameter.default
    annotation = parameter.annotation
    if isinstance(annotation, str):
        annotation = _known_part(annotation)
    kind, allowed = _kind(_alternatives(annotation))
    kind = "command" if info.is_command else kind
    return Option(parameter.name, kind, frozenset(allowed), default, required, info)


def _known_part(annotation: str) -> Any:
    """An annotation that is left as text counts if it uses built-in names alone."""
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    try:
        return typing.get_type_hints(holder, vars(typing))["value"]
    except (NameError, AttributeError):
        return str


def _kind(alternatives: list[Any]) -> tuple[OptionKind, list[Any]]:
    if bool in alternatives:
        return "switch", []
    if str in alternatives:
        return "text", alternatives
    for each in alternatives:
        origin, arguments = typing.get_origin(each) or each, typing.get_args(each)
        if isinstance(origin, type) and issubclass(origin, Mapping):
            return "table", _alternatives(arguments[-1] if arguments else str)
        if isinstance(origin, type) and issubclass(origin, Sequence):
            return "list", _alternatives(arguments[0] if arguments else str)
    return "number" if set(alternatives) <= {int, float} else "text", alternatives


def _alternatives(annotation: Any) -> list[Any]:
    """The types that a value may have, other than None."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return [each for argument in arguments for each in _alternatives(argument)]
    if origin is typing.Annotated:
        return _alternatives(arguments[0])
    if origin is Literal:
        return [type(value) for value in arguments]
    return [] if annotation is type(None) else [annotation]
