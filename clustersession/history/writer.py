"""Writes a session's history. What `commit` has not confirmed may be lost, but never half kept.

While the disk is full it keeps the state, commands and events, and counts the rest as missing.
"""

import json
import sqlite3
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from clustersession.diagnosis.secrets import conceal
from clustersession.history import database, logfiles
from clustersession.history.curve_writer import MOST_REPORTED, CurveWriter
from clustersession.history.journal import Journal
from clustersession.history.logfiles import LogFiles
from clustersession.history.thinning import Levels, Spikes, Thinner
from clustersession.model.metrics import LOAD_COLUMNS
from clustersession.model.orders import Label
from clustersession.model.records import Blob, Chunk, Report, Sample
from clustersession.model.sizes import size_in_words
from clustersession.model.snapshot import JobView, NodeView, TimelineEvent
from clustersession.model.specs import JobSpec
from clustersession.model.trends import Point
from clustersession.model.words import printable
from clustersession.protocol import codec, frames

StorageError = (OSError, sqlite3.OperationalError)
MOST_EVENTS = 100_000
MOST_COMMANDS = 10_000  # whose repeat does nothing
_DROPPED_CHUNKS = 1000  # at a time
# Its columns are named, since their order depends on the release that made the history.
_LOAD_NAMES = ", ".join(f'"{name}"' for name in LOAD_COLUMNS)
_METRICS_INTO = f"metrics (id, time, job, attempt, node, rank, {_LOAD_NAMES}, role, pid, level)"


class Writer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.database = database.open_for_writing(folder)
        end = self._number("SELECT MAX(id) FROM chunks")
        start = logfiles.start_of(logfiles.segment_of(end))
        chunks = self._number("SELECT COUNT(*) FROM chunks WHERE id > ?", start)
        self._logs = LogFiles(folder, end, chunks)
        (folder / "parcels").mkdir(exist_ok=True)
        self.journal = Journal(folder, self.database)
        self.missing: Counter[str] = Counter()  # for the full disk, by kind of record
        self._gaps: set[tuple[Label, str]] = set()  # the gaps that the log already marks
        self._state_rows: dict[int, bytes | None] = {}  # changed since the last commit
        self._is_state_written = True
        self._levels, self._spikes = Levels(), Spikes()
        self._curves = CurveWriter(self.database, self.journal)
        self._thinners: dict[tuple[str, int | None], Thinner] = {}
        self._thinned = set(self.database.execute("SELECT name, job FROM thinned"))

    @property
    def last_chunk(self) -> int:
        return self._logs.end

    def state(self) -> dict[int, bytes]:
        """Its rows, in the order of their ids."""
        query = "SELECT id, frame FROM state WHERE frame IS NOT NULL ORDER BY id"
        return dict(self.database.execute(query))

    def save_state(self, rows: Mapping[int, bytes | None]) -> None:
        """None removes a row. One statement makes all changes since the last commit, or none."""
        self._state_rows.update(rows)
        self._is_state_written = False
        self.journal.change(
            "REPLACE INTO state VALUES (?, ?)", *self._state_rows.items(), key="state"
        )
        self._is_state_written = True

    def add_job(self, job: int, spec: JobSpec) -> None:
        program = replace(spec.program, env=conceal(spec.program.env))
        # Without the options, no runtime's class is part of the stored format.
        row = (job, codec.to_json(replace(spec, program=program, options=None), []))
        self.journal.change("REPLACE INTO jobs VALUES (?, ?, NULL)", row)

    def add_job_nodes(self, nodes: Iterable[NodeView]) -> None:
        if rows := [(node.job, node.node, node.host, node.cpus, node.gpus) for node in nodes]:
            self.journal.change("INSERT OR IGNORE INTO job_nodes VALUES (NULL, ?,?,?,?,?)", *rows)

    def archive_job(self, view: JobView) -> None:
        row = (codec.to_json(view, []), view.id)
        self.journal.change("UPDATE jobs SET view = ? WHERE id = ?", row)

    def archived_jobs(self) -> list[JobView]:
        rows = self.database.execute("SELECT view FROM jobs WHERE view IS NOT NULL ORDER BY id")
        return [codec.decode(JobView, json.loads(view)) for (view,) in rows]

    def answer_to(self, command: str) -> int | None:
        query = "SELECT answer FROM commands WHERE id = ?"
        row = self.database.execute(query, (command,)).fetchone()
        return row[0] if row else None

    def save_answer(self, command: str, answer: int) -> None:
        self.journal.change("REPLACE INTO commands VALUES (?, ?)", (command, answer))
        self._keep_newest("commands", MOST_COMMANDS)

    def cursors(self) -> dict[str, int]:
        return dict(self.database.execute("SELECT agent, batch FROM cursors"))

    def save_cursors(self, batches: Iterable[tuple[str, int]]) -> None:
        for agent, batch in batches:
            change = "REPLACE INTO cursors VALUES (?, ?)"
            self.journal.change(change, (agent, batch), key=("cursor", agent))

    def add_event(self, event: TimelineEvent) -> None:
        # A message can quote a path that is not UTF-8, which SQLite refuses.
        message = printable(event.message).encode(errors="backslashreplace").decode()
        row = (event.time, event.kind, event.node, message, event.job)
        self.journal.change("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?)", row)
        if self._keep_newest("events", MOST_EVENTS):
            self._tell_once("events", None, f"Only the newest {MOST_EVENTS:,} events are kept.")

    def add_samples(self, node: str, samples: Sequence[Sample]) -> None:
        rows = [
            (
                *(s.time, s.label.job, s.label.attempt, node, s.label.rank),
                *(*vars(s.load).values(), s.label.role, s.label.pid or None),
                self._levels.next((node, s.label), int(s.time)),
            )
            for s in samples
        ]
        self._add_thinly("metrics", None, rows, "load sample")

    def add_reports(self, job: int, reports: Iterable[Report]) -> None:
        rows, are_charted = [], True
        for r in reports:
            series = (job, r.rank, hash(tuple(r.values)))
            level = max(self._levels.next(series, r.step or 0), self._spikes.next(series, r.values))
            values = json.dumps(r.values)
            rows.append((r.time, job, r.attempt, r.step, r.rank, r.world_size, values, level))
            if not self.journal.trouble:
                are_charted &= self._curves.add_report(job, r)
        self._add_thinly("reports", job, rows, "report")
        if not are_charted:
            message = f"Only the first {MOST_REPORTED} values that job {job} reports have charts."
            self._tell_once("curves", job, f"{message} Its history has them all.")

    def add_points(self, job: int, points: Mapping[str, Point]) -> None:
        if not self.journal.trouble:
            self._curves.add_points(job, points)

    def add_lines(self, chunk: Chunk) -> None:
        if not self.journal.trouble:
            try:
                end = self._logs.append(chunk.lines)
            except OSError as error:
                self.journal.give_way(error)
            else:
                self._index(end, len(chunk.lines), chunk, chunk.stream)
                self._gaps.clear()
                if self._logs.is_over_cap:
                    self._keep_under_cap()
                return
        self.missing["line"] += chunk.lines.count(b"\n")
        if (chunk.label, chunk.node) not in self._gaps:
            self._gaps.add((chunk.label, chunk.node))
            self._index(self._logs.skip(), 0, chunk, "notice")

    def blob_path(self, name: str) -> Path:
        return self.folder / "parcels" / Path(name).name

    def add_blob(self, blob: Blob) -> None:
        """If a piece cannot be written, there is no draft for the later ones to go into."""
        path = self.blob_path(blob.name)
        draft = path.with_suffix(".part")
        if blob.offset and not draft.exists():
            return
        try:
            with draft.open("r+b" if blob.offset else "wb") as file:
                file.seek(blob.offset)
                file.write(blob.data)
        except OSError:
            draft.unlink(missing_ok=True)
            self.missing["result"] += 1
            raise
        if blob.offset + len(blob.data) == blob.size:
            draft.replace(path)

    def commit(self) -> None:
        self._curves.flush()
        self.journal.commit()
        if self._is_state_written and not self.database.in_transaction:
            self._remove_empty_rows()
        # Only now, so that the stored index never names a file that is gone.
        if self._logs.is_over_cap and not self.database.in_transaction:
            self._logs.drop_before(self._number("SELECT MIN(id) FROM chunks"))

    def close(self) -> None:
        """Close the history for good, without the values of `env=`, which may be secrets."""
        rows = self.state().items()
        self.save_state(
            {id: frames.pack(_without_env(frames.unpack(Any, row))) for id, row in rows}
        )
        self._curves.flush()
        self._logs.close()
        self.journal.close()
        database.close_for_good(self.database)

    def _remove_empty_rows(self) -> None:
        gone = [(id,) for id, frame in self._state_rows.items() if frame is None]
        self._state_rows = {}
        if gone:
            self.journal.change("DELETE FROM state WHERE id = ? AND frame IS NULL", *gone)
            self.journal.commit()

    def _index(self, end: int, size: int, chunk: Chunk, stream: str) -> None:
        row = (end, size, chunk.time, chunk.node, stream, *vars(chunk.label).values())
        self.journal.change("INSERT INTO chunks VALUES (?,?,?,?,?, ?,?,?,?,?)", row)

    def _keep_under_cap(self) -> None:
        """The oldest segment leaves the index a piece at a time."""
        piece = "SELECT MAX(id) FROM (SELECT id FROM chunks WHERE id < ? ORDER BY id LIMIT ?)"
        if edge := self._number(piece, self._logs.floor, _DROPPED_CHUNKS):
            self.journal.change(
                "REPLACE INTO dropped SELECT job, MAX(id), time, attempt FROM chunks NOT INDEXED "
                "WHERE id <= ? GROUP BY job",
                (edge,),
            )
            self.journal.change("DELETE FROM chunks WHERE id <= ?", (edge,))
            cap = size_in_words(logfiles.SEGMENTS * logfiles.SEGMENT_BYTES)
            self._tell_once("logs", None, f"The logs have reached {cap}; the oldest are dropped.")

    def _add_thinly(self, table: str, job: int | None, rows: list[Any], kind: str) -> None:
        if not rows:
            return
        if self.journal.trouble:
            self.missing[kind] += len(rows)
            return
        if (thinner := self._thinners.get((table, job))) is None:
            thinner = self._thinners[table, job] = Thinner(self.database, self.journal, table, job)
        into = _METRICS_INTO if table == "metrics" else table
        self.journal.change(f"INSERT INTO {into} VALUES (NULL{', ?' * len(rows[0])})", *rows)
        if thinner.added(len(rows)):
            whose, limit = "The session" if job is None else f"Job {job}", thinner.limit
            message = (
                f"{whose} has reached {limit.rows:,} {kind}s. From now on all but the newest "
                f"{limit.whole:,} are thinned evenly."
            )
            self._tell_once(table, job, message)

    def _keep_newest(self, table: str, count: int) -> int:
        change = f"DELETE FROM {table} WHERE rowid <= (SELECT MAX(rowid) FROM {table}) - ?"
        return self.journal.change(change, (count,), key=table)

    def _tell_once(self, name: str, job: int | None, message: str) -> None:
        if (name, job) not in self._thinned:
            self._thinned.add((name, job))
            self.journal.change("INSERT INTO thinned VALUES (?, ?)", (name, job))
            self.add_event(TimelineEvent(time.time(), "history_thinned", None, message, job))

    def _number(self, query: str, *values: int) -> int:
        return self.database.execute(query, values).fetchone()[0] or 0


def _without_env(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: {} if key == "env" else _without_env(value) for key, value in data.items()}
    return [_without_env(item) for item in data] if isinstance(data, list) else data
