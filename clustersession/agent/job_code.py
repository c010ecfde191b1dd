"""The file with the code of the node's job, which arrives in pieces."""

import os
from collections.abc import Callable

from clustersession.agent.reserve import Reserve
from clustersession.host.temp_files import TempFiles
from clustersession.model.debug import log_and_ignore
from clustersession.protocol.agent import AskCode, JobCode


class JobCodeFile:
    def __init__(self, path_of: Callable[[int], str], files: TempFiles, reserve: Reserve) -> None:
        self._path_of, self._files, self._reserve = path_of, files, reserve
        self._job: int | None = None
        self._written = 0
        self.awaited: int | None = None  # the job, while some of its code has yet to come

    def add(self, piece: JobCode) -> AskCode | None:
        """Returns what to ask for next. Each new link brings the first piece again."""
        if piece.offset == 0 and piece.job != self._job:
            self._remove()
            self._job, self.awaited, self._written = piece.job, piece.job, 0
        if piece.job != self.awaited or piece.offset not in (0, self._written):
            return None
        if piece.offset == self._written:
            try:
                self._write(piece)
            except OSError:  # the worker that misses the file will say so
                self._remove()
                return None
        return None if self.awaited is None else AskCode(piece.job, self._written)

    def _write(self, piece: JobCode) -> None:
        path = self._path_of(piece.job)
        self._reserve.make_room(size=len(piece.code))
        with open(path, "r+b" if piece.offset else "wb") as file:
            file.seek(piece.offset)
            file.write(piece.code)
        self._written += len(piece.code)
        if not piece.rest:
            self._files.keep_file(path)
            self.awaited = None

    def _remove(self) -> None:
        if self._job is not None:
            self._files.drop(path := self._path_of(self._job))
            with log_and_ignore(OSError):
                os.unlink(path)
        self._job = self.awaited = None
