"""Moves files between this machine and the login host; the controller does the rest of the way."""

import asyncio
import hashlib
import os
import secrets
import socket
from dataclasses import dataclass, replace
from pathlib import Path

from clustersession.files.outputs import fetch_output, is_outside
from clustersession.files.places import FileError, Place, copy, copy_whole, here, is_shared, sync
from clustersession.files.workdir import list_workdir
from clustersession.gateway.login_link import LoginLink
from clustersession.history.sessions import SessionFolder
from clustersession.model.errors import ClusterError
from clustersession.model.snapshot import ENDED, Snapshot
from clustersession.model.specs import JobSpec
from clustersession.protocol import frames
from clustersession.protocol.operations import Entry
from clustersession.runtimes.cells.messages import Cell

_HISTORY = ("history.sqlite*", "logs", "parcels")


@dataclass(frozen=True)
class _Homeward:
    """A job whose outputs are yet to be fetched."""

    spec: JobSpec
    stamp: str


class LoginFiles:
    def __init__(self, folder: SessionFolder, line: LoginLink) -> None:
        self._folder, self._line = folder.path, line
        self._limit = folder.record().spec.sync_limit
        self._copies: dict[str, str] = {}
        self._synced: set[str] = set()
        self._fetching = asyncio.Lock()

    async def far_folder(self, folder: str) -> str:
        """The copy has the same path in every session, so that its checkpoints are found again."""
        if folder not in self._copies and os.path.isdir(folder):
            async with self._line.hand() as hand:
                far = folder
                if not await is_shared(folder, hand):
                    key = hashlib.sha256(os.fsencode(socket.gethostname() + folder)).hexdigest()
                    far = f"{self._line.hosted.copies}/{os.path.basename(folder)}-{key[:8]}"
                    await copy(here(folder), Place(hand, far), [Entry(".", "folder")])
                self._copies[folder] = far
        return self._copies.get(folder, folder)

    async def send_job(self, spec: JobSpec, command: str) -> JobSpec:
        far = await self._sync(spec.program.folder, self._stamp(command))
        return replace(spec, program=replace(spec.program, folder=far))

    async def send_cell(self, cell: Cell) -> Cell:
        if cell.may_import or cell.folder not in self._synced:
            await self._sync(cell.folder, self._stamp("cells"))
        file = cell.file and await self.send(cell.file)
        return replace(cell, folder=await self.far_folder(cell.folder), file=file)

    def expect_outputs(self, job: int, spec: JobSpec, command: str) -> None:
        if spec.outputs and spec.program.folder != spec.program.home:
            homeward = _Homeward(spec, self._stamp(command))
            (self._folder / f"homeward-{job}").write_bytes(frames.pack(homeward))

    async def fetch_outputs(self, snapshot: Snapshot | None) -> None:
        """Of the jobs that have ended; without a snapshot, of all."""
        async with self._fetching:
            for job, homeward in self._homeward().items():
                if snapshot is None or any(j.id == job and j.state in ENDED for j in snapshot.jobs):
                    await self._fetch(job, homeward)
                    (self._folder / f"homeward-{job}").unlink()

    async def send(self, path: str) -> str:
        async with self._line.hand() as hand:
            target = Place(hand, self.in_transit(path))
            await copy_whole(here(path), target)
            return target.root

    async def receive(self, far: str, path: str) -> str:
        async with self._line.hand() as hand:
            target = await copy_whole(Place(hand, far), here(path))
            return target.root if target else path

    def in_transit(self, path: str) -> str:
        name = os.path.basename(os.path.normpath(path))
        return f"{self._line.hosted.folder}/transit/{secrets.token_hex(4)}/{name}"

    async def fetch_history(self) -> None:
        async with self._line.hand() as hand:
            far = Place(hand, self._line.hosted.folder)
            await copy(far, here(self._folder), await far.survey(*_HISTORY))
            await copy_whole(far / "controller.log", here(self._folder / "login-controller.log"))
            await copy_whole(far / "final.json", here(self._folder / "final.json"))

    async def _sync(self, folder: str, stamp: str) -> str:
        far = await self.far_folder(folder)
        if far != folder:
            entries = await asyncio.to_thread(list_workdir, folder, self._limit)
            # What an earlier job is making there is newer than what lies here.
            coming = [o for each in self._homeward().values() for o in each.spec.outputs]
            async with self._line.hand() as hand:
                await sync(here(folder), Place(hand, far), entries, stamp, coming)
        self._synced.add(folder)
        return far

    async def _fetch(self, job: int, homeward: _Homeward) -> None:
        program, outputs = homeward.spec.program, homeward.spec.outputs
        names = [os.path.basename(output) for output in outputs if is_outside(output)]
        async with self._line.hand() as hand:
            try:
                for output in (*outputs, *names):  # a path that the login host lacks went by name
                    await fetch_output(
                        output, Place(hand, program.folder), homeward.stamp, program.home, {}
                    )
            except FileError as error:
                (self._folder / f"homeward-{job}").unlink()
                raise ClusterError(
                    f"Job {job}'s outputs could not be fetched: {error}. "
                    f"They are in {program.folder} on {self._line.login}."
                ) from None

    def _homeward(self) -> dict[int, _Homeward]:
        paths: list[Path] = sorted(self._folder.glob("homeward-*"))
        return {
            int(path.name.partition("-")[2]): frames.unpack(_Homeward, path.read_bytes())
            for path in paths
        }

    def _stamp(self, command: str) -> str:
        return f"{self._line.hosted.folder}/synced-{command}"
