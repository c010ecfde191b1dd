"""Sends the agent's debug log to the controller, since the node's own folder goes with the node."""

import asyncio
import logging

from clustersession.agent.spool import Spool
from clustersession.model.records import DebugLine


class DebugForwarder(logging.Handler):
    def __init__(self, spool: Spool) -> None:
        super().__init__()
        self._spool, self._loop = spool, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self._loop.call_soon_threadsafe(self._spool.add, DebugLine(self.format(record)))
