"""A frame is one message: a header, its JSON, and then its bytes."""

import json
import struct
from typing import TYPE_CHECKING, Any, BinaryIO

from clustersession.model.errors import ProtocolError
from clustersession.protocol import codec

if TYPE_CHECKING:  # ranks read frames too, and have no use for asyncio
    import asyncio

VERSION = 3
MAX_BYTES = 1 << 30
_MAGIC = b"cs"
_HEADER = struct.Struct("!2sHII")  # magic, version, size of the JSON, size of the rest
_JSON = json.JSONDecoder()
HEADER_BYTES = _HEADER.size


def pack(message: object) -> bytes:
    blobs: list[bytes] = []
    text = f"[{codec.to_json(message, blobs)},{[len(blob) for blob in blobs]}]".encode()
    size = sum(map(len, blobs))
    _check_size(len(text) + size)
    return b"".join([_HEADER.pack(_MAGIC, VERSION, len(text), size), text, *blobs])


def unpack(kind: Any, frame: bytes) -> Any:
    return message_of(kind, sizes_in(frame[:HEADER_BYTES]), frame[HEADER_BYTES:])


def read(kind: Any, file: BinaryIO) -> Any:
    """The next message from a blocking file. Raises EOFError at its end."""
    sizes = sizes_in(_whole(file, HEADER_BYTES))
    return message_of(kind, sizes, _whole(file, sum(sizes)))


async def receive(kind: Any, reader: "asyncio.StreamReader") -> Any:
    """The next message from a stream. Raises EOFError at its end."""
    sizes = sizes_in(await reader.readexactly(HEADER_BYTES))
    return message_of(kind, sizes, await reader.readexactly(sum(sizes)))


def _whole(file: BinaryIO, size: int) -> bytes:
    data = file.read(size)
    while len(data) < size:  # an unbuffered file gives what it has
        if not (more := file.read(size - len(data))):
            raise EOFError
        data += more
    return data


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ProtocolError(f"A message of {size >> 20} MiB is over the limit of 1 GiB.")


def sizes_in(header: bytes) -> tuple[int, int]:
    if len(header) != _HEADER.size or not header.startswith(_MAGIC):
        raise ProtocolError(f"Expected a clustersession message, but got {header!r}.")
    _, version, text_size, blob_size = _HEADER.unpack(header)
    if version != VERSION:
        raise ProtocolError(
            f"The other side speaks protocol {version} and this clustersession speaks {VERSION}. "
            "Use the version that started the session."
        )
    _check_size(text_size + blob_size)
    return text_size, blob_size


def message_of(kind: Any, sizes: tuple[int, int], body: bytes) -> Any:
    position = sizes[0]
    try:
        text = body[:position].decode()
        (data, blob_sizes), end = _JSON.raw_decode(text)
        blobs = []
        for size in blob_sizes:
            if type(size) is not int or size < 0:
                raise ValueError("a part has no proper size")
            blobs.append(body[position : position + size])
            position += size
    except (ValueError, TypeError, RecursionError) as error:
        # Not its repr, which can hold the whole message, with its secrets.
        raise ProtocolError(f"A message is damaged: {error}.") from None
    if position != len(body) or end != len(text):
        raise ProtocolError("A message is damaged: its parts do not add up.")
    return codec.decode(kind, data, blobs)
