"""A rank's connection to its agent."""

import io
import operator
import os
import socket
import sys
import time

from clustersession.host.libraries import import_cloudpickle
from clustersession.model.errors import ClusterError
from clustersession.model.records import Blob
from clustersession.protocol import frames, rank, values

_BLOB_BYTES = 1 << 20
_RESTORE_SECONDS = 10.0


def worker_folder() -> str | None:
    """None outside a session."""
    return os.environ.get(rank.FOLDER_VARIABLE)


def job_id() -> int:
    return int(os.environ["CLUSTERSESSION_JOB"])


def wait_until_restored(path: str) -> None:
    """The agent soon makes again what a cleaner of the temp folder has removed."""
    give_up = time.monotonic() + _RESTORE_SECONDS
    while not os.path.exists(path) and time.monotonic() < give_up:
        time.sleep(0.05)


def connect(folder: str | None = None) -> socket.socket:
    address = f"{folder or worker_folder()}/{rank.SOCKET}"
    wait_until_restored(address)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)  # whatever default the script has set
    try:
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def tell(message: rank.FromWorker, folder: str | None = None) -> None:
    """Returns once the agent has dealt with it."""
    with connect(folder) as connection:
        connection.sendall(frames.pack(message))
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)


def deliver(blob: str, value: object) -> None:
    deliver_pickled(blob, pickled(value))


def deliver_pickled(blob: str, data: bytes) -> None:
    """Not through a file, since the node's disk may be full."""
    for offset in range(0, len(data), _BLOB_BYTES):
        tell(Blob(blob, offset, len(data), data[offset : offset + _BLOB_BYTES]))


def pickled(value: object) -> bytes:
    cloudpickle = import_cloudpickle()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc, name-defined]
        def reducer_override(self, part: object) -> object:
            parallel = sys.modules.get("torch.nn.parallel")
            if parallel and isinstance(part, parallel.DistributedDataParallel):
                # The receiver has no process group, so it gets the module within.
                return operator.getitem, ([part.module], 0)
            return values.reduce_large_tensor(part) or super().reducer_override(part)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def pickled_value(value: object) -> bytes:
    """Of code that has run."""
    try:
        return pickled(value)
    except Exception as error:
        raise ClusterError(
            f"The code has run, but its last value, a {type(value).__name__}, cannot be sent back "
            f"({error}). End it with `None`."
        ) from None
