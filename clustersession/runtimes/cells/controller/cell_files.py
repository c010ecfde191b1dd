"""Brings a node what its cells need: the notebook's folder, uploads, and pushed values.

A cell cannot wait for a turn of the scheduler, so this calls the synchroniser itself. It tells
the scheduler which copies are in use, and the scheduler fetches what cells write there.
"""

import asyncio
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from clustersession.diagnosis import launch, tracebacks
from clustersession.files.hosts import FileError, Location, RemoteHost, local
from clustersession.files.left_out import find_missing
from clustersession.files.transfer import copy_tree
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import BadInput, ClusterError
from clustersession.model.orders import NO_JOB
from clustersession.model.specs import Program
from clustersession.runtimes.cells.messages import Cell
from clustersession.runtimes.cells.service import CellService
from clustersession.scheduler import attempts, files_uploads
from clustersession.scheduler.files_outcomes import SHORTEST_INTERVAL
from clustersession.scheduler.files_state import FolderUsed
from clustersession.scheduler.state import Node

if TYPE_CHECKING:
    from clustersession.controller.controller import Controller

_RETRY_SECONDS = 2.0
_log = logging.getLogger(__name__)


class CellFiles:
    def __init__(self, controller: "Controller") -> None:
        self._controller, self._state = controller, controller.state
        self._folders = controller.folders
        # By node and folder: how many jobs there had been when it was last staged.
        self._staged: dict[tuple[str, str], int] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def as_it_is(self, node: Node, cell: Cell) -> Cell | None:
        """The cell as it reads on the node, unless something has to be brought first."""
        if not self._state.spec.remote:
            return cell
        if cell.file or self._needs_staging(node, cell):
            return None
        return None if files_uploads.owed_to(self._state, node.name) else self._located(node, cell)

    async def bring(self, node: Node, cells: Sequence[Cell], replay: bool) -> tuple[Cell, ...]:
        """It goes on through dropped links, for as long as the node is there."""
        if all(ready := [self.as_it_is(node, cell) for cell in cells]):
            return tuple(filter(None, ready))
        while node.phase != "releasing":
            try:
                await self._await_uploads(node)
                async with self._locks[node.name], self._folders.connect(node.name) as host:
                    return await self._bring(node, host, cells, replay)
            except (FileError, BadInput):
                raise
            except ClusterError as error:
                _log.debug("The files for %s's cells will be sent again: %s", node.name, error)
                await asyncio.sleep(_RETRY_SECONDS)
        return tuple(cells)

    async def explain(
        self, cell: Cell, workers: Sequence[int], errors: dict[int, str]
    ) -> dict[int, str]:
        """Add to each rank's error why the file that it has missed was not copied to its node."""
        known, explained = CellService.of(self._state).workers, dict(errors)
        notes: dict[str, str] = {}  # by error, since most ranks fail alike
        for rank, error in errors.items():
            worker = known.get(workers[rank])
            copy = worker and self._folders.known_path(worker.node, cell.folder)
            if copy and copy != cell.folder:
                if error not in notes:
                    notes[error] = await asyncio.to_thread(_why_missing, error, cell.folder, copy)
                explained[rank] += notes[error]
        return explained

    async def _bring(
        self, node: Node, host: RemoteHost, cells: Sequence[Cell], replay: bool
    ) -> tuple[Cell, ...]:
        for folder in {cell.folder for cell in cells if self._needs_staging(node, cell)}:
            copy = await self._folders.locate(node.name, host, folder)
            if copy.path != folder:
                synchroniser = self._folders.workspace(folder).synchroniser
                listing = synchroniser.list_home(self._state.spec.sync_limit)
                await synchroniser.stage(node.name, copy, listing, running=True)
            self._staged[node.name, folder] = self._state.jobs_made
        brought = []
        for cell in cells:
            # Each new push takes the place of the last, so that they do not fill the node.
            file = await _values(node, host, cell, f"push-{cell.number}" if replay else "push")
            brought.append(replace(self._located(node, cell), file=file))
        return tuple(brought)

    async def _await_uploads(self, node: Node) -> None:
        state = self._state
        await self._controller.until(
            lambda: (
                node.phase == "releasing"
                or not files_uploads.owed_to(state, node.name)
                or files_uploads.refusal(state, node.name) is not None
            )
        )
        if refusal := files_uploads.refusal(state, node.name):
            raise FileError(refusal)

    def _needs_staging(self, node: Node, cell: Cell) -> bool:
        if self._folders.known_path(node.name, cell.folder) == cell.folder:
            return False
        return (
            cell.may_import or self._staged.get((node.name, cell.folder)) != self._state.jobs_made
        )

    def _located(self, node: Node, cell: Cell) -> Cell:
        path = self._folders.known_path(node.name, cell.folder) or cell.folder
        if path == cell.folder:
            return cell
        files = self._state.files.nodes.get(node.name)
        copy = files.copy_for(NO_JOB, cell.folder) if files else None
        if copy is None or not copy.has_results or copy.interval > SHORTEST_INTERVAL:
            self._controller.post(FolderUsed(node.name, cell.folder, path))
        return replace(cell, folder=path, home=cell.folder)


def _why_missing(error: str, folder: str, copy: str) -> str:
    raised = [tracebacks.parse(part) for part in tracebacks.last_chain(error)]
    with log_and_ignore(OSError, ValueError):  # any text can be taken for a path
        if missing := find_missing(raised, "", Program("cell", "", folder=folder), copy, ()):
            kept = f"{missing.path} was not copied to the node, since {missing.reason}."
            return f"{kept} {launch.upload_advice(missing)}"
    return ""


async def _values(node: Node, host: RemoteHost, cell: Cell, name: str) -> str:
    folder, file = os.path.split(cell.file)
    if not cell.file or await Location(host, folder).stat(file):
        return cell.file
    target = Location(host, attempts.facts_of(node).folder) / name
    await copy_tree(local(cell.file), target, name)
    return target.path
