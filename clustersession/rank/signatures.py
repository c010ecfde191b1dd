"""Torch's store and gloo let anybody in. So what ranks would run or unpickle carries a seal, made
with a key that only the session's nodes have.
"""

import functools
import hmac
import os
from pathlib import Path

from clustersession.model.errors import ClusterError
from clustersession.protocol import rank
from clustersession.rank import channel

_SIGNATURE_BYTES = 32


def signed(data: bytes, place: str) -> bytes:
    """`place` says what it is for, so that it cannot be used for something else."""
    return _signature(data, place) + data


def verified(blob: bytes | bytearray, place: str) -> bytes:
    data = bytes(memoryview(blob)[_SIGNATURE_BYTES:])
    if not hmac.compare_digest(blob[:_SIGNATURE_BYTES], _signature(data, place)):
        raise ClusterError(
            f"A message between the ranks ({place}) lacks this session's seal, and was not used. "
            "It was damaged, or another program has written to their ports."
        )
    return data


def _signature(data: bytes, place: str) -> bytes:
    seal = hmac.new(_key(), f"{place}\0".encode(), "sha256")
    seal.update(data)
    return seal.digest()


@functools.cache
def _key() -> bytes:
    """Outside a session there is none."""
    folder = channel.worker_folder()
    return Path(os.path.dirname(folder), rank.KEY).read_bytes() if folder else b""
