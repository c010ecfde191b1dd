"""Nodes that are process groups on this machine."""

import asyncio
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from clustersession.host.gpus import visible_gpus
from clustersession.model.errors import BadInput
from clustersession.model.specs import Allocation, Capacity, SessionSpec
from clustersession.model.words import counted
from clustersession.providers import Desk
from clustersession.providers.options import option
from clustersession.providers.subprocess_link import SubprocessLink


@dataclass(frozen=True)
class Local:
    """Nodes on this machine, which split its GPUs.

    `gpus` is each node's share. By default the first nodes share out all of them; a smaller
    number leaves room to scale up, and 0 runs on CPUs alone.
    """

    name: ClassVar[str] = "local"
    title: ClassVar[str] = "This machine"
    is_local: ClassVar[bool] = True
    gpus: int | None = field(
        default=None, metadata=option("GPUs for each node.", label="GPUs a node", main=True)
    )

    def capacity(self, session: SessionSpec) -> Capacity | None:
        if self.gpus is not None and (not isinstance(self.gpus, int) or self.gpus < 0):
            raise BadInput(f"gpus must be a whole number, 0 or more, not {self.gpus!r}.")
        total, ranks = len(_gpus(session)), session.ranks_per_node or 1
        if self.gpus == 0 or (self.gpus is None and total == 0):
            return None
        share = self._share(session, total)
        if self.gpus is None and share < ranks:
            wanted = (session.nodes + session.spares) * ranks
            raise BadInput(
                f"{counted(wanted, 'rank')} need a GPU each, but this machine has "
                f"{total}; ask for fewer, or for CPUs alone with Local(gpus=0)."
            )
        if share < ranks:
            raise BadInput(f"{ranks} ranks a node need a GPU each, but each node has {share}.")
        reason = f"each takes {counted(share, 'GPU')}, and this machine has {total}"
        return Capacity(total // share, reason)

    def connect(self, session: SessionSpec, desk: Desk) -> "LocalProvider":
        gpus = _gpus(session)
        return LocalProvider(session, gpus, self._share(session, len(gpus)), desk.held)

    def _share(self, session: SessionSpec, total: int) -> int:
        return total // max(1, session.nodes + session.spares) if self.gpus is None else self.gpus


class LocalProvider:
    def __init__(
        self, session: SessionSpec, gpus: list[str], share: int, held: Mapping[str, Allocation]
    ) -> None:
        self._session, self._gpus, self._share = session, gpus, share
        self._taken = {
            node: allocation.env.get("CUDA_VISIBLE_DEVICES", "").split(",")
            for node, allocation in held.items()
        }
        self._freed = asyncio.Condition()

    async def allocate(self, node: str) -> Allocation:
        async with self._freed:
            await self._freed.wait_for(lambda: len(self._free()) >= self._share)
            self._taken[node] = self._free()[: self._share]
        env = {"CUDA_VISIBLE_DEVICES": ",".join(self._taken[node])} if self._gpus else {}
        neighbours = max(len(self._taken), self._session.nodes)
        return Allocation(socket.gethostname(), "127.0.0.1", env, neighbours)

    async def open(self, allocation: Allocation) -> SubprocessLink:
        return await SubprocessLink.start(["sh"])

    async def release(self, node: str, clean: bool) -> None:
        async with self._freed:
            self._taken.pop(node, None)
            self._freed.notify_all()

    def doubt(self) -> None:
        pass

    async def close(self) -> None:
        pass

    def _free(self) -> list[str]:
        taken = {gpu for gpus in self._taken.values() for gpu in gpus}
        return [gpu for gpu in self._gpus if gpu not in taken]


def _gpus(session: SessionSpec) -> list[str]:
    return [gpu.entry for gpu in visible_gpus({**os.environ, **session.env})]


PLUGIN = Local
