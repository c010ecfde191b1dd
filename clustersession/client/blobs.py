"""Fetches the values that ranks have sent back."""

import io
from typing import Any

from clustersession.client.connection import Connection
from clustersession.history.migrations import MOVED_MODULES
from clustersession.model.errors import ClusterError
from clustersession.protocol import values
from clustersession.protocol.requests import BlobPage, ReadBlob


async def fetch(connection: Connection, blob: str, what: str) -> Any:
    if (data := await read(connection, blob)) is None:
        raise ClusterError(f"{what} was lost on its way, with a node or to a full disk.")
    return unpickle(data, what)


async def read(connection: Connection, blob: str) -> bytes | None:
    data = io.BytesIO()
    while True:
        page: BlobPage = await connection.read(ReadBlob(blob, data.tell()))
        if page.data is None:
            return None
        data.write(page.data)
        if not page.more:
            return data.getvalue()


def unpickle(data: bytes, what: str) -> Any:
    try:
        return values.load(io.BytesIO(data), MOVED_MODULES)
    except Exception as error:
        is_ddp = "init_process_group" in str(error)
        hint = " Of a DDP wrapper, take its `.module`." if is_ddp else ""
        raise ClusterError(f"{what} cannot be loaded in this process: {error!r}.{hint}") from error
