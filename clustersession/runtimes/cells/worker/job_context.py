"""The time in which a cell worker is also a rank of a job, and speaks from that rank's folder."""

import os
from dataclasses import replace

from clustersession.protocol import frames, rank
from clustersession.rank import channel, profiling
from clustersession.rank.reporting import close_reporter
from clustersession.runtimes.cells.messages import Cell, Finished, JobAssignment, JobEnded


class JobContext:
    def __init__(self, job_assignment: JobAssignment) -> None:
        self._job_assignment = job_assignment
        self._before = {name: os.environ.get(name) for name in job_assignment.env}
        with open(f"{job_assignment.folder}/{rank.LAUNCH}", "rb") as file:
            self._launch: rank.Launch = frames.read(rank.Launch, file)
        os.environ.update(job_assignment.env)

    def cell(self) -> Cell:
        assert self._launch.code_path is not None
        with open(self._launch.code_path, "rb") as file:
            cell: Cell = frames.read(Cell, file)
        return replace(cell, folder=self._launch.program.folder, home=cell.folder)

    def leave(self, finished: Finished, evicted: bool) -> None:
        profiling.finish()
        if finished.value is not None:
            channel.deliver_pickled(self._launch.result_blob, finished.value)
        if finished.error and not (evicted and finished.echo):
            channel.tell(rank.Raised(finished.error))
        close_reporter()
        for name, value in self._before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        channel.tell(JobEnded(1 if finished.error else 0), self._job_assignment.folder)
