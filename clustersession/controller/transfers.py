"""A client's `upload` and `download`."""

import os
import secrets
from typing import TYPE_CHECKING

from clustersession.files.hosts import local
from clustersession.files.transfer import copy_tree
from clustersession.model.errors import BadInput, ClusterError
from clustersession.protocol.requests import Download, Upload
from clustersession.scheduler import files_uploads
from clustersession.scheduler.files_state import UploadAsked, UploadWithdrawn
from clustersession.scheduler.state import Node, State

if TYPE_CHECKING:
    from clustersession.controller.controller import Controller


async def upload(controller: "Controller", request: Upload) -> None:
    """The scheduler sees to it, for later nodes too. This waits for those that are ready now."""
    state = controller.state
    names = [node.name for node in ready_nodes(state, request.node)]
    controller.post(UploadAsked(request.source, request.target, request.folder, request.node))
    record = state.files.uploads[-1]

    def lacking() -> list[str]:
        present = (node.name for node in state.nodes.values() if node.phase != "releasing")
        return [n for n in present if n in names and record in files_uploads.owed_to(state, n)]

    def failure() -> str | None:
        for name in lacking():
            if reason := files_uploads.failure(state, name, record):
                return f"Cannot upload to {name}: {reason}."
        return None

    await controller.until(lambda: not lacking() or failure() is not None)
    if message := failure():
        controller.post(UploadWithdrawn(record.spec.id))
        raise ClusterError(message)
    if request.node is not None and not record.fingerprint:
        raise ClusterError(f"Cannot upload to {request.node}: it was released meanwhile.")


async def download(controller: "Controller", request: Download) -> str:
    folders, nodes = controller.folders, ready_nodes(controller.state, request.node)
    for node in nodes:
        try:
            async with folders.connect(node.name) as host:
                source = await folders.locate(node.name, host, request.folder) / request.source
                if target := await copy_tree(source, local(request.target), secrets.token_hex(4)):
                    return os.path.normpath(target.path)
        except ClusterError as error:
            raise ClusterError(f"Cannot download from {node.name}: {error}.") from None
    where = ", ".join(node.name for node in nodes) or "any node, since none is ready"
    raise BadInput(f"There is no {request.source} on {where}.")


def ready_nodes(state: State, name: str | None) -> list[Node]:
    """All that are ready, or the one named."""
    ready = [node for node in state.nodes.values() if node.phase == "ready" and not node.silent]
    chosen = [node for node in ready if name in (None, node.name)]
    if name is not None and not chosen:
        names = ", ".join(node.name for node in ready) or "none"
        raise BadInput(f"{name!r} is not a ready node of {state.spec.name!r}; those are: {names}.")
    return chosen
