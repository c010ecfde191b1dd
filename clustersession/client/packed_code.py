"""Code and values on their way to the ranks. Large data is not copied in memory on that way."""

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from clustersession.model.errors import ClusterError
from clustersession.model.specs import Code
from clustersession.protocol import frames

_LARGE_BYTES = 1 << 20


@dataclass(frozen=True)
class PackedCode:
    """It travels as the frame of `code`, with the pickle after it."""

    code: Code
    pickle: Sequence[memoryview] = ()  # in pieces, which may be the memory of the user's arrays

    @property
    def is_large(self) -> bool:
        return sum(map(len, self.pickle)) >= _LARGE_BYTES

    @cached_property
    def without_data(self) -> bytes:
        """The pickle's names and bytecode, to search in."""
        return b"".join(piece for piece in self.pickle if len(piece) < _LARGE_BYTES)

    def to_bytes(self) -> bytes:
        return b"".join([frames.pack(self.code), *self.pickle])

    @contextlib.contextmanager
    def in_file(self, session_folder: Path) -> Iterator[str]:
        """The controller takes the file over from there."""
        path = session_folder / f"sending-{secrets.token_hex(4)}"
        try:
            try:
                with path.open("wb") as file:
                    file.writelines([frames.pack(self.code), *self.pickle])
            except OSError as error:
                raise ClusterError(f"Cannot keep the values in {path}: {error.strerror}.") from None
            yield str(path)
        finally:
            path.unlink(missing_ok=True)
