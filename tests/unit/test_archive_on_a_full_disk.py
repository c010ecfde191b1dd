"""Jobs are found by their place in the snapshot, so the archive must never have a gap."""

import asyncio
import sqlite3
import sys

from clustersession.controller.controller import Controller
from clustersession.history import sessions
from clustersession.model.commands import Cancel, Run
from clustersession.model.specs import JobSpec, Program, SessionSpec
from clustersession.protocol.requests import Submit
from clustersession.scheduler.jobs import FINISHED_JOBS_KEPT


def refuse(_):
    raise sqlite3.OperationalError("database or disk is full")


def test_a_job_that_could_not_be_archived_is_archived_later(tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTERSESSION_HOME", str(tmp_path))
    folder = sessions.create(SessionSpec("full", "local", {}, 0, sys.executable), None, None)
    ids = list(range(1, FINISHED_JOBS_KEPT + 4))

    async def jobs_of_the_next_controller():
        first = Controller(folder, folder.claim(1))
        for id in ids:
            first.accept(Submit(f"run {id}", Run(JobSpec("job", Program("script", "job.py")))))
            with monkeypatch.context() as patch:
                if id == FINISHED_JOBS_KEPT + 1:
                    patch.setattr(first.writer, "archive_job", refuse)
                first.accept(Submit(f"cancel {id}", Cancel(id)))
        first.ended.set_result(None)  # so that its timers do nothing
        first.writer.database.close()
        second = Controller(folder, folder.claim(2))
        second.writer.database.close()
        return second.snapshot().jobs

    assert [job.id for job in asyncio.run(jobs_of_the_next_controller())] == ids
