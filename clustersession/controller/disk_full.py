"""Tells the user when the history's disk is full, and what is missing once it has room again."""

import time
from collections.abc import Callable

from clustersession.history.writer import Writer
from clustersession.model.snapshot import Snapshot
from clustersession.model.words import counted, length_in_words
from clustersession.scheduler.events import Calmed, Event, Noted


class DiskFullMonitor:
    def __init__(self, writer: Writer, post: Callable[[Event], None]) -> None:
        self._writer, self._post = writer, post
        self._since: float | None = None
        self._warning, self._warned = "", set[int | None]()

    def review(self, snapshot: Snapshot) -> None:
        journal = self._writer.journal
        if journal.trouble is None:
            return
        if self._since is None:
            self._since = time.monotonic()
            self._warning = (
                f"The history cannot be written in {self._writer.folder} ({journal.trouble}). "
                "Jobs go on, but their logs, metrics and reports are dropped until there is room. "
                "`clustersession prune` removes old sessions."
            )
        jobs: list[int | None] = [j.id for j in snapshot.running_jobs if j.id not in self._warned]
        if jobs or not self._warned:
            for job in jobs or [None]:
                self._warned.add(job)
                self._post(Noted("history_full", self._warning, job=job, warning=True))
            return
        journal.look_for_room()
        if journal.trouble is None:
            self._end(time.monotonic() - self._since)

    def _end(self, seconds: float) -> None:
        missing = ", ".join(counted(n, kind) for kind, n in sorted(self._writer.missing.items()))
        message = f"The history has room again, after {length_in_words(seconds)}."
        self._post(Noted("history_gap", f"{message} It lacks {missing or 'nothing'}."))
        for job in filter(None, self._warned):
            self._post(Calmed(job, self._warning))
        self._writer.missing.clear()
        self._since, self._warned = None, set()
