"""Lets the elastic loop run in a cell: at its start, the cell becomes a job."""

from collections.abc import Callable

from clustersession.elastic import supervision
from clustersession.elastic.group import Group
from clustersession.elastic.supervision import SessionSupervisor, Supervisor


class CellSupervisor(Supervisor):
    """The loop's supervisor between jobs, which hands over to a real one for each job."""

    is_in_cell = True

    def __init__(self, become_job: Callable[[], None], on_seat: Callable[[int, int], None]) -> None:
        super().__init__()
        self._become_job, self._on_seat = become_job, on_seat
        self._job: SessionSupervisor | None = None
        supervision.set_supervisor(self)

    def for_training(self) -> Supervisor:
        self._become_job()
        self._job = _JobSupervisor(self._on_seat)
        supervision.set_supervisor(self._job)
        return self._job

    def abort_job(self) -> None:
        if job := self._job:
            job.abort_current_group()

    def end_job(self) -> None:
        job, self._job = self._job, None
        if job:
            job.end_job()
            supervision.set_supervisor(self)


class _JobSupervisor(SessionSupervisor):
    is_in_cell = True

    def __init__(self, on_seat: Callable[[int, int], None]) -> None:
        super().__init__()
        self._on_seat = on_seat

    def take_seat(self, seconds: float) -> Group | None:
        if group := super().take_seat(seconds):
            self._on_seat(group.seat.rank, group.seat.world_size)
        return group
