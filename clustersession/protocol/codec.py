"""Dataclasses to JSON and back, checked against their annotations.

Bytes stay out of the JSON: they travel after it, and the JSON holds their index.
Unknown fields are ignored and missing ones take their defaults, so fields can be added.
"""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from clustersession.model import registry
from clustersession.model.errors import ProtocolError
from clustersession.model.runtime_data import RuntimeData

T = TypeVar("T")
_Decoder = Callable[[Any, Sequence[bytes]], Any]
_TAG = "@"
_SCALARS = (str, int, float, bool, type(None))


def encode(value: Any, blobs: list[bytes]) -> Any:
    return json.loads(to_json(value, blobs))


def to_json(value: Any, blobs: list[bytes]) -> str:
    def plain(item: Any) -> Any:
        if isinstance(item, bytes):
            blobs.append(item)
            return len(blobs) - 1
        kind: Any = type(item)
        return {_TAG: _tag_of(kind), **vars(item)}

    return json.JSONEncoder(default=plain, separators=(",", ":"), check_circular=False).encode(
        value
    )


def decode(kind: Any, data: Any, blobs: Sequence[bytes] = ()) -> Any:
    try:
        return _decoder(kind)(data, blobs)
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise ProtocolError(
            f"A message is damaged or from another version: {error!r:.200}."
        ) from None


def to_line(value: object) -> bytes:
    """Encode a value that holds no bytes as one line of JSON."""
    return to_json(value, []).encode() + b"\n"


@functools.cache
def _decoder(kind: Any) -> _Decoder:
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda data, _: data
    if kind is bytes:
        return _blob
    if kind is float:
        return lambda data, _: float(_checked(data, (int, float)))
    if kind in _SCALARS:
        return lambda data, _: _checked(data, kind)
    if origin is Literal:
        return lambda data, _: args[args.index(data)]
    if origin in (typing.Union, types.UnionType):
        return _union(args)
    if origin is dict:
        key, item = args[0], _decoder(args[1])
        return lambda data, blobs: {key(k): item(v, blobs) for k, v in data.items()}
    if origin is list or (origin is tuple and args[-1] is ...):
        item = _decoder(args[0])
        return lambda data, blobs: origin(item(v, blobs) for v in _checked(data, list))
    if origin is tuple:
        items = [_decoder(arg) for arg in args]
        return lambda data, blobs: tuple(
            f(v, blobs) for f, v in zip(items, _checked(data, list), strict=True)
        )
    return _of_any_runtime(kind) if _is_open(kind) else _dataclass(kind)


@functools.cache
def _tag_of(kind: Any) -> str:
    runtime = getattr(kind, "runtime", None) if _is_runtime_data(kind) else None
    return f"{runtime}.{kind.__name__}" if runtime else str(kind.__name__)


def _is_runtime_data(kind: Any) -> bool:
    return RuntimeData in getattr(kind, "__mro__", ())


def _is_open(kind: Any) -> bool:
    """Whether it is a base class that runtimes derive their dataclasses from."""
    return _is_runtime_data(kind) and not dataclasses.is_dataclass(kind)


def _of_any_runtime(base: type[RuntimeData]) -> _Decoder:
    @functools.cache
    def decoder_for(tag: str) -> _Decoder:
        name, _, class_name = tag.partition(".")
        runtime = registry.find_runtime(name)
        module = runtime.load(base.defined_in) if runtime.has(base.defined_in) else None
        kind = getattr(module, class_name)
        if base not in kind.__mro__ or _is_open(kind):
            raise TypeError(f"{tag} is no {base.__name__}")
        return _decoder(kind)

    return lambda data, blobs: decoder_for(data[_TAG])(data, blobs)


def _checked(data: T, kind: type | tuple[type, ...]) -> T:
    if not isinstance(data, kind):
        raise TypeError(f"expected {kind}, got {type(data).__name__}")
    return data


def _blob(index: Any, blobs: Sequence[bytes]) -> bytes:
    if type(index) is not int or index < 0:
        raise TypeError("expected the index of some bytes")
    return blobs[index]


def _union(members: tuple[Any, ...]) -> _Decoder:
    present = [member for member in members if member is not type(None)]
    optional = len(present) < len(members)
    decoders = {_tag_of(member): _decoder(member) for member in present}
    other = next((_decoder(member) for member in present if _is_open(member)), None)
    only = _decoder(present[0]) if len(present) == 1 else None

    def decode_member(data: Any, blobs: Sequence[bytes]) -> Any:
        if data is None and optional:
            return None
        decoder = only or decoders.get(data[_TAG], other)
        if decoder is None:
            raise KeyError(data[_TAG])
        return decoder(data, blobs)

    return decode_member


def _dataclass(kind: Any) -> _Decoder:
    hints = typing.get_type_hints(kind)
    fields = [
        (field.name, _plain_types(hints[field.name]), _decoder(hints[field.name]))
        for field in dataclasses.fields(kind)
    ]

    def decode_fields(data: Any, blobs: Sequence[bytes]) -> Any:
        _checked(data, dict)
        values = {}
        for name, plain, read in fields:
            if name in data:
                value = data[name]
                values[name] = value if type(value) in plain else read(value, blobs)
        if len(values) < len(fields):
            return kind(**values)
        made = object.__new__(kind)  # a frozen class's own way takes as long as all the rest
        made.__dict__.update(values)
        return made

    return decode_fields


def _plain_types(kind: Any) -> tuple[type, ...]:
    """The types in this annotation that JSON holds as they are, and that need no decoder."""
    union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return tuple(each for each in (typing.get_args(kind) if union else [kind]) if each in _SCALARS)
