"""The scheduler's state as rows, so that a decision stores only those that it has changed.

Each node, each node's files and each worker of a job has a row. Row 0 holds all the rest.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from clustersession.protocol import frames
from clustersession.scheduler.files_state import NodeFiles
from clustersession.scheduler.state import Node, State, WorkerRecord

_NODE, _FILES, _WORKER = 1 << 60, 2 << 60, 3 << 60  # added to a node's or a worker's number


@dataclass
class _FilesRow:
    node: str
    files: NodeFiles


@dataclass
class _WorkerRow:
    job: int
    worker: WorkerRecord


_Row = Node | _FilesRow | _WorkerRow


class StateRows:
    def __init__(self) -> None:
        self._stored: dict[int, object] = {}  # the values that each row was packed from

    def load(self, rows: Iterable[bytes]) -> State:
        """From the frames, in the order of their ids."""
        rest, *others = rows
        state: State = frames.unpack(State, rest)
        jobs = {job.id: job for job in state.jobs}
        for frame in others:
            match row := frames.unpack(_Row, frame):
                case Node():
                    state.nodes[row.name] = row
                case _FilesRow():
                    state.files.nodes[row.node] = row.files
                case _WorkerRow():
                    jobs[row.job].workers[row.worker.id] = row.worker
        self.changes(state)
        return state

    def changes(self, state: State) -> dict[int, bytes | None]:
        """The frames of the rows that have changed since the last call, and None for those gone."""
        jobs = [replace(job, workers={}) if job.workers else job for job in state.jobs]
        rest = replace(state, nodes={}, jobs=jobs, files=replace(state.files, nodes={}))
        changes: dict[int, bytes | None] = {0: frames.pack(rest)}
        before, self._stored = self._stored, {}
        for id, values, row in _rows_of(state):
            self._stored[id] = values
            if before.pop(id, None) != values:
                changes[id] = frames.pack(row)
        return changes | dict.fromkeys(before)


def _rows_of(state: State) -> Iterator[tuple[int, object, _Row]]:
    for name, node in state.nodes.items():
        yield _NODE + _number(name), [*vars(node).values()], node
    for name, files in state.files.nodes.items():
        copies = [[*vars(copy).values()] for copy in files.copies]
        values = {
            **vars(files),
            "copies": copies,
            "paths": {**files.paths},
            "uploads": [*files.uploads],
        }
        yield _FILES + _number(name), values, _FilesRow(name, files)
    for job in state.jobs:
        for id, worker in job.workers.items():
            yield _WORKER + id, [*vars(worker).values()], _WorkerRow(job.id, worker)


def _number(node: str) -> int:
    return int(node.rpartition("-")[2])
