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

from clustersession.model.errors import ProtocolError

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
        return {_TAG: type(item).__name__, **vars(item)}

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
    """As a line of JSON, for a value that holds no bytes."""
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
    return _dataclass(kind)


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
    decoders = {member.__name__: _decoder(member) for member in present}
    only = _decoder(present[0]) if len(present) == 1 else None

    def decode_member(data: Any, blobs: Sequence[bytes]) -> Any:
        if data is None and optional:
            return None
        return (only or decoders[data[_TAG]])(data, blobs)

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
    """Those of its values that JSON holds as they are, and that need no decoder."""
    union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return tuple(each for each in (typing.get_args(kind) if union else [kind]) if each in _SCALARS)
