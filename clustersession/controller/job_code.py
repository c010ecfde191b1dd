"""Each job's code, which is kept in a file and handed out in pieces."""

import os
from pathlib import Path

from clustersession.history.writer import Writer
from clustersession.model.errors import ClusterError
from clustersession.model.records import code_blob
from clustersession.protocol.agent import JobCode
from clustersession.protocol.requests import Submit
from clustersession.scheduler.state import State

_BYTES_UNDER_WAY = 8 << 20  # to all nodes together
_LEAST_PIECE, _LARGEST_PIECE = 64 << 10, 2 << 20


class JobCodeStore:
    def __init__(self, writer: Writer, state: State) -> None:
        self._writer, self._state = writer, state

    def keep(self, job: int, request: Submit) -> None:
        """A file is linked and not moved, since the request may have to be made again."""
        path = self._path(job)
        try:
            path.unlink(missing_ok=True)  # of a job that was refused
            if request.code_file:
                os.link(request.code_file, path)
            else:
                path.write_bytes(request.code or b"")
        except OSError as error:
            raise ClusterError(f"Cannot store the job in {self._writer.folder}: {error}.") from None

    def piece(self, job: int, offset: int) -> JobCode:
        share = _BYTES_UNDER_WAY // max(1, len(self._state.nodes))
        with self._path(job).open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), min(max(share, _LEAST_PIECE), _LARGEST_PIECE), offset)
            return JobCode(job, data, offset, file.seek(0, os.SEEK_END) - offset - len(data))

    def _path(self, job: int) -> Path:
        return self._writer.blob_path(code_blob(job))
