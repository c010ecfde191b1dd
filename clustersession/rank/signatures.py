"""Signs what ranks would run or unpickle, with a key that only the session's nodes have.

Torch's store and gloo accept a connection from anybody.
"""

import functools
import hmac
import os
from pathlib import Path

from clustersession.model.errors import ClusterError
from clustersession.protocol import rank
from clustersession.rank import channel

_SIGNATURE_BYTES = 32


def signed(data: bytes, purpose: str) -> bytes:
    """The signature covers the `purpose`, so that a message cannot be replayed for another."""
    return _signature(data, purpose) + data


def verified(message: bytes | bytearray, purpose: str) -> bytes:
    data = bytes(memoryview(message)[_SIGNATURE_BYTES:])
    if not hmac.compare_digest(message[:_SIGNATURE_BYTES], _signature(data, purpose)):
        raise ClusterError(
            f"A message between the ranks ({purpose}) lacks this session's signature, and was not "
            "used. It was damaged, or another program has written to their ports."
        )
    return data


def _signature(data: bytes, purpose: str) -> bytes:
    signature = hmac.new(_key(), f"{purpose}\0".encode(), "sha256")
    signature.update(data)
    return signature.digest()


@functools.cache
def _key() -> bytes:
    """Outside a session there is none."""
    folder = channel.worker_folder()
    return Path(os.path.dirname(folder), rank.KEY).read_bytes() if folder else b""
