"""Runs the machine's effects on nodes. Each node has one task, whose end comes back as an event."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from clustersession.controller.conversation import Conversation, Switchboard
from clustersession.machine.events import Allocated, Lost, Released
from clustersession.machine.state import Node
from clustersession.model.errors import ClusterError
from clustersession.model.orders import NodeOrders
from clustersession.providers import Provider

_FAREWELL_SECONDS = 2.0
_END_SECONDS = 60.0
_log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, board: Switchboard, provider: Provider) -> None:
        self._board, self._provider = board, provider
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._conversations: dict[str, Conversation] = {}

    @property
    def caught_up(self) -> bool:
        return all(conversation.caught_up for conversation in self._conversations.values())

    def allocate(self, node: Node) -> None:
        self._next(node, self._allocate(node.name, node.boot))

    def boot(self, node: Node, boot: int) -> None:
        assert node.allocation is not None
        conversation = Conversation(self._board, node.name, boot, node.allocation)
        farewell = self._part_with(node.name)
        self._conversations[node.name] = conversation
        self._next(node, self._converse(node, boot, conversation, farewell))

    def release(self, node: Node) -> None:
        self._next(node, self._release(node, self._part_with(node.name)))

    def command(self, orders: dict[str, NodeOrders]) -> None:
        for name, node_orders in orders.items():
            if conversation := self._conversations.get(name):
                conversation.command(node_orders)

    def keep_time(self) -> None:
        for conversation in list(self._conversations.values()):
            conversation.keep_time()

    def _next(self, node: Node, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[node.name] = asyncio.create_task(work)

    def _part_with(self, name: str) -> "asyncio.Task[None] | None":
        """End the node's present task: at once, or after its agent's last words."""
        task, conversation = self._tasks.get(name), self._conversations.pop(name, None)
        if task:
            patience = _FAREWELL_SECONDS if conversation and conversation.ask_to_end() else 0
            asyncio.get_running_loop().call_later(patience, task.cancel)
        return task

    async def _allocate(self, name: str, boot: int) -> None:
        try:
            self._board.post(Allocated(name, await self._provider.allocate(name)))
        except Exception as error:
            self._board.post(Lost(name, boot, _reason(error)))

    async def _converse(
        self, node: Node, boot: int, conversation: Conversation, before: "asyncio.Task[None] | None"
    ) -> None:
        start = node.facts is None
        await _outlast(before)
        try:
            await conversation.run(start)
        except Exception as error:
            self._board.post(Lost(node.name, boot, _reason(error)))

    async def _release(self, node: Node, before: "asyncio.Task[None] | None") -> None:
        await _outlast(before)
        problem = None
        try:
            try:
                if node.allocation:
                    ending = self._board.dialer.end(node.name, node.allocation)
                    await asyncio.wait_for(ending, _END_SECONDS)
            finally:
                await self._provider.release(node.name)
        except Exception as error:
            problem = _reason(error) if node.facts else None
        del self._tasks[node.name]
        self._board.post(Released(node.name, problem))


async def _outlast(task: "asyncio.Task[None] | None") -> None:
    if task:
        await asyncio.wait([task])


def _reason(error: Exception) -> str:
    if isinstance(error, ClusterError):
        return str(error)
    if isinstance(error, asyncio.TimeoutError):
        return "its host did not answer in time"
    _log.error("A node's task crashed.", exc_info=error)
    return repr(error)
