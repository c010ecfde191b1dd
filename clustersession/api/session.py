"""A session, for async code."""

import os
import secrets
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from clustersession.api import job_specs, sweeps
from clustersession.api.job_specs import RunOptions
from clustersession.api.waits import service_obstacle, wait_until_ready, wait_until_stopped
from clustersession.client import dashboards, floods, programs, tables
from clustersession.client.connection import Connection
from clustersession.client.job import AsyncJob
from clustersession.client.latest import follow_if_awaited, latest_snapshot
from clustersession.client.logs import LogReader, Nodes, Pattern, Ranks, rank_numbers
from clustersession.client.runtimes import ConfiguredRuntime
from clustersession.client.terminal import run_shell
from clustersession.client.waiting import Wait
from clustersession.model import checks
from clustersession.model.commands import Cancel, Chaos, Kill, Restart, Run, Scale, Stop
from clustersession.model.debug import log_and_ignore
from clustersession.model.durations import Duration, seconds
from clustersession.model.errors import BadInput, ClusterError, Overtaken
from clustersession.model.snapshot import SessionState, Snapshot
from clustersession.model.words import counted
from clustersession.protocol.requests import Checkup, Doctor, Done, Download, ReadTable, Upload
from clustersession.runtimes.cells.client import packed_for_push, run_cell
from clustersession.runtimes.cells.messages import Cell, CellKind, ResetCells
from clustersession.runtimes.ray import client as ray

if TYPE_CHECKING:
    import pandas as pd
    from ipywidgets import DOMWidget

_LEAST_CHAOS_SECONDS = 0.01


class AsyncSession:
    """A named set of nodes. It outlives this object and this process, until `stop`."""

    def __init__(self, connection: Connection, created: bool = False) -> None:
        self._connection, self._created = connection, created
        self.name = connection.name
        follow_if_awaited(connection)

    def __repr__(self) -> str:
        snapshot = latest_snapshot(self._connection)
        return f"<Session {self.name!r}: {snapshot.state}, {counted(len(snapshot.nodes), 'node')}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._created:
            await self.stop()

    @property
    def state(self) -> SessionState:
        """Its state: starting, ready, changing, stopping or stopped."""
        return latest_snapshot(self._connection).state

    def dashboard(self) -> "DOMWidget":
        """Return a widget with live charts, logs and controls.

        Displaying this object in a notebook shows one too.
        """
        return dashboards.dashboard(self._connection)

    def _repr_mimebundle_(self, **_: object) -> Any:
        return dashboards.displayed(self._connection)

    async def run(
        self,
        target: programs.Target,
        *,
        args: Sequence[Any] = (),
        name: str | None = None,
        runtime: str | ConfiguredRuntime = "ddp",
        module: bool = False,
        nodes: int | tuple[int, int] | None = None,
        ranks_per_node: int | None = None,
        env: Mapping[str, object] | None = None,
        python: checks.PathLike | None = None,
        max_restarts: int | None = None,
        resume_args: Sequence[Any] = (),
        outputs: Sequence[checks.PathLike] = (),
        warm: bool | Literal["auto"] = "auto",
        grace: Duration = 10,
        signal: str | int = "SIGTERM",
        hang_timeout: Duration | None = None,
        elastic: bool = True,
    ) -> AsyncJob:
        """Start a job on the session's nodes, or queue it, and return it at once.

        Args:
            target: A script's path, a module's name, a list of a program and its arguments, or a
                function. A function needs the same minor version of Python on the nodes.
            args: The target's arguments. Those of a function can be any objects.
            name: What to call the job in tables and charts. The default is its program's name.
            runtime: "ddp" for torch.distributed, "ray", "mpi", or roles such as `Roles(ps=2,
                worker=2)`.
            module: Whether `target` is a module's name, as for `python -m`.
            nodes: A number of nodes, or a range such as `(1, 4)` in which any size will do. Other
                jobs can run on the rest. By default the job takes the whole session, at any size.
            ranks_per_node: In place of the session's, for this job.
            env: Environment variables for this job, on top of the session's.
            python: Another interpreter for this job.
            max_restarts: How often to restart in all, after signals and exceptions alike. By
                default an exception fails the job, and a signal restarts it up to three times
                without progress.
            resume_args: Arguments that are appended on every attempt but the first.
            outputs: Files, folders and globs to fetch from nodes that do not share the working
                folder. By default all that the job writes in that folder is fetched.
            warm: True always forks the ranks from a process that has torch imported, and False
                never does. "auto" does so unless the script could tell.
            grace: How long a rank has from `signal` until it is killed.
            signal: What asks ranks to stop. Any but SIGTERM goes to the rank's own process alone.
            hang_timeout: Restart after this long without progress. By default a hang is only
                reported.
            elastic: False runs a script that uses Hugging Face's or Lightning's Trainer as an
                ordinary one, whose ranks all restart after a kill.
        """
        options = RunOptions(
            args=args,
            name=name,
            runtime=runtime,
            module=module,
            nodes=nodes,
            ranks_per_node=ranks_per_node,
            env=env,
            python=python,
            max_restarts=max_restarts,
            resume_args=resume_args,
            outputs=outputs,
            warm=warm,
            grace=grace,
            signal=signal,
            hang_timeout=hang_timeout,
            elastic=elastic,
        )
        return await self._submit(target, options, {})

    async def sweep(
        self, /, target: programs.Target, grid: sweeps.Grid, **run_options: Any
    ) -> list[AsyncJob]:
        """Start a job for each combination of some arguments, and return the jobs at once.

        They run side by side as far as there are nodes, and the rest wait in order.

        Args:
            target: As for `run`.
            grid: Each argument and its values, such as `{"--lr": [0.1, 0.01]}`, or a list with a
                dict of arguments for each job. They follow `args`, and a function gets them by
                name. There can be 1,000 jobs.
            **run_options: Those of `run`. `nodes` is 1 by default, and a job's name is `name` with
                its combination after it.
        """
        options = sweeps.options_of(AsyncSession.run.__kwdefaults__ or {}, run_options)
        jobs: list[AsyncJob] = []
        try:
            for each, keywords in sweeps.runs(target, grid, options):
                jobs.append(await self._submit(target, each, keywords))
        except BaseException:  # the caller will never have these
            with log_and_ignore(ClusterError):
                for job in reversed(jobs):
                    await self._connection.submit(Cancel(job.id))
            raise
        return jobs

    async def execute(self, code: str, *, ranks: Ranks = None, setup: bool = False) -> list[Any]:
        """Run code on the ranks, print their output here, and return each one's last value.

        Ranks keep their variables from one call to the next. They have `rank`, `world_size`,
        `device` and a default process group.

        Args:
            code: Python source.
            ranks: Run it only on this rank, or on these. By default it runs on all.
            setup: Whether ranks that come later run it too. Such code may not communicate.

        Raises:
            CellFailed: The code raised on some rank, or a rank was lost.
        """
        if not isinstance(code, str):
            raise BadInput(f"execute takes Python source as a string, not a {type(code).__name__}.")
        if setup and ranks is not None:
            raise BadInput("Setup code runs on all ranks; leave out ranks=.")
        cell = self._cell(_dedented(code), "setup" if setup else "plain", ranks, shows=False)
        return await (await run_cell(self._connection, cell)).values()

    async def push(self, /, **values: object) -> None:
        """Give variables to the code that `execute` runs, also on ranks that come later.

        Args:
            **values: Each variable's name and value. Tensors arrive on the CPU.
        """
        if not values:
            raise BadInput("push needs variables, as in push(batch_size=64).")
        with packed_for_push(self._connection, values) as file:
            cell = Cell(", ".join(values), self._folder(), "push", file=file)
            await (await run_cell(self._connection, cell)).values()

    async def ray(self, /, *, timeout: Duration | None = None, **options: Any) -> Any:
        """Start Ray on the nodes if need be, connect this process, and return Ray's context.

        Args:
            timeout: How long to wait before `Timeout` is raised. By default there is no limit.
            **options: Arguments for `ray.init`, such as `runtime_env`.
        """
        view = await ray.bring_up(self._connection, self._folder(), Wait("Ray", timeout))
        return await ray.connect(self._connection, view, options)

    async def chaos(
        self,
        every: Duration,
        count: int | None = None,
        seed: int | None = None,
        *,
        spare_head: bool = False,
    ) -> None:
        """Have a random node killed and replaced every so often, and return at once.

        Args:
            every: The time between two kills.
            count: How many nodes to kill. By default it goes on until `stop_chaos`.
            seed: The seed for the choice of nodes.
            spare_head: Whether to leave out Ray's head or, without Ray, rank 0's node.
        """
        if (pause := seconds(every, "every")) < _LEAST_CHAOS_SECONDS:
            raise BadInput(f"every must be {_LEAST_CHAOS_SECONDS} s or more, not {every!r}.")
        seed = secrets.randbits(32) if seed is None else checks.whole_number(seed, "seed", 0)
        command = Chaos(pause, checks.optional_number(count, "count", 0), seed, bool(spare_head))
        await self._connection.submit(command)

    async def stop_chaos(self) -> None:
        """End what `chaos` began."""
        await self._connection.submit(Chaos(0, count=0))

    async def reset_cells(self) -> None:
        """End the cell workers, and forget their variables, the pushes and the setup code."""
        await self._connection.submit(ResetCells())

    async def jobs(self) -> list[AsyncJob]:
        """Return every job of the session, oldest first."""
        snapshot = await self._connection.snapshot()
        return [AsyncJob(self._connection, view.id, view.name) for view in snapshot.jobs]

    async def job(self, id: int | None = None) -> AsyncJob:
        """Return one of the session's jobs.

        Args:
            id: The job's number, counted from 1. The default is the latest.
        """
        jobs = await self.jobs()
        number = len(jobs) if id is None else checks.whole_number(id, "A job's id", 1)
        if not 1 <= number <= len(jobs):
            which = "jobs yet" if id is None else f"job {id}; it has had {len(jobs)}"
            raise BadInput(f"Session {self.name!r} has no {which}.")
        return jobs[number - 1]

    async def kill(
        self,
        node: str,
        replace: bool = False,
        *,
        wait: bool = True,
        timeout: Duration | None = None,
    ) -> None:
        """End a node now, and release it.

        Args:
            node: Its name, such as "node-0".
            replace: Whether to get another in its place. Otherwise the session wants one fewer.
            wait: Whether to wait until it is done.
            timeout: How long to wait before `Timeout` is raised. By default there is no limit.
        """
        waiting = Wait(f"{node} to be released", timeout)
        await waiting.submit(self._connection, Kill(str(node), bool(replace)))
        if wait:
            await waiting.until(
                self._connection,
                lambda s: (
                    "Its processes are ending." if any(n.node == node for n in s.nodes) else None
                ),
            )

    async def restart(
        self, node: str, *, wait: bool = True, timeout: Duration | None = None
    ) -> None:
        """Give a node new processes on the same allocation, gracefully.

        Args:
            node: Its name, such as "node-0".
            wait: Whether to wait until it is done.
            timeout: How long to wait before `Timeout` is raised. By default there is no limit.
        """
        waiting = Wait(f"{node} to restart", timeout)
        restarts = (await waiting.submit(self._connection, Restart(str(node)))).answer

        def obstacle(snapshot: Snapshot) -> str | None:
            view = next((n for n in snapshot.nodes if n.node == node), None)
            if view is None or view.state == "releasing":
                raise Overtaken(f"{node} was released or lost before it had restarted.")
            done = view.restarts >= restarts and view.state in ("ready", "spare")
            return service_obstacle(snapshot) if done else f"It is {view.state}."

        if wait:
            await waiting.until(self._connection, obstacle)

    async def scale(self, n: int, *, wait: bool = True, timeout: Duration | None = None) -> None:
        """Change the number of nodes. Shrinking is graceful.

        Args:
            n: How many nodes to have. At 0, a running job waits.
            wait: Whether to wait until that many are ready.
            timeout: How long to wait before `Timeout` is raised. By default there is no limit.

        Raises:
            Overtaken: Another command asked for another size meanwhile.
        """
        wanted = checks.whole_number(n, "The number of nodes", 0, checks.MOST_NODES)
        waiting = Wait(counted(wanted, "node"), timeout)
        await waiting.submit(self._connection, Scale(wanted))
        if wait:
            await wait_until_ready(self._connection, waiting, wanted)

    async def stop(self, *, wait: bool = True, timeout: Duration | None = None) -> None:
        """Cancel the jobs and release every node. The history stays readable.

        Args:
            wait: Whether to wait until it is done.
            timeout: How long to wait before `Timeout` is raised. By default there is no limit.
        """
        waiting = Wait(f"session {self.name!r} to stop", timeout)
        await ray.disconnect(self._connection)
        await waiting.submit(self._connection, Stop())
        if wait:
            await wait_until_stopped(self._connection, waiting)

    async def upload(
        self, path: checks.PathLike, to: checks.PathLike | None = None, *, node: str | None = None
    ) -> None:
        """Copy a file or a folder to the nodes.

        Args:
            path: What to copy. Keep it in place, since nodes that come later get it too.
            to: Its path there, by default its name. A relative one lies in the folder where ranks
                run, and one that ends in "/" is the folder to put it in.
            node: Copy it to this node alone.
        """
        source = os.path.abspath(os.path.expanduser(path))
        if not os.path.exists(source):
            raise BadInput(f"There is no {source} to upload.")
        await self._connection.read(Upload(source, _named(to, source), self._folder(), node))

    async def download(
        self, path: checks.PathLike, to: checks.PathLike | None = None, *, node: str | None = None
    ) -> Path:
        """Copy a file or a folder from a node to this machine, and return where it went.

        Args:
            path: Its path on the node. A relative one lies in the folder where ranks run.
            to: Its path here, by default its name. One that ends in "/" is the folder to put it in.
            node: The node to copy from. The default is the first that has it.
        """
        source = os.fspath(path)
        target = os.path.abspath(os.path.expanduser(_named(to, source)))
        done: Done = await self._connection.read(Download(source, target, self._folder(), node))
        return Path(done.path)

    async def shell(self, node: str, argv: Sequence[Any] = ()) -> int:
        """Run a shell or a command on a node, and return its exit status.

        It uses this process's terminal, and the ranks' folder and environment.

        Args:
            node: Its name, such as "node-0".
            argv: A command and its arguments. Without one, a shell opens.
        """
        words = checks.words(argv, "argv")
        return await run_shell(self._connection, str(node), self._folder(), words)

    async def doctor(self) -> "pd.DataFrame":
        """Return a table of each node's packages, limits, clock, network and `problems`."""
        checkup: Checkup = await self._connection.read(Doctor())
        return tables.checkup(checkup.reports)

    async def nodes(self) -> "pd.DataFrame":
        """Return a table of the current nodes. One that can work is `ready`."""
        return tables.nodes(await self._connection.snapshot())

    async def ranks(self) -> "pd.DataFrame":
        """Return a table of the live ranks, with their latest step and load."""
        return tables.ranks(await self._connection.snapshot())

    async def metrics(self) -> "pd.DataFrame":
        """Return a table of each rank's load, once a second. Very old rows are thinned."""
        return await tables.metrics(self._connection)

    async def history(self) -> "pd.DataFrame":
        """Return one table of what all jobs have reported, with their `job`, `name` and `args`."""
        return await tables.history_of_all(self._connection)

    async def events(self) -> "pd.DataFrame":
        """Return a table of what has happened in the session, in order."""
        rows = await tables.RowReader(self._connection, ReadTable("events")).read()
        return tables.frame(rows, tables.EVENTS)

    async def logs(
        self,
        *,
        rank: Ranks = None,
        node: Nodes = None,
        grep: Pattern | None = None,
        tail: int | None = None,
        role: str | None = None,
        fold: bool = False,
    ) -> "pd.DataFrame":
        """Return a table of the output of all jobs, with a row for each line.

        Args:
            rank: Only the lines of this rank, or of these ranks.
            node: Only the lines of this node, or of these nodes.
            grep: Only the lines that match this regular expression.
            tail: Only this many of the last lines that pass the other filters.
            role: Only the lines of a role such as "ps", of one process such as "ps/0", or of a Ray
                task.
            fold: Whether a flood of one message becomes one row.
        """
        lines = await LogReader(self._connection, None, rank, node, grep, role).read_all(tail)
        return tables.logs(floods.folded(lines) if fold else lines)

    async def _submit(
        self, target: programs.Target, options: RunOptions, keywords: Mapping[str, Any]
    ) -> AsyncJob:
        session = self._connection.spec
        spec, code = job_specs.prepare(session, self._folder(), target, options, keywords)
        if code.is_large:
            with code.in_file(self._connection.folder.path) as file:
                accepted = await self._connection.submit(Run(spec), code_file=file)
        else:
            accepted = await self._connection.submit(Run(spec), code.to_bytes())
        return AsyncJob(self._connection, accepted.answer, spec.name)

    def _cell(self, source: str, kind: CellKind, ranks: Ranks, shows: bool) -> Cell:
        numbers = rank_numbers(ranks)
        if numbers == ():
            raise BadInput("ranks is empty; leave it out to run on all.")
        return Cell(source, self._folder(), kind, numbers and tuple(sorted(set(numbers))), shows)

    def _folder(self) -> str:
        return self._connection.spec.workdir or os.getcwd()


def _dedented(code: str) -> str:
    """Code in triple quotes is often indented as a whole."""
    return textwrap.dedent(code) if code.lstrip("\n")[:1].isspace() else code


def _named(target: checks.PathLike | None, source: str) -> str:
    """The target's path. With a slash at its end, it names the folder to put the source in."""
    given, name = os.fspath(target or ""), os.path.basename(os.path.normpath(source))
    return given + name if given.endswith("/") or not given else given
