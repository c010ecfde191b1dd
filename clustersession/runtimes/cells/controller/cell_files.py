"""Brings a node what its cells need: the notebook's folder, uploads, and pushed values."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from clustersession.controller.folders import Folders
from clustersession.controller.transfers import Transfers
from clustersession.files.places import FarHand, Place, copy_whole, here, sync
from clustersession.runtimes.cells.messages import Cell
from clustersession.scheduler import attempts
from clustersession.scheduler.state import Node, State


class CellFiles:
    def __init__(self, state: State, folders: Folders, transfers: Transfers) -> None:
        self._state, self._folders, self._transfers = state, folders, transfers
        self._roots: dict[tuple[str, str], str] = {}  # by node and folder: where it is there
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def as_it_is(self, node: Node, cell: Cell) -> Cell | None:
        """The cell as it reads on the node, unless something has to be brought first."""
        if not self._state.spec.remote:
            return cell
        root = self._roots.get((node.name, cell.folder))
        if root is None or cell.file or (cell.may_import and root != cell.folder):
            return None
        return None if self._transfers.owed_to(node) else replace(cell, folder=root)

    async def bring(self, node: Node, cells: Sequence[Cell], replay: bool) -> tuple[Cell, ...]:
        if all(ready := [self.as_it_is(node, cell) for cell in cells]):
            return tuple(filter(None, ready))
        async with self._turns[node.name], self._folders.hand(node) as hand:
            for folder in {cell.folder for cell in cells if not self.as_it_is(node, cell)}:
                await self._sync(node, hand, folder)
            for upload in self._transfers.owed_to(node):
                await self._transfers.deliver(node, hand, upload)
            brought = []
            for cell in cells:
                # Each new push takes the place of the last, so that they do not fill the node.
                file = await _values(node, hand, cell, f"push-{cell.number}" if replay else "push")
                brought.append(replace(cell, folder=self._roots[node.name, cell.folder], file=file))
            return tuple(brought)

    async def _sync(self, node: Node, hand: FarHand, folder: str) -> None:
        from clustersession.files.workdir import list_workdir

        place = await self._folders.place(node, hand, folder)
        if place.root != folder:
            entries = await asyncio.to_thread(list_workdir, folder, self._state.spec.sync_limit)
            await sync(here(folder), place, entries, f"{hand.scratch}/.synced-cells")
        self._roots[node.name, folder] = place.root


async def _values(node: Node, hand: FarHand, cell: Cell, name: str) -> str:
    folder, file = os.path.split(cell.file)
    if not cell.file or await Place(hand, folder).look(file):
        return cell.file
    target = Place(hand, attempts.facts_of(node).folder) / name
    await copy_whole(here(cell.file), target)
    return target.root
