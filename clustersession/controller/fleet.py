"""Runs the effects on nodes. Each node has one task, whose end comes back as an event."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from clustersession.controller.agent_connection import AgentConnection, ConnectionContext
from clustersession.controller.folders import Folders
from clustersession.host.tasks import TaskOwner
from clustersession.model.errors import ClusterError, Hopeless
from clustersession.model.orders import NodeOrders
from clustersession.model.specs import Allocation
from clustersession.protocol.agent import AskStacks, ToWorker
from clustersession.providers import KeepsDisks, Provider
from clustersession.scheduler.events import Allocated, Fenced, Lost, Released
from clustersession.scheduler.pacing import usual_pace
from clustersession.scheduler.state import Node, State

_LAST_OUTPUT_SECONDS = 2.0
_UNDO_SECONDS = 20.0  # for a task that is cancelled to clear up
_END_SECONDS = 60.0
_SILENT_END_SECONDS = 3.0
_RELEASED_END_SECONDS = 15.0
_LAST_TRY_SECONDS = 10.0  # a host that has just come back may need a new login, on a busy machine
_LATENESS_SECONDS = 0.1  # between two looks
_RECOVERY_SECONDS = 0.3
_FENCE_SECONDS = (1.0, 30.0)
_log = logging.getLogger(__name__)


class Fleet:
    def __init__(
        self,
        context: ConnectionContext,
        provider: Provider,
        state: State,
        folders: Folders,
        until: Callable[[Callable[[], bool]], Awaitable[None]],
    ) -> None:
        self._until = until
        self._context, self._provider = context, provider
        self._state, self._folders = state, folders
        self._background, self._ticked_at = TaskOwner(), time.monotonic()
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._connections: dict[str, AgentConnection] = {}

    @property
    def caught_up(self) -> bool:
        return all(connection.caught_up for connection in self._connections.values())

    def allocate(self, node: Node) -> None:
        self._next(node, self._allocate(node.name, node.boot))

    def boot(self, node: Node, boot: int) -> None:
        assert node.allocation is not None
        connection = AgentConnection(self._context, node.name, boot, node.allocation)
        previous = self._end_task(node.name)
        self._connections[node.name] = connection
        self._next(node, self._stay_connected(node, boot, connection, previous))

    def release(self, node: Node, keep_files: bool) -> None:
        self._next(node, self._release(node, keep_files, self._end_task(node.name)))

    async def end_processes(self, name: str, allocation: Allocation, keep_files: bool) -> None:
        """Returns once they are verified gone."""
        await _wait_for_end(self._end_task(name))
        await self._end(name, allocation, keep_files)

    async def keep_disk(self, name: str, keep: bool) -> str:
        """The disk's name, or nothing if the provider cannot keep one."""
        if not isinstance(self._provider, KeepsDisks):
            return ""
        return await self._provider.keep_disk(name, keep)

    def fence_all(self) -> None:
        """The strays that an earlier controller was waiting for."""
        for name, allocation in self._context.dialer.strays.items():
            self._background.start(self._fence(name, allocation))

    def dismiss(self) -> None:
        for connection in self._connections.values():
            connection.ask_to_end()

    async def close(self) -> None:
        """A last try for the nodes that did not answer, and then the provider's own ending."""
        # Their tries end first, or the last ones would join a login that has backed off.
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._background.close(), _SILENT_END_SECONDS)
        strays = self._context.dialer.strays.items()
        await asyncio.gather(
            *(self._try_a_last_time(*each) for each in strays), return_exceptions=True
        )
        await self._provider.close()

    def command(self, orders: dict[str, NodeOrders]) -> None:
        for name, node_orders in orders.items():
            if connection := self._connections.get(name):
                connection.command(node_orders)

    def send_to_worker(self, node: str, message: ToWorker) -> None:
        if connection := self._connections.get(node):
            connection.send_to_worker(message)

    def ask(self, node: str, question: AskStacks) -> bool:
        return node in self._connections and self._connections[node].ask(question)

    def tick(self) -> None:
        """It is called every second. After a stall of our own, messages wait to be read."""
        read_until = min(time.monotonic(), self._ticked_at + 1)
        for connection in list(self._connections.values()):
            connection.tick(read_until)
        self._ticked_at = time.monotonic()

    async def watch_for_lateness(self) -> None:
        while True:
            before = time.monotonic()
            await asyncio.sleep(1 if usual_pace(self._state).hold else _LATENESS_SECONDS)
            # After a stall of our own, their heartbeats may be waiting to be read.
            if (now := time.monotonic()) - before < 2 * _LATENESS_SECONDS:
                for connection in self._connections.values():
                    connection.check_lateness(now)

    def _next(self, node: Node, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[node.name] = asyncio.create_task(work)

    def _end_task(self, name: str) -> "asyncio.Task[None] | None":
        """End the node's present task: at once, or after its agent's last words."""
        task, connection = self._tasks.get(name), self._connections.pop(name, None)
        if task:
            patience = _LAST_OUTPUT_SECONDS if connection and connection.ask_to_end() else 0
            asyncio.get_running_loop().call_later(patience, _cancel_for_good, task)
        return task

    async def _let_jobs_recover(self) -> None:
        """Starting or clearing a local node would take the CPUs from the ranks that regroup."""

        def have_recovered() -> bool:
            jobs = self._state.running_jobs
            return not any(job.disturbance and not (job.waiting or job.outcome) for job in jobs)

        if not self._state.spec.remote and not have_recovered():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._until(have_recovered), _RECOVERY_SECONDS)

    async def _allocate(self, name: str, boot: int) -> None:
        await self._let_jobs_recover()
        try:
            self._context.post(Allocated(name, await self._provider.allocate(name)))
        except Exception as error:
            self._context.post(Lost(name, boot, _reason(error), isinstance(error, Hopeless)))

    async def _stay_connected(
        self,
        node: Node,
        boot: int,
        connection: AgentConnection,
        before: "asyncio.Task[None] | None",
    ) -> None:
        start = node.facts is None
        await _wait_for_end(before)
        try:
            await connection.run(start)
        except Exception as error:
            self._context.post(Lost(node.name, boot, _reason(error), isinstance(error, Hopeless)))

    async def _release(
        self, node: Node, keep_files: bool, before: "asyncio.Task[None] | None"
    ) -> None:
        was_lost = before is not None and before.done()
        await _wait_for_end(before)
        if was_lost:
            await self._let_jobs_recover()
        dialer, clean, problems = self._context.dialer, True, []
        self._folders.disconnect(node.name)
        try:
            # Releasing a disposable node ends everything on it, and needs no link.
            if node.allocation and not node.allocation.disposable:
                await self._end(node.name, node.allocation, keep_files)
        except Hopeless:  # its allocation is over, and its processes with it
            clean = False
        except Exception as error:
            assert node.allocation is not None
            clean, dialer.strays[node.name] = False, node.allocation
            problems.append(f"any process left there ends only when it answers ({_reason(error)})")
            self._background.start(self._fence(node.name, node.allocation))
        if not keep_files:
            await self._folders.forget(node.name)
        await dialer.forget(node.name)
        try:
            if refusal := await self._provider.release(node.name, clean):
                problems.append(refusal)
        except Exception as error:
            problems.append(f"it may not be free: {_reason(error)}")
        del self._tasks[node.name]
        problem = ", and ".join(problems) or None
        self._context.post(Released(node.name, problem, stray=node.name in dialer.strays))

    async def _end(self, name: str, allocation: Allocation, keep_files: bool) -> None:
        node = self._state.nodes.get(name)
        if node is None:
            patience = _RELEASED_END_SECONDS
        elif node.suspended or (node.silent and not allocation.address):
            patience = _SILENT_END_SECONDS
        else:
            patience = _END_SECONDS
        await asyncio.wait_for(self._context.dialer.end(name, allocation, keep_files), patience)

    async def _end_stray(self, name: str, allocation: Allocation) -> None:
        keep_files = name in self._state.files.left_behind
        await self._context.dialer.end(name, allocation, keep_files)

    async def _try_a_last_time(self, name: str, allocation: Allocation) -> None:
        try:
            await asyncio.wait_for(self._end_stray(name, allocation), _LAST_TRY_SECONDS)
        except Hopeless:
            raise
        except ClusterError:  # that may have been a connection from before the host was cut off
            await asyncio.wait_for(self._end_stray(name, allocation), _LAST_TRY_SECONDS)

    async def _fence(self, name: str, allocation: Allocation) -> None:
        """End what a node that was cut off still runs, as soon as its host is back."""
        dialer, pause = self._context.dialer, _FENCE_SECONDS[0]
        while True:
            await asyncio.sleep(pause)
            pause = min(1.2 * pause, _FENCE_SECONDS[1])
            try:
                await asyncio.wait_for(self._end_stray(name, allocation), _END_SECONDS)
            except Hopeless:
                return self._context.post(Fenced(name, answers=False))
            except (ClusterError, asyncio.TimeoutError):
                continue
            del dialer.strays[name]
            return self._context.post(Fenced(name, answers=True))


def _cancel_for_good(task: "asyncio.Task[None]") -> None:
    """Before Python 3.12, `wait_for` swallows a cancellation that comes with its result."""
    if task.cancel():
        asyncio.get_running_loop().call_later(_UNDO_SECONDS, _cancel_for_good, task)


async def _wait_for_end(task: "asyncio.Task[None] | None") -> None:
    if task:
        await asyncio.wait([task])


def _reason(error: Exception) -> str:
    if isinstance(error, ClusterError):
        return str(error)
    if isinstance(error, asyncio.TimeoutError):
        return "its host did not answer in time"
    _log.error("A node's task crashed.", exc_info=error)
    return repr(error)
