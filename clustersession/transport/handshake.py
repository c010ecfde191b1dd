"""Talks a fresh `sh` through its stages, until our bootstrap runs there with the bundle at hand."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncIterator
from typing import Any

from clustersession.model.errors import ClusterError, Hopeless
from clustersession.protocol import codec
from clustersession.providers import Link
from clustersession.transport.bootstrap import AGENT_GONE
from clustersession.transport.bundle import build_bundle
from clustersession.transport.opening import Arrival

_NOT_FOUND = 127
_PLAIN_STREAMS = "A command must pass its standard input through, with no terminal"
_SRUN_NOISE = ("Exited with exit code", "lacks support for cpu binding")


class AgentGone(ClusterError):
    """The host answered, and the agent is not there."""


class Outside(ClusterError):
    """The wrapper ran, and did not get inside. Its container may not exist yet."""


class Handshake:
    def __init__(self, link: Link) -> None:
        self.link, self.marker = link, secrets.token_hex(8)

    async def run_opening(self, opening: bytes) -> bytes:
        """Each stage waits for its cue, since a shell reads ahead in its input."""
        self.link.write(opening)
        try:
            await self.cue()
        except ClusterError as error:
            status, _ = await self.link.wait()
            raise (error if status == _NOT_FOUND else Outside(str(error))) from None
        return await self.cue()

    async def send(self, request: dict[str, Any]) -> Arrival:
        link, bundle = self.link, build_bundle()
        parts = {"marker": self.marker, "bundle": bundle.digest, "size": len(bundle.archive)}
        link.write(b"%d\n%b" % (len(bundle.bootstrap), bundle.bootstrap))
        link.write(json.dumps({**request, **parts}).encode() + b"\n")
        try:
            arrival: Arrival = codec.decode(Arrival, json.loads(await self.cue()))
        except ValueError:
            raise Hopeless(f"its link echoes what it is sent. {_PLAIN_STREAMS}") from None
        if not arrival.cached:
            link.write(bundle.archive)
        return arrival

    async def cue(self) -> bytes:
        """The far end's next word. A login script may print anything before it."""
        reader = self.link.reader
        while True:
            try:
                await reader.readuntil(self.marker.encode())
                return (await reader.readline()).strip()
            except asyncio.LimitOverrunError as noise:
                await reader.readexactly(noise.consumed)
            except asyncio.IncompleteReadError:
                raise await why_ended(self.link) from None


@contextlib.asynccontextmanager
async def closed_on_failure(link: Link) -> AsyncIterator[Handshake]:
    try:
        yield Handshake(link)
    except BaseException:
        await link.close()
        raise


async def why_ended(link: Link) -> ClusterError:
    status, complaint = await link.wait()
    if AGENT_GONE in complaint:
        crash = complaint.rpartition(AGENT_GONE)[2].partition("\n")[0].strip()
        return AgentGone(f"its agent ended ({crash})" if crash else "its agent ended")
    said = [line for line in complaint.splitlines() if not any(n in line for n in _SRUN_NOISE)]
    silent = f"its link exited with {status}" + (f". {_PLAIN_STREAMS}" if status == 0 else "")
    return ClusterError("; ".join(said[-3:]) or silent)
