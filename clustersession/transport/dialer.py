"""Opens links to a session's nodes."""

import asyncio
import os
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from clustersession.host.folders import open_privately
from clustersession.model import checkpoint_names
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import Hopeless
from clustersession.model.orders import AgentConfig
from clustersession.model.specs import Allocation, SessionSpec
from clustersession.protocol import codec
from clustersession.providers import Desk, Link, Provider
from clustersession.transport import opening
from clustersession.transport.bundle import build_bundle
from clustersession.transport.handshake import Outside, closed_on_failure

_CONTAINER_SECONDS = 600.0
_RETRY_SECONDS = 1.0


class Dialer:
    def __init__(
        self,
        spec: SessionSpec,
        provider: Provider,
        desk: Desk,
        strays: Mapping[str, Allocation],
        with_files: Iterable[str],
    ) -> None:
        self._spec, self._provider, self._desk = spec, provider, desk
        self._key = _ranks_key(desk.folder)
        self._arrivals: dict[str, opening.Arrival] = {}
        self._touched = {*desk.held, *strays, *with_files}  # nodes that may have anything of ours
        self.strays = dict(strays)  # released nodes that may still have processes
        # It is packed while the first nodes are awaited.
        self._packing = asyncio.get_running_loop().run_in_executor(None, build_bundle)

    async def link(self, node: str, allocation: Allocation, boot: int, start: bool) -> Link:
        """A link to the agent of that boot, started first if need be and `start` allows."""
        if start:
            first = await self._start(node, allocation, boot)
            if not allocation.needs_holder:
                return first
            # The holder stays without its link. A `srun` that is left here would pass this host's
            # SIGTERM on to it, while one that is killed with its whole process group does not.
            await first.close()
        return await self._open(node, allocation, {"task": "link", "boot": boot})

    async def end(self, node: str, allocation: Allocation, keep_files: bool = False) -> None:
        """Returns once every process of the node is verified gone."""
        if node not in self._touched:
            return
        link = await self._open(node, allocation, {"task": "end", "keep_files": keep_files})
        try:
            await link.wait()
        finally:
            await link.close()

    async def forget(self, node: str) -> None:
        if node not in self.strays:
            self._arrivals.pop(node, None)

    async def serve(self, node: str, allocation: Allocation) -> Link:
        """A link to a process there that runs operations."""
        request = {"task": "serve", "module": "clustersession.transport.remote.server"}
        return await self._open(node, allocation, request)

    def copies_folder(self, node: str) -> str:
        """Where its copies of folders go, which is known once a link to it has been opened."""
        return f"{self._arrivals[node].copies}/work-{self._name(node)}"

    async def _start(self, node: str, allocation: Allocation, boot: int) -> Link:
        spec, give_up = self._spec, time.monotonic() + _CONTAINER_SECONDS
        checkpoints = checkpoint_names.session_folder(str(self._desk.folder), self._desk.session_id)
        with log_and_ignore(OSError):  # then the node keeps them
            os.mkdir(checkpoints, 0o700)
        env = {**spec.env, **allocation.env, checkpoint_names.SESSION_VARIABLE: checkpoints}
        folder = str(self._desk.folder)
        config = AgentConfig(
            spec.ranks_per_node, env, spec.warm, allocation, spec.network, node, folder
        )
        request = {
            "task": "hold" if allocation.needs_holder else "link",
            "boot": boot,
            "config": codec.encode(config, []),
            "key": self._key,
            "checkpoints": [checkpoint_names.NODE_VARIABLE, checkpoint_names.NODE_FOLDER],
            "is_wrapped": bool(spec.wrapper),
            "strays": [self._name(stray) for stray in self.strays],
        }
        while True:
            try:
                if spec.wrapper:
                    await self._check_wrapper(allocation)
                return await self._open(node, allocation, request, with_setup=True)
            except Outside as error:
                if not spec.wrapper:
                    raise
                if time.monotonic() > give_up:
                    raise Hopeless(f"its wrapper never got inside: {error}") from None
                self._desk.notice(node, f"waiting for its wrapper to work ({error})", None)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _check_wrapper(self, allocation: Allocation) -> None:
        """An agent that a later call cannot find would be taken for dead, and never be ended."""
        mark, answers = f"clustersession-mark-{secrets.token_hex(4)}", []
        for _ in range(2):
            async with closed_on_failure(await self._provider.open(allocation)) as shake:
                answers.append(
                    await shake.run_opening(opening.for_mark(self._spec, shake.marker, mark))
                )
            await shake.link.close()
        (first, _, one_init), (second, _, other_init) = (each.partition(b" ") for each in answers)
        if (first, second) != (b"left", b"found"):
            raise Hopeless(
                "each call of its wrapper gets its own /tmp. Bind one folder into it, and give "
                "that as env={'CLUSTERSESSION_TMP': FOLDER}"
            )
        if one_init != other_init:
            raise Hopeless(
                "each call of its wrapper sees only its own processes. Give Docker or Podman "
                "--pid=host, and Apptainer neither --pid nor --containall"
            )

    async def _open(
        self, node: str, allocation: Allocation, request: dict[str, Any], with_setup: bool = False
    ) -> Link:
        spec, known = self._spec, None if with_setup else self._arrivals.get(node)
        if allocation.setup and not spec.python_given:
            spec = replace(spec, setup=f"{allocation.setup}\n{spec.setup or ''}")
        request = {**request, "node": self._name(node), "tmp": spec.env.get("CLUSTERSESSION_TMP")}
        request["on_disk"] = allocation.disposable  # so that results outlive it with its disk
        async with closed_on_failure(await self._provider.open(allocation)) as shake:
            await shake.run_opening(opening.for_node(spec, shake.marker, known))
            self._touched.add(node)
            await asyncio.shield(self._packing)
            self._arrivals[node] = await shake.send(request)
            await shake.cue()
        return shake.link

    def _name(self, node: str) -> str:
        return f"{self._desk.session_id}-{node}"


def _ranks_key(folder: Path) -> str:
    """What ranks seal their messages with. It is kept, for the nodes of a later controller."""
    path, draft = folder / "ranks-key", folder / "ranks-key.new"
    if not path.exists():
        with open(draft, "w", opener=open_privately) as file:
            file.write(secrets.token_hex(32))
        draft.replace(path)
    return path.read_text()
