"""`upload` and `download`. Uploads are remembered, so that later nodes get them too."""

import asyncio
import os
from pathlib import Path

from clustersession.controller.folders import Folders
from clustersession.files.places import FarHand, FileError, copy_whole, here
from clustersession.model.errors import BadInput, ClusterError
from clustersession.protocol import frames
from clustersession.protocol.requests import Download, Upload
from clustersession.scheduler.state import Node, State


class Transfers:
    def __init__(self, state: State, folders: Folders, session_folder: Path) -> None:
        self._state, self._folders = state, folders
        self._path = session_folder / "parcels" / "uploads"
        stored = self._path.read_bytes() if self._path.exists() else frames.pack([])
        self._uploads: list[Upload] = frames.unpack(list[Upload], stored)
        self._delivered: set[tuple[str, Upload]] = set()

    def owed_to(self, node: Node) -> list[Upload]:
        return [upload for upload in self._uploads if (node.name, upload) not in self._delivered]

    async def deliver(self, node: Node, hand: FarHand, upload: Upload) -> None:
        target = await self._folders.place(node, hand, upload.folder) / upload.target
        if await copy_whole(here(upload.source), target) is None:
            raise FileError(f"{upload.source}, which was uploaded earlier, is no longer there")
        self._delivered.add((node.name, upload))

    async def upload(self, upload: Upload) -> None:
        nodes = ready_nodes(self._state, upload.node)
        # One first, so that the others find it there if they share its disk.
        for group in (nodes[:1], nodes[1:]):
            await asyncio.gather(*(self._upload_to(node, upload) for node in group))
        if upload.node is None:
            others = [
                u for u in self._uploads if (u.folder, u.target) != (upload.folder, upload.target)
            ]
            self._uploads = [*others, upload]
            self._path.with_suffix(".part").write_bytes(frames.pack(self._uploads))
            self._path.with_suffix(".part").replace(self._path)

    async def download(self, download: Download) -> str:
        nodes = ready_nodes(self._state, download.node)
        for node in nodes:
            try:
                async with self._folders.hand(node) as hand:
                    source = (
                        await self._folders.place(node, hand, download.folder) / download.source
                    )
                    if target := await copy_whole(source, here(download.target)):
                        return os.path.normpath(target.root)
            except ClusterError as error:
                raise ClusterError(f"Cannot download from {node.name}: {error}.") from None
        where = ", ".join(node.name for node in nodes) or "any node, since none is ready"
        raise BadInput(f"There is no {download.source} on {where}.")

    async def _upload_to(self, node: Node, upload: Upload) -> None:
        try:
            async with self._folders.hand(node) as hand:
                await self.deliver(node, hand, upload)
        except ClusterError as error:
            raise ClusterError(f"Cannot upload to {node.name}: {error}.") from None


def ready_nodes(state: State, name: str | None) -> list[Node]:
    """All that are ready, or the one named."""
    ready = [node for node in state.nodes.values() if node.phase == "ready" and not node.silent]
    chosen = [node for node in ready if name in (None, node.name)]
    if name is not None and not chosen:
        names = ", ".join(node.name for node in ready) or "none"
        raise BadInput(f"{name!r} is not a ready node of {state.spec.name!r}; those are: {names}.")
    return chosen
