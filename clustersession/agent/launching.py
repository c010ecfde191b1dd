"""Starts a worker's process: forked where that makes no difference, and afresh otherwise."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from clustersession.agent.forking import ForkServers
from clustersession.agent.pipes import PipeReader
from clustersession.agent.process_tracker import ProcessTracker, ProcessTree
from clustersession.host.interfaces import interface_variables
from clustersession.model import debug
from clustersession.model.debugging import BREAKPOINT_HOOK
from clustersession.model.orders import NO_JOB, NO_RANK, Label, WorkerOrder
from clustersession.model.records import result_blob
from clustersession.model.specs import Program
from clustersession.protocol import frames, rank


class Launcher:
    def __init__(
        self, tracker: ProcessTracker, pipes: PipeReader, folder: str, threads: int, warm: bool
    ) -> None:
        self._tracker, self._folder = tracker, folder
        self._env = {"PYTHONUNBUFFERED": "1", **os.environ}
        self.debug = False  # whether new ranks write their debug log to stderr
        self._bundle, _, self._python_path = self._env["PYTHONPATH"].partition(os.pathsep)
        server_env = {"OMP_NUM_THREADS": str(threads), **self._env}
        self._servers = ForkServers(tracker, pipes, folder, server_env) if warm else None

    def code_path(self, job: int) -> str:
        return f"{self._folder}/code-{job}"

    async def warm_up(self) -> None:
        if self._servers:
            await self._servers.server_for({}).warming

    def describe(self, order: WorkerOrder, folder: str, name: str = rank.LAUNCH) -> None:
        code = None if order.label.job == NO_JOB else self.code_path(order.label.job)
        with open(f"{folder}/{name}.new", "wb") as file:
            file.write(
                frames.pack(rank.Launch(order.program, code, result_blob(order.id), order.signal))
            )
        os.replace(file.name, f"{folder}/{name}")

    async def launch(
        self,
        order: WorkerOrder,
        folder: str,
        streams: Sequence[int],
        stopped: asyncio.Future[float],
    ) -> tuple[ProcessTree, bool] | None:
        """The process and whether it was forked, or None if it was stopped before it began."""
        program = order.program
        self.describe(order, folder)
        job_env = self._job_env(program)
        defaults = {
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",  # as under torchrun
            **interface_variables(order.interface),
        }
        if order.label.job != NO_JOB and order.label.rank != NO_RANK:
            defaults["PYTHONBREAKPOINT"] = BREAKPOINT_HOOK
        given = {**self._env, **job_env}
        # Hangs are diagnosed from the flight recorder, which torch 2.10 leaves off.
        defaults["TORCH_FR_BUFFER_SIZE"] = given.get("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000")
        ours = [name for name in defaults if name not in given]
        env = {
            "OMP_NUM_THREADS": str(order.threads),
            **defaults,
            rank.OURS_VARIABLE: " ".join(ours),
            **self._env,
            **job_env,
            **order.env,
            **identity(folder, order.label),
            "PWD": program.folder,
        }
        if self.debug:
            env[debug.VARIABLE] = "1"
        if self._servers and program.warm:
            server = self._servers.server_for(job_env)
            await either(server.warming, stopped)
            if stopped.done():
                return None
            if server.matches_a_fresh_start(_import_folder(program)):
                root = await server.fork(rank.Fork(folder, env), streams)
                if root:
                    return root, True
        if program.kind == "argv":
            argv, cwd = [program.target, *program.args], program.folder
            if env.get("RANK") == "0" and "MASTER_ADDR" in env:  # it may start a Python with torch
                env["CLUSTERSESSION_STORE_ADDRESS"] = env["MASTER_ADDR"]
                startup = f"{self._bundle}/clustersession/rank/startup"
                env["PYTHONPATH"] = os.pathsep.join([startup, env["PYTHONPATH"]])
        else:  # it changes folder once our modules are imported, so that none is shadowed
            argv, cwd = [program.python or sys.executable, "-m", "clustersession.rank"], folder
        stdout, stderr = streams
        root = self._tracker.spawn(
            argv, folder, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, cwd=cwd, env=env
        )
        return root, False

    def _job_env(self, program: Program) -> dict[str, str]:
        """Relative entries of PYTHONPATH mean the job's folder, where no Python of ours starts."""
        listed = program.env.get("PYTHONPATH", self._python_path)
        entries = [os.path.join(program.folder, e) for e in listed.split(os.pathsep) if listed]
        return {**program.env, "PYTHONPATH": os.pathsep.join([self._bundle, *entries])}


async def either(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


def identity(folder: str, label: Label) -> dict[str, str]:
    return {
        rank.FOLDER_VARIABLE: folder,
        "CLUSTERSESSION_JOB": str(label.job),
        "CLUSTERSESSION_ATTEMPT": str(label.attempt),
    }


def _import_folder(program: Program) -> str:
    if program.kind == "script":
        return os.path.dirname(os.path.realpath(program.locate(program.target)))
    return program.folder
