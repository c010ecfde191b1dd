"""Writes a session's history. What `commit` has not confirmed may be lost, but never half kept."""

import json
import sqlite3
from collections.abc import Iterable
from dataclasses import astuple
from pathlib import Path

from clustersession.history import database
from clustersession.history.logfiles import LogFiles
from clustersession.model.records import Chunk, Parcel, Report, Sample
from clustersession.model.snapshot import Happening
from clustersession.model.trends import Point
from clustersession.wire import codec

StorageError = (OSError, sqlite3.OperationalError)


class Writer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.database = database.open_for_writing(folder)
        last = "SELECT id, segment, offset + size FROM chunks ORDER BY id DESC LIMIT 1"
        chunk, *end = self.database.execute(last).fetchone() or (0, 0, 0)
        self.last_chunk: int = chunk
        self._logs = LogFiles(folder, *end)
        (folder / "parcels").mkdir(exist_ok=True)

    def state(self) -> bytes | None:
        row = self.database.execute("SELECT frame FROM state").fetchone()
        return row[0] if row else None

    def save_state(self, frame: bytes) -> None:
        self.database.execute("REPLACE INTO state VALUES (0, ?)", (frame,))

    def answer_to(self, command: str) -> int | None:
        query = "SELECT answer FROM commands WHERE id = ?"
        row = self.database.execute(query, (command,)).fetchone()
        return row[0] if row else None

    def save_answer(self, command: str, answer: int) -> None:
        self.database.execute("REPLACE INTO commands VALUES (?, ?)", (command, answer))

    def cursors(self) -> dict[str, int]:
        return dict(self.database.execute("SELECT agent, batch FROM cursors"))

    def save_cursors(self, batches: Iterable[tuple[str, int]]) -> None:
        for agent_and_batch in batches:
            self.database.execute("REPLACE INTO cursors VALUES (?, ?)", agent_and_batch)

    def add_event(self, event: Happening) -> None:
        # A message can quote a path that is not UTF-8, which SQLite refuses.
        message = event.message.encode(errors="backslashreplace").decode()
        row = (event.time, event.kind, event.node, message, event.job)
        self.database.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?)", row)

    def add_sample(self, node: str, sample: Sample) -> None:
        label = sample.label
        row = (sample.time, label.job, label.attempt, node, label.rank, *astuple(sample.load))
        self.database.execute(
            "INSERT INTO metrics VALUES (NULL, ?,?,?,?,?, ?,?,?,?,?, ?,?)",
            (*row, label.role, label.pid or None),
        )

    def add_reports(self, job: int, reports: Iterable[Report]) -> None:
        rows = (
            (r.time, job, r.attempt, r.step, r.rank, r.world_size, json.dumps(r.values))
            for r in reports
        )
        self.database.executemany("INSERT INTO reports VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", rows)

    def add_point(self, point: Point) -> None:
        row = (point.time, point.job, codec.to_json(point, []))
        self.database.execute("REPLACE INTO trends VALUES (?, ?, ?)", row)

    def add_lines(self, chunk: Chunk) -> None:
        segment, offset = self._logs.append(chunk.lines)
        label = chunk.label
        row = (chunk.time, label.job, label.attempt, label.rank, chunk.node, chunk.stream)
        added = self.database.execute(
            "INSERT INTO chunks VALUES (NULL, ?,?,?,?,?,?, ?,?,?, ?,?)",
            (*row, segment, offset, len(chunk.lines), label.role, label.pid),
        )
        self.last_chunk = added.lastrowid or 0
        if offset == 0 and (dropped := self._logs.drop_oldest()) is not None:
            self._mark_dropped(dropped)

    def parcel_path(self, name: str) -> Path:
        return self.folder / "parcels" / Path(name).name

    def add_parcel(self, parcel: Parcel) -> None:
        path = self.parcel_path(parcel.name)
        draft = path.with_suffix(".part")
        with draft.open("r+b" if parcel.offset else "wb") as file:
            file.seek(parcel.offset)
            file.write(parcel.data)
        if parcel.offset + len(parcel.data) == parcel.size:
            draft.replace(path)

    def commit(self) -> None:
        self.database.commit()

    def close(self) -> None:
        self._logs.close()
        database.close_for_good(self.database)

    def _mark_dropped(self, segment: int) -> None:
        """Keep one empty chunk for each rank that lost lines; the reader shows it as a notice."""
        self.database.execute(
            "DELETE FROM chunks WHERE segment <= :s AND id NOT IN "
            "(SELECT MAX(id) FROM chunks WHERE segment <= :s GROUP BY job, node, rank)",
            {"s": segment},
        )
        self.database.execute(
            "UPDATE chunks SET size = 0, stream = 'notice' WHERE segment <= ?", (segment,)
        )
