"""Where the user's folders are on each node, and the links over which their files travel."""

import asyncio
import contextlib
import os
import shutil
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from clustersession.files.hosts import FileError, Location, RemoteHost, is_shared
from clustersession.files.unfetched import remove_all_but_results
from clustersession.files.workspace import RECORDS, Workspace
from clustersession.host.tasks import TaskOwner
from clustersession.model.errors import ClusterError
from clustersession.model.specs import Allocation
from clustersession.scheduler.state import State
from clustersession.transport.dialer import Dialer

_OPEN_SECONDS = 300.0  # `setup` may have to run, and a login may ask a question
_IDLE_SECONDS = 90.0
_MOST_IN_USE, _MOST_IDLE = 512, 2048  # links, which each take descriptors


@dataclass
class _IdleLink:
    host: RemoteHost
    timer: asyncio.TimerHandle


class Folders:
    def __init__(self, state: State, dialer: Dialer, session_folder: Path) -> None:
        self._state, self._dialer, self._records = state, dialer, session_folder / RECORDS
        self.session_folder = session_folder
        self._paths: dict[str, dict[str, str]] = {}  # by node and folder
        self._workspaces: dict[str, Workspace] = {}
        self._idle: dict[str, _IdleLink] = {}
        self._in_use = asyncio.Semaphore(_MOST_IN_USE)
        self._closing = TaskOwner()
        self.chunks_moved: Counter[str] = Counter()  # by node

    def workspace(self, folder: str) -> Workspace:
        if folder not in self._workspaces:
            self._workspaces[folder] = Workspace(folder, self._records, self.session_folder)
        return self._workspaces[folder]

    def known_path(self, node: str, folder: str) -> str | None:
        """A folder that only the nodes have is theirs to share."""
        if not self._state.spec.remote:
            return folder
        files = self._state.files.nodes.get(node)
        known = self._paths.get(node, {}).get(folder) or (
            files.paths.get(folder) if files else None
        )
        return known or (None if os.path.isdir(folder) else folder)

    async def locate(self, node: str, host: RemoteHost, folder: str) -> Location:
        """The folder itself if the node shares it, and else the place for its copy."""
        if (path := self.known_path(node, folder)) is None:
            is_same = await is_shared(folder, host)
            path = folder if is_same else self._dialer.copies_folder(node) + folder
            self._paths.setdefault(node, {})[folder] = path
        return Location(host, path)

    @contextlib.asynccontextmanager
    async def connect(self, node: str, nested: bool = False) -> AsyncIterator[RemoteHost]:
        """A node that has a copy is asked again within seconds, so one link to it stays open.

        A caller that holds a link already must say `nested`, or all could wait for each other.
        """
        async with contextlib.nullcontext() if nested else self._in_use:
            host = await self._take_idle(node) or await self._open(node)
            is_sound, before = False, host.chunks_moved
            try:
                yield host
                is_sound = True
            except FileError:
                is_sound = True
                raise
            finally:
                self.chunks_moved[node] += host.chunks_moved - before
                if is_sound and host.is_reusable and self._is_worth_a_link(node):
                    loop = asyncio.get_running_loop()
                    timer = loop.call_later(_IDLE_SECONDS, self.disconnect, node)
                    self._idle[node] = _IdleLink(host, timer)
                else:
                    await host.close()

    def disconnect(self, node: str) -> None:
        if idle := self._idle.pop(node, None):
            idle.timer.cancel()
            self._closing.start(idle.host.close())

    async def forget(self, node: str) -> None:
        """Its copies are gone."""
        if host := await self._take_idle(node):
            await host.close()
        self._paths.pop(node, None)
        for workspace in list(self._workspaces.values()):
            await workspace.forget(node)

    async def close(self) -> None:
        for node in {*self._idle, *self._state.files.left_behind}:
            await self.forget(node)
        await asyncio.to_thread(shutil.rmtree, self._records, ignore_errors=True)
        await asyncio.to_thread(remove_all_but_results, self.session_folder)

    def allocation_of(self, node: str) -> Allocation:
        known = self._state.nodes.get(node) or self._state.files.nodes.get(node)
        if known is None or known.allocation is None:
            raise ClusterError(f"{node} has been released")
        return known.allocation

    async def _take_idle(self, node: str) -> RemoteHost | None:
        if (idle := self._idle.pop(node, None)) is None:
            return None
        idle.timer.cancel()
        if idle.host.is_reusable:
            return idle.host
        await idle.host.link.close()
        return None

    async def _open(self, node: str) -> RemoteHost:
        opening = self._dialer.serve(node, self.allocation_of(node))
        try:
            return RemoteHost(await asyncio.wait_for(opening, _OPEN_SECONDS))
        except asyncio.TimeoutError:
            raise ClusterError("its host did not answer in time") from None
        except OSError as error:  # it is no file's error, so the node is held and tried again
            raise ClusterError(f"its link did not open ({error.strerror or error})") from None

    def _is_worth_a_link(self, name: str) -> bool:
        """An SSH server allows few channels, so not where many nodes share a host."""
        node = self._state.nodes.get(name)
        if node is None or node.phase == "releasing" or name in self._idle:
            return False
        if len(self._idle) >= _MOST_IDLE:
            return False
        files = self._state.files.nodes.get(name)
        paths = self._paths.get(name, {}) | (files.paths if files else {})
        has_copy = any(folder != path for folder, path in paths.items())
        allocation = self.allocation_of(name)
        will_need_one = allocation.disposable and not paths  # as after the start's checkup
        return (has_copy or will_need_one) and allocation.neighbours <= 2
