"""What the synchroniser remembers of each path. It is on disk, so it outlives the process."""

import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from clustersession.host.folders import make_folders
from clustersession.model.debug import log_and_ignore
from clustersession.protocol.operations import Entry

T = TypeVar("T")
_SPARE_CHANGES = 1000
_log = logging.getLogger(__name__)


class Synced(NamedTuple):
    """A path of one copy, when it was last compared. Whichever side differs from this changed."""

    copy: Entry
    home: Entry | None  # None if the copy's version is not the one at that path at home
    # It was sent there, written there and collected, or only found there and left.
    how: Literal["sent", "collected", "left"]

    @staticmethod
    def read(row: list[Any]) -> "Synced":
        return Synced(Entry(*row[0]), row[1] and Entry(*row[1]), row[2])


class Arrived(NamedTuple):
    """A result that we wrote at home. While it has this entry, the user has not changed it."""

    entry: Entry | None
    origin: str  # the copy that it came from
    job: str
    # Its job's `outputs` left it out, so it is in the relay folder, for other nodes only. It
    # stands in for the path at home for as long as that has the entry `hides`.
    relayed: bool = False
    hides: Entry | None = None

    @staticmethod
    def read(row: list[Any]) -> "Arrived":
        return Arrived(row[0] and Entry(*row[0]), row[1], row[2], row[3], row[4] and Entry(*row[4]))


class Table(Generic[T]):
    """A dict whose changes are appended to a file, one line for each batch of them."""

    def __init__(self, path: Path, read: Callable[[Any], T]) -> None:
        self._path, self._changes = path, 0
        self.rows: dict[str, T] = {}
        self.is_new = not path.exists()
        for line in [] if self.is_new else path.read_text().split("\n"):
            with log_and_ignore(ValueError):  # its writer was killed in the middle of it
                changes = json.loads(line or "{}")
                self._apply({key: row and read(row) for key, row in changes.items()})

    def update(self, changes: Mapping[str, T | None]) -> None:
        """None removes a key."""
        if not changes and not self.is_new:
            return
        self._apply(changes)
        try:
            if self.is_new or self._changes > 2 * len(self.rows) + _SPARE_CHANGES:
                self._rewrite()
            else:
                with self._path.open("a") as file:
                    file.write(f"\n{json.dumps(changes)}")
        except OSError as error:
            # A successor that lacks this takes a file for changed, and keeps both versions.
            _log.debug("Cannot write %s: %s", self._path, error)
        self.is_new = False

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)

    def _apply(self, changes: Mapping[str, T | None]) -> None:
        self._changes += len(changes)
        for key, row in changes.items():
            if row is None:
                self.rows.pop(key, None)
            else:
                self.rows[key] = row

    def _rewrite(self) -> None:
        make_folders(self._path.parent)
        draft = self._path.with_name(f"{self._path.name}.new")
        draft.write_text(json.dumps(self.rows))
        draft.replace(self._path)
        self._changes = len(self.rows)
