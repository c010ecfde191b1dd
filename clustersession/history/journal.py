"""Changes to the database, which a full disk delays and does not lose.

SQLite forgets a transaction that it cannot write. So each change is remembered until it is
committed, and made again after a failure; queries see it all the while.
"""

import os
import sqlite3
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from clustersession.model.debug import log_and_ignore

RESERVE_BYTES = 2 << 20


class Journal:
    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self._database, self._reserve = database, folder / "history.reserved"
        self._pending: dict[Hashable, tuple[str, Sequence[Sequence[Any]]]] = {}
        self.trouble: str | None = None  # why it cannot write
        self._take_reserve(RESERVE_BYTES)

    def change(self, statement: str, *rows: Sequence[Any], key: Hashable = None) -> int:
        """How many rows it changed. It makes an earlier change with the same key needless."""
        try:
            changed = self._database.executemany(statement, rows).rowcount
        except sqlite3.OperationalError as error:  # seldom, since nothing is written yet
            self._start_again(error)
            raise
        self._pending[key or object()] = (statement, rows)
        return changed

    def commit(self) -> None:
        try:
            self._database.commit()
        except sqlite3.OperationalError as error:
            self._start_again(error)
        else:
            self._pending.clear()
            if self.trouble:
                self._merge_log()

    def give_way(self, error: Exception) -> None:
        """The disk is full. The reserve makes room for what must be kept."""
        self.trouble = self.trouble or getattr(error, "strerror", None) or str(error)
        self._drop_reserve()

    def look_for_room(self) -> None:
        """The trouble is over when the reserve fits twice."""
        if not self._pending and self._take_reserve(2 * RESERVE_BYTES):
            self.trouble = None

    def close(self) -> None:
        self._drop_reserve()
        self.commit()
        self.commit()  # the first may have had to merge the log

    def _start_again(self, error: Exception) -> None:
        self._database.rollback()
        self.give_way(error)
        self._merge_log()
        for statement, rows in self._pending.values():
            self._database.executemany(statement, rows)

    def _merge_log(self) -> None:
        """Then the next commit writes over the log's old pages, and needs no new room."""
        with log_and_ignore(sqlite3.OperationalError):
            self._database.execute("PRAGMA wal_checkpoint").fetchall()

    def _take_reserve(self, room: int) -> bool:
        try:
            self._reserve.write_bytes(os.urandom(1 << 18) * (room >> 18))  # zeros may take none
            os.truncate(self._reserve, RESERVE_BYTES)
        except OSError:
            self._drop_reserve()
            return False
        return True

    def _drop_reserve(self) -> None:
        with log_and_ignore(OSError):
            self._reserve.unlink()
