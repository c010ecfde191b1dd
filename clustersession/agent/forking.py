"""The agent's side of the fork servers, which have torch imported and start ranks at once."""

import asyncio
import os
import socket
import sys
from collections.abc import Sequence

from clustersession.agent.pipes import PipeReader
from clustersession.agent.process_tracker import ProcessTracker, ProcessTree
from clustersession.model.debug import log_and_ignore
from clustersession.protocol import frames
from clustersession.protocol.rank import Fork, Forked, Warmed


class ForkServer:
    def __init__(
        self, tracker: ProcessTracker, pipes: PipeReader, folder: str, env: dict[str, str]
    ) -> None:
        self._tracker, self._pipes = tracker, pipes
        self._socket, theirs = socket.socketpair()
        # Python notes at start-up whether its streams can seek, and a rank's are pipes.
        self._noise, noise = os.pipe()
        pipes.add(self._noise, lambda _: None)
        with theirs, open(noise, "wb") as output:
            self._root = tracker.spawn(
                [sys.executable, "-m", "clustersession.rank", "--serve"],
                None,
                stdin=theirs,
                stdout=output,
                stderr=output,
                cwd=folder,
                env=env,
            )
        self._turn = asyncio.Lock()
        self._installed: list[int] = []
        self.warming = asyncio.create_task(self._warm())

    @property
    def is_stale(self) -> bool:
        """Whether it has died, or packages were installed or removed, since it warmed up."""
        warmed = self.warming.result() if self.warming.done() else None
        if warmed is None:
            return False
        return self._root.exit.done() or _stamps(warmed.path) != self._installed

    def matches_a_fresh_start(self, import_folder: str) -> bool:
        """False if the server lacks torch, or has imported a module that a job's file replaces."""
        warmed = self.warming.result()
        if warmed is None:
            return False
        try:
            names = set(os.listdir(import_folder))
        except OSError:
            return False
        return not any(
            f"{module}.py" in names
            or (module in names and os.path.exists(f"{import_folder}/{module}/__init__.py"))
            for module in warmed.modules
        )

    async def fork(self, request: Fork, streams: Sequence[int]) -> ProcessTree | None:
        """The new rank, or None if the server has died."""
        async with self._turn:
            self._tracker.expected += 1
            try:
                socket.send_fds(self._socket, [b"f"], streams)
                self._sink.write(frames.pack(request))
                forked = await frames.receive(Forked, self._source)
                return self._tracker.adopt(forked.pid, request.folder)
            except (EOFError, OSError):
                return None
            finally:
                self._tracker.expected -= 1

    async def close(self) -> None:
        async with self._turn:
            await self._tracker.end_tree(self._root, patience=0)
            await self.warming
            self._sink.close()
            self._pipes.remove(self._noise)

    async def _warm(self) -> Warmed | None:
        self._source, self._sink = await asyncio.open_unix_connection(sock=self._socket)
        with log_and_ignore(EOFError, OSError):
            warmed: Warmed = await frames.receive(Warmed, self._source)
            self._installed = _stamps(warmed.path)
            return warmed
        return None


class ForkServers:
    """A fork server for the session's environment, and one for the last job that had its own."""

    def __init__(
        self, tracker: ProcessTracker, pipes: PipeReader, folder: str, env: dict[str, str]
    ) -> None:
        self._tracker, self._pipes, self._folder, self._env = tracker, pipes, folder, env
        self._servers: dict[bool, tuple[dict[str, str], ForkServer]] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def server_for(self, changes: dict[str, str]) -> ForkServer:
        changes = {name: value for name, value in changes.items() if self._env.get(name) != value}
        if known := self._servers.get(bool(changes)):
            if known[0] == changes and not known[1].is_stale:
                return known[1]
            closing = asyncio.create_task(known[1].close())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
        server = ForkServer(self._tracker, self._pipes, self._folder, {**self._env, **changes})
        self._servers[bool(changes)] = (changes, server)
        return server


def _stamps(folders: Sequence[str]) -> list[int]:
    stamps = []
    for folder in folders:
        with log_and_ignore(OSError):
            stamps.append(os.stat(folder).st_mtime_ns)
    return stamps
