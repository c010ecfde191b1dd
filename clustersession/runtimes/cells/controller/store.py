"""The stored cells: their output, how each ended, and which of them a new rank replays."""

import os
import shutil
import time
from collections import Counter
from dataclasses import dataclass, replace

from clustersession.controller.recorder import Recorder
from clustersession.history import reader
from clustersession.history.writer import Writer
from clustersession.model.display import Shown
from clustersession.model.errors import ClusterError
from clustersession.model.orders import NO_JOB, Label
from clustersession.model.records import Chunk, code_blob
from clustersession.protocol import codec, frames
from clustersession.protocol.requests import LogPage, ReadLogs
from clustersession.runtimes.cells.controller.modules import ModuleTexts
from clustersession.runtimes.cells.messages import Cell, CellView

_REMEMBERED = 64  # cells that a client can still ask about


@dataclass
class CellRecord:
    id: str
    cell: Cell
    view: CellView
    workers: tuple[int, ...] = ()  # in rank order, once it has begun
    first_chunk: int | None = None  # its output follows this one
    last_chunk: int | None = None


class CellStore:
    def __init__(self, writer: Writer, recorder: Recorder) -> None:
        self._writer, self._recorder = writer, recorder
        self.modules = ModuleTexts(writer.blob_path("cell-modules"))
        stored = self._select(f"1 ORDER BY number DESC LIMIT {_REMEMBERED}")
        self.recent = {entry.id: entry for entry in reversed(stored)}
        self.latest = stored[0] if stored else None  # of those that have begun
        self._made = self.latest.cell.number if self.latest else 0
        self.setup = [entry.cell for entry in self._select("replayed ORDER BY number")]
        self._shown: Counter[int] = Counter()
        for cell in (*self.setup, *(entry.cell for entry in self.recent.values())):
            self._count_shown(cell)

    @property
    def latest_work(self) -> CellRecord | None:
        """Nobody wants to follow a push or a pull that is over."""
        begun = (entry for entry in reversed(self.recent.values()) if entry.workers)
        return next((e for e in begun if not (e.cell.moves_variables and e.view.ended)), None)

    def enter(self, id: str, cell: Cell) -> CellRecord:
        shown = cell.shown_number or self._made + 1
        cell = replace(cell, number=self._made + 1, shown_number=shown, repeats=self._shown[shown])
        if cell.file:
            kept = self._writer.blob_path(f"push-{id}")
            try:
                cell = replace(cell, file=str(shutil.move(cell.file, kept)))
            except OSError as error:
                raise ClusterError(f"Cannot keep the pushed values in {kept}: {error}.") from None
        self._made += 1
        self._count_shown(cell)
        self.recent[id] = CellRecord(id, cell, CellView(shown))
        while (
            len(self.recent) > _REMEMBERED
            and (oldest := next(iter(self.recent.values()))).view.ended
        ):
            del self.recent[oldest.id]
        return self.recent[id]

    def begin(self, entry: CellRecord, workers: tuple[int, ...]) -> None:
        entry.workers, entry.first_chunk, self.latest = workers, self._writer.last_chunk, entry
        self.save(entry)
        self._recorder.commit()  # or a new controller could give its number to another cell

    def end(self, entry: CellRecord, view: CellView) -> None:
        """End the cell. `settle` stores that later, so that the client need not wait for it."""
        entry.view, entry.last_chunk = replace(view, ended=True), self._writer.last_chunk
        if not entry.workers:
            _remove_values(entry.cell)

    def settle(self, entry: CellRecord) -> None:
        replayed = entry.cell.is_replayed and entry.view.results is not None
        if replayed:  # a new rank goes through the same texts, and so ends with the same variables
            entry.cell = replace(entry.cell, modules=self.modules.sources)
        self.save(entry, replayed)
        if replayed:
            self._forget(self._overwritten_by(entry.cell))
            self.setup.append(entry.cell)
        else:
            _remove_values(entry.cell)

    def save(self, entry: CellRecord, replayed: bool = False) -> None:
        if entry.view.results:
            entry = replace(entry, view=replace(entry.view, results=None))
        with self._recorder.tolerating_full_disk():
            row = (entry.cell.number, replayed, frames.pack(entry))
            self._writer.journal.change("REPLACE INTO cells VALUES (?, ?, ?)", row)

    def keep_as_job(self, cell: Cell, job: int) -> None:
        cell = replace(cell, modules=self.modules.sources)
        with self._recorder.tolerating_full_disk():
            self._writer.blob_path(code_blob(job)).write_bytes(frames.pack(cell))

    def forget_setup(self) -> None:
        self._forget(list(self.setup))
        self.modules.forget()

    def tell(self, message: str) -> None:
        """A notice among the running cell's output."""
        line = codec.to_line(Shown("notice", {"text/plain": message}))
        with self._recorder.tolerating_full_disk():
            self._writer.add_lines(Chunk(0, time.time(), Label(NO_JOB, 1, 0), "", "shown", line))

    def output(self, entry: CellRecord, cursor: int | None) -> LogPage:
        if entry.first_chunk is None:
            return LogPage((), None, more=False)
        after = entry.first_chunk if cursor is None else cursor
        page = LogPage((), after, more=False)
        if after == self._writer.last_chunk and entry.view.ended:
            return page
        job = entry.view.job or NO_JOB
        query = ReadLogs(job, cursor=after, cells=True, last=entry.last_chunk)
        page = reader.logs(self._writer.folder, self._writer.database, query)
        unfinished = () if entry.view.ended else self._recorder.unfinished_lines(query)
        return replace(page, unfinished=unfinished)

    def _count_shown(self, cell: Cell) -> None:
        if not cell.moves_variables:
            self._shown[cell.shown_number] = max(self._shown[cell.shown_number], cell.repeats + 1)

    def _overwritten_by(self, cell: Cell) -> list[Cell]:
        """Earlier pushes of the same names, which no setup cell can have used."""
        names, found = set(cell.source.split(", ")), []
        for earlier in reversed(self.setup) if cell.kind == "push" else ():
            if earlier.kind != "push":
                break
            if names.issuperset(earlier.source.split(", ")):
                found.append(earlier)
        return found

    def _forget(self, cells: list[Cell]) -> None:
        for cell in cells:
            self.setup.remove(cell)
            with self._recorder.tolerating_full_disk():
                update = "UPDATE cells SET replayed = 0 WHERE number = ?"
                self._writer.journal.change(update, (cell.number,))
            _remove_values(cell)

    def _select(self, condition: str) -> list[CellRecord]:
        rows = self._writer.database.execute(f"SELECT frame FROM cells WHERE {condition}")
        return [frames.unpack(CellRecord, frame) for (frame,) in rows]


def _remove_values(cell: Cell) -> None:
    if cell.file and os.path.exists(cell.file):
        os.unlink(cell.file)
