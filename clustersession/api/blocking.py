"""The same sessions and jobs, for code that does not await."""

import functools
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from clustersession.api import session, starting
from clustersession.client import job
from clustersession.client.background_loop import run_blocking
from clustersession.model.snapshot import JobState, SessionState

if TYPE_CHECKING:
    from ipywidgets import DOMWidget

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


def _function(call: Callable[P, Coroutine[Any, Any, T]], wrap: Callable[[T], U]) -> Callable[P, U]:
    @functools.wraps(call)
    def blocking(*args: P.args, **kwargs: P.kwargs) -> U:
        return wrap(run_blocking(call(*args, **kwargs)))

    return blocking


def _method_giving(
    call: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]], wrap: Callable[[T], U]
) -> Callable[Concatenate[Any, P], U]:
    @functools.wraps(call)
    def blocking(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> U:
        return wrap(run_blocking(call(self._async, *args, **kwargs)))

    return blocking


def _method(
    call: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    return _method_giving(call, lambda result: result)


class Job:
    """One run of a program on a session's nodes. `Session.run` and `Session.job` return one.

    Its `id` counts from 1 within the session, and its `name` is by default that of its program.
    """

    def __init__(self, wrapped: job.AsyncJob) -> None:
        self._async = wrapped
        self.id, self.name = wrapped.id, wrapped.name

    def __repr__(self) -> str:
        return repr(self._async)

    @property
    def state(self) -> JobState:
        """Its state, as text.

        That is pending, running, recovering, waiting or paused, and in the end succeeded, failed or
        cancelled.
        """
        return self._async.state

    @property
    def attempt(self) -> int:
        """The number of its present attempt: 0 while it is pending, then 1, 2 and so on."""
        return self._async.attempt

    @property
    def step(self) -> int | None:
        """The latest step that it reported, or None."""
        return self._async.step

    def dashboard(self) -> "DOMWidget":
        """Return a widget with live charts, logs and controls.

        Displaying this object in a notebook shows one too.
        """
        return self._async.dashboard()

    def _repr_mimebundle_(self, **_: object) -> Any:
        return self._async._repr_mimebundle_()

    wait = _method(job.AsyncJob.wait)
    wait_for = _method(job.AsyncJob.wait_for)
    cancel = _method(job.AsyncJob.cancel)
    why = _method(job.AsyncJob.why)
    stacks = _method(job.AsyncJob.stacks)
    pause = _method(job.AsyncJob.pause)
    resume = _method(job.AsyncJob.resume)
    debug = _method(job.AsyncJob.debug)
    profile = _method(job.AsyncJob.profile)
    eval = _method(job.AsyncJob.eval)
    logs = _method(job.AsyncJob.logs)
    history = _method(job.AsyncJob.history)


def _blocking_jobs(jobs: list[job.AsyncJob]) -> list[Job]:
    return [Job(each) for each in jobs]


class Session:
    """A set of nodes with a `name`. `start` and `attach` return one.

    It outlives this object and this process, until `stop`. Its tables are pandas DataFrames.
    """

    def __init__(self, wrapped: session.AsyncSession) -> None:
        self._async = wrapped
        self.name = wrapped.name

    def __repr__(self) -> str:
        return repr(self._async)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        run_blocking(self._async.__aexit__(*error))

    @property
    def state(self) -> SessionState:
        """Its state: starting, ready, changing, stopping or stopped."""
        return self._async.state

    def dashboard(self) -> "DOMWidget":
        """Return a widget with live charts, logs and controls.

        Displaying this object in a notebook shows one too.
        """
        return self._async.dashboard()

    def _repr_mimebundle_(self, **_: object) -> Any:
        return self._async._repr_mimebundle_()

    run = _method_giving(session.AsyncSession.run, Job)
    sweep = _method_giving(session.AsyncSession.sweep, _blocking_jobs)
    job = _method_giving(session.AsyncSession.job, Job)
    jobs = _method_giving(session.AsyncSession.jobs, _blocking_jobs)
    execute = _method(session.AsyncSession.execute)
    push = _method(session.AsyncSession.push)
    reset_cells = _method(session.AsyncSession.reset_cells)
    ray = _method(session.AsyncSession.ray)
    chaos = _method(session.AsyncSession.chaos)
    stop_chaos = _method(session.AsyncSession.stop_chaos)
    kill = _method(session.AsyncSession.kill)
    restart = _method(session.AsyncSession.restart)
    scale = _method(session.AsyncSession.scale)
    stop = _method(session.AsyncSession.stop)
    upload = _method(session.AsyncSession.upload)
    download = _method(session.AsyncSession.download)
    shell = _method(session.AsyncSession.shell)
    doctor = _method(session.AsyncSession.doctor)
    nodes = _method(session.AsyncSession.nodes)
    ranks = _method(session.AsyncSession.ranks)
    metrics = _method(session.AsyncSession.metrics)
    history = _method(session.AsyncSession.history)
    events = _method(session.AsyncSession.events)
    logs = _method(session.AsyncSession.logs)


def _undone_if_interrupted(
    call: Callable[P, Coroutine[Any, Any, session.AsyncSession]],
) -> Callable[P, Session]:
    """An interrupt can also come after the start is over, and before its caller has the session."""

    @functools.wraps(call)
    def blocking(*args: P.args, **kwargs: P.kwargs) -> Session:
        made = []

        async def make() -> None:
            made.append(await call(*args, **kwargs))

        try:
            run_blocking(make())
            return Session(made[0])
        except BaseException as error:
            if made:
                run_blocking(starting.undo_start(made[0], error))
            raise

    return blocking


start = _undone_if_interrupted(starting.start)
attach = _function(starting.attach, Session)
sessions = _function(starting.sessions, lambda found: [Session(each) for each in found])
