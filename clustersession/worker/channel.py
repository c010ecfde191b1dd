"""A rank's connection to its agent."""

import os
import socket

from clustersession.host.libraries import add_bundled_libraries
from clustersession.wire import frames, rank


def worker_folder() -> str | None:
    """None outside a session."""
    return os.environ.get(rank.FOLDER_VARIABLE)


def job_id() -> int:
    return int(os.environ["CLUSTERSESSION_JOB"])


def connect() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)  # whatever default the script has set
    try:
        connection.connect(f"{worker_folder()}/{rank.SOCKET}")
    except OSError:
        connection.close()
        raise
    return connection


def tell(message: rank.FromWorker) -> None:
    """Returns once the agent has dealt with it."""
    with connect() as connection:
        connection.sendall(frames.pack(message))
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)


def deliver(parcel: str, value: object) -> None:
    with open(f"{worker_folder()}/{parcel}", "wb") as file:
        file.write(pickled(value))
    tell(rank.Deliver(parcel))


def pickled(value: object) -> bytes:
    add_bundled_libraries()
    import cloudpickle

    data: bytes = cloudpickle.dumps(value)
    return data
