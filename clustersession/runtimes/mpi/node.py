"""The three kinds of worker in an MPI job. `policy.py` says how they fit together."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import signal
import sys
from dataclasses import replace
from pathlib import Path

from clustersession.agent.assisted import AssistedWorker, as_plain_argv
from clustersession.agent.worker import CannotStart, NodeContext
from clustersession.model.debug import log_and_ignore
from clustersession.model.orders import WorkerOrder
from clustersession.model.specs import Program
from clustersession.runtimes.mpi import openmpi
from clustersession.runtimes.mpi.messages import MpiDaemonConfig, MpirunConfig, MpiStatus

_STUB = Path(__file__).with_name("stub.py")
_SETTINGS = "CLUSTERSESSION_MPI_SETTINGS"  # from a daemon to its ranks, by way of their stubs
_STUB_SOCKET = "stub.sock"
# mpirun calls this in place of ssh, with a node's name and the words of a shell command.
_RSH = 'at=${0%/*}/$1; shift; printf %s "$*" >"$at.new" && mv "$at.new" "$at.command"\n'
_LAUNCH_SECONDS = 120.0
_LIBRARY_LOOKS = 150  # ever more rarely, for two minutes
_DISMISSAL_SECONDS = 2.0
_IS_RECENT = "import sys; sys.exit(sys.version_info < (3, 10))"


class MpiRank(AssistedWorker):
    def __init__(self, context: NodeContext, order: WorkerOrder) -> None:
        super().__init__(context, order)
        self._handed: asyncio.Future[dict[str, str]] = asyncio.get_running_loop().create_future()
        self._stub: asyncio.StreamWriter | None = None
        self._program = order.program
        self._abandoned = self._killed = False

    def stop(self, within: float) -> None:
        super().stop(within)
        self._release_stub()

    async def _prepare(self, cleanup: contextlib.ExitStack) -> None:
        path = f"{self._folder}/{_STUB_SOCKET}"
        server = await asyncio.start_unix_server(self._meet_stub, path, limit=16 << 20)
        cleanup.callback(server.close)
        self._program = await self._choose_program(self.order.program)
        await self._handed
        self._in_background(cleanup, self._check_library())

    async def _check_library(self) -> None:
        await self.started
        assert self.root is not None
        for look in range(_LIBRARY_LOOKS):
            await asyncio.sleep(0.01 * look)
            if library := openmpi.library_of(self.root.pids_seen):
                if complaint := openmpi.complaint_about(library):
                    self._give_up(complaint)
                return

    async def _choose_program(self, program: Program) -> Program:
        if program.python and not await self._runs(program.python, _IS_RECENT):
            program = as_plain_argv(program)
        # Without our entry point, a rank that raises would wait for ever in MPI_Finalize.
        if _is_python_command(program) and await self._runs(program.target, "import mpi4py.run"):
            return replace(program, args=("-m", "mpi4py", *program.args))
        return program

    async def _runs(self, python: str, code: str) -> bool:
        status, _ = await self._ask([python, "-c", code])
        return status == 0

    def _launch_order(self) -> WorkerOrder:
        order, handed = self.order, self._handed.result()
        env = {name: v for name, v in handed.items() if name.startswith(openmpi.HANDED_OVER)}
        ours = json.loads(handed[_SETTINGS])
        return replace(order, program=self._program, env={**env, **ours, **order.env})

    async def _meet_stub(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        self._stub = sink
        with contextlib.closing(sink), log_and_ignore(OSError, ValueError):
            variables = json.loads(await source.readline())
            if not self._handed.done():
                self._handed.set_result(variables)
            await source.read()
        self._abandoned = True
        asyncio.get_running_loop().call_later(_DISMISSAL_SECONDS, self._dismiss)

    def _dismiss(self) -> None:
        """mpirun has killed what it takes for the rank."""
        if self.root and not self._stop.done():
            self._killed = True
            self.root.ask_to_end(signal.SIGKILL)

    def _exited(self, code: int) -> None:
        by_mpi = code in openmpi.VICTIMS_STATUSES or (self._abandoned and code == 1)
        if (self._killed or by_mpi) and self.status.raised is None:
            self._update_details(MpiStatus, dismissed=True)
        super()._exited(code)
        self._release_stub()

    def _release_stub(self) -> None:
        """Release it only after a success. Told of a failure, mpirun would cause more of them."""
        if self._stub and self.status.exit == 0:
            self._stub.close()


def _is_python_command(program: Program) -> bool:
    """Whether it is a command that `python -m mpi4py` can run as it is."""
    if program.kind != "argv" or not re.fullmatch(r"python[\d.]*", Path(program.target).name):
        return False
    first, second = [*program.args, "-", ""][:2]
    return not first.startswith("-") or (first in ("-m", "-c") and second != "mpi4py")


class _MpiHelper(AssistedWorker):
    _mpirun = ""

    def obey(self, order: WorkerOrder) -> None:
        assert isinstance(order.config, MpirunConfig | MpiDaemonConfig)
        ends = order.stop_within is not None and not order.config.needed
        super().obey(replace(order, stop_within=0 if ends else None, signal="SIGKILL"))

    async def _prepare(self, cleanup: contextlib.ExitStack) -> None:
        self._mpirun = openmpi.find_mpirun(self.order.program, self._environment())
        _, answer = await self._ask([self._mpirun, "--version"])
        self._update_details(MpiStatus, version=openmpi.version_in(answer, self._mpirun))
        await super()._prepare(cleanup)

    def _running(self, *argv: str, starts_stubs: bool) -> WorkerOrder:
        order, given = self.order, self._environment()
        place = (self.status.details_as(MpiStatus).version, self._folder, order.interface)
        env = {
            **order.env,
            **openmpi.unless_chosen(openmpi.helper_settings(*place), given),
            "PATH": os.pathsep.join([os.path.dirname(self._mpirun), given.get("PATH", os.defpath)]),
        }
        if starts_stubs:
            env["CLUSTERSESSION_STUB"] = shlex.join([sys.executable, "-I", "-S", str(_STUB)])
            env[_SETTINGS] = json.dumps(openmpi.unless_chosen(openmpi.rank_settings(*place), given))
        program = replace(order.program, kind="argv", target=argv[0], args=argv[1:], warm=False)
        return replace(order, program=program, env=env)


class MpiDaemon(_MpiHelper):
    def _launch_order(self) -> WorkerOrder:
        return self._running("/bin/sh", "-c", *self.order.program.args, starts_stubs=True)


class Mpirun(_MpiHelper):
    @property
    def _wanted(self) -> MpirunConfig:
        assert isinstance(self.order.config, MpirunConfig)
        return self.order.config

    async def _prepare(self, cleanup: contextlib.ExitStack) -> None:
        await super()._prepare(cleanup)
        own = self.status.details_as(MpiStatus).version
        for node, version in self._wanted.versions.items():
            if version.split(".")[:2] != own.split(".")[:2]:
                raise CannotStart(f"it is Open MPI {own}, and {node} has {version}")
        Path(self._folder, "rsh").write_text(_RSH)
        self._in_background(cleanup, self._announce_commands())
        self._in_background(cleanup, self._await_launch())

    def _launch_order(self) -> WorkerOrder:
        rsh = f"/bin/sh {self._folder}/rsh"
        options = openmpi.mpirun_options(self.status.details_as(MpiStatus).version, rsh)
        stub = ("/bin/sh", "-c", 'eval "exec $CLUSTERSESSION_STUB"')  # each node has its own paths
        argv = (self._mpirun, *options, *self.order.program.args, *stub)
        return self._running(*argv, starts_stubs=not self._wanted.hosts)

    async def _announce_commands(self) -> None:
        hosts = self._wanted.hosts
        files = {node: Path(self._folder, f"{host}.command") for node, host in hosts.items()}
        while not all(file.exists() for file in files.values()):
            await asyncio.sleep(0.01)
        self._update_details(
            MpiStatus, commands={node: file.read_text() for node, file in files.items()}
        )

    async def _await_launch(self) -> None:
        await asyncio.sleep(_LAUNCH_SECONDS)
        if not self._wanted.launched:
            self._give_up(f"its daemons had not started every rank after {_LAUNCH_SECONDS:.0f} s")


def create_worker(context: NodeContext, order: WorkerOrder) -> AssistedWorker:
    match order.config:
        case MpirunConfig():
            return Mpirun(context, order)
        case MpiDaemonConfig():
            return MpiDaemon(context, order)
    return MpiRank(context, order)
