"""The text of the user's own modules that cells have imported. Every rank runs this text."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clustersession.model.debug import log_and_ignore
from clustersession.model.specs import Source
from clustersession.protocol import frames


@dataclass(frozen=True)
class _StoredModules:
    sources: tuple[Source, ...]


class ModuleTexts:
    def __init__(self, file: Path) -> None:
        """`file` keeps them for a later controller."""
        self._file = file
        stored = frames.unpack(_StoredModules, file.read_bytes()).sources if file.exists() else ()
        self._texts = {source.path: source.text for source in stored}
        self._marks: dict[str, tuple[int, ...]] = {}  # of each file, when it was last read
        self._sent_to: tuple[int, ...] = ()  # the workers that have the present texts

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(Source(path, text) for path, text in self._texts.items())

    def add(self, imported: Sequence[Source]) -> None:
        """Those that a rank has imported for the first time."""
        if new := {it.path: it.text for it in imported if it.path not in self._texts}:
            self._change(new)

    def read_edits(self) -> list[str]:
        """Returns the paths of those that have changed."""
        edited = {}
        for path, text in self._texts.items():
            with log_and_ignore(OSError):  # a file that is gone keeps its last text
                status = os.stat(path)
                mark = (status.st_ino, status.st_size, status.st_ctime_ns)
                if mark != self._marks.get(path) and (now := Path(path).read_bytes()) != text:
                    edited[path] = now
                self._marks[path] = mark
        if edited:
            self._change(edited)
        return list(edited)

    def news_for(self, workers: tuple[int, ...]) -> tuple[Source, ...]:
        """Nothing if they have it all."""
        before, self._sent_to = self._sent_to, workers
        return () if before == workers else self.sources

    def send_again(self) -> None:
        self._sent_to = ()

    def forget(self) -> None:
        self._texts, self._marks = {}, {}
        self._file.unlink(missing_ok=True)

    def _change(self, texts: dict[str, bytes]) -> None:
        self._texts.update(texts)
        self.send_again()
        partial = self._file.with_suffix(".partial")
        with log_and_ignore(OSError):  # on a full disk, this controller still has them
            partial.write_bytes(frames.pack(_StoredModules(self.sources)))
            partial.replace(self._file)
