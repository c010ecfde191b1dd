"""What a page does with jobs: run one, profile it, and talk to its debugger."""

import asyncio
import itertools
import secrets
from pathlib import Path

from clustersession.api.session import AsyncSession
from clustersession.client.connection import Connection
from clustersession.frontends.jupyter.views import run_form
from clustersession.frontends.jupyter.views.actions import connect, refuse_if_late, whole_number
from clustersession.frontends.jupyter.views.messages import (
    AskRunForm,
    Debug,
    Field,
    ProfileResult,
    ProfileRow,
    RecordProfile,
    RunScript,
)
from clustersession.model.errors import BadInput
from clustersession.model.specs import JobSpec
from clustersession.protocol.requests import ReadJobSpecs

_PROFILE_ROWS = 50  # of each rank
traces: dict[str, Path] = {}  # those that pages may download, by key


class _SessionInFolder(AsyncSession):
    """The server's own working folder means nothing to the person, and many pages share it."""

    def __init__(self, connection: Connection, folder: str) -> None:
        super().__init__(connection)
        self._own_folder = folder

    def _folder(self) -> str:
        return self._connection.spec.workdir or self._own_folder


async def form(request: AskRunForm, root: Path) -> tuple[Field, ...]:
    earlier = await _spec(connect(request.session), request.like)
    return await asyncio.to_thread(run_form.fields, root, earlier)


async def run(request: RunScript, root: Path) -> int:
    refuse_if_late(request.clicked)
    connection = connect(request.session)
    launch = run_form.read(request.fields, root, await _spec(connection, request.like))
    try:
        job = await _SessionInFolder(connection, launch.folder).run(launch.target, **launch.options)
    except BadInput as error:
        raise run_form.refusal(error) from None
    return job.id


async def profile(request: RecordProfile) -> ProfileResult:
    refuse_if_late(request.clicked)
    job = await AsyncSession(connect(request.session)).job(request.job)
    recorded = await job.profile(steps := whole_number(request.steps.strip()))
    rows = [
        ProfileRow(**{name: row[name] for name in ProfileRow.__annotations__})
        for _, own in itertools.groupby(recorded.rows, key=lambda row: row["rank"])
        for row in itertools.islice(own, _PROFILE_ROWS)
    ]
    traces[key := secrets.token_hex(8)] = recorded.trace
    return ProfileResult(steps, tuple(rows), str(recorded.trace), key)


async def debug(request: Debug) -> None:
    refuse_if_late(request.clicked)
    job = await AsyncSession(connect(request.session)).job(request.job)
    for stopped in (await job._view()).breakpoints:
        if (stopped.rank, stopped.number) == (request.rank, request.number):
            return await job._answer_prompt(stopped, request.line)
    raise BadInput(f"Rank {request.rank} has left that prompt, so nothing was sent.")


async def _spec(connection: Connection, job: int | None) -> JobSpec | None:
    if job is None:
        return None
    specs: dict[int, JobSpec] = (await connection.read(ReadJobSpecs())).specs
    if job not in specs:
        raise BadInput(f"Session {connection.name!r} has no job {job}.")
    return specs[job]
