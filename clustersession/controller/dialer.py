"""Opens links: runs the bootstrap on a node's host and talks it through its stages."""

import asyncio
import contextlib
import json
import secrets
import shlex

from clustersession.controller.bootstrap import AGENT_GONE
from clustersession.controller.bundle import build_bundle
from clustersession.model.errors import ClusterError
from clustersession.model.orders import AgentConfig
from clustersession.model.specs import Allocation, SessionSpec
from clustersession.providers import Link, Provider
from clustersession.wire import codec

# Any Python can parse this, so one that is too old can say so.
_FIRST_STAGE = (
    "import sys;"
    "sys.version_info<(3,10) and sys.exit("
    "'%s is Python %d.%d, and a node needs 3.10 or newer'"
    "%((sys.executable,)+sys.version_info[:2]));"
    "sys.path[:]=filter(None,sys.path);"
    "stdin=sys.stdin.buffer;"
    "exec(stdin.read(int(stdin.readline())))"
)


class AgentGone(ClusterError):
    """The host answered, and the agent is not there."""


class Dialer:
    def __init__(self, session_id: str, spec: SessionSpec, provider: Provider) -> None:
        self._session_id, self._spec, self._provider = session_id, spec, provider
        self._bundle = build_bundle()

    async def link(self, node: str, allocation: Allocation, boot: int, start: bool) -> Link:
        """A link to the agent of that boot, started first if need be and `start` allows."""
        spec = self._spec
        config = AgentConfig(
            spec.ranks_per_node,
            {**spec.env, **allocation.env},
            spec.warm,
            allocation.address,
            allocation.neighbours,
        )
        link, marker = await self._open(node, allocation, boot, config if start else None)
        async with contextlib.AsyncExitStack() as on_failure:
            on_failure.push_async_callback(link.close)
            await _expect(link, marker)
            on_failure.pop_all()
        return link

    async def end(self, node: str, allocation: Allocation) -> None:
        """Returns once every process of the node is verified gone."""
        link, _ = await self._open(node, allocation, None, None)
        try:
            status, complaint = await link.wait()
        finally:
            await link.close()
        if status:
            raise ClusterError(_last_line(complaint) or f"its clean-up exited with {status}")

    async def _open(
        self, node: str, allocation: Allocation, boot: int | None, config: AgentConfig | None
    ) -> tuple[Link, bytes]:
        bundle, marker = self._bundle, secrets.token_hex(8)
        request = {
            "marker": marker,
            "bundle": bundle.digest,
            "bundle_size": len(bundle.archive),
            "node": f"{self._session_id}-{node}",
            "boot": boot,
            "config": codec.encode(config, []),
        }
        link = await self._provider.open(allocation, command_for(self._spec))
        async with contextlib.AsyncExitStack() as on_failure:
            on_failure.push_async_callback(link.close)
            link.write(b"%d\n%b" % (len(bundle.bootstrap), bundle.bootstrap))
            link.write(json.dumps(request).encode() + b"\n")
            if await _expect(link, marker.encode()) == b"send":
                link.write(bundle.archive)
            on_failure.pop_all()
        return link, marker.encode()


def command_for(spec: SessionSpec) -> list[str]:
    argv = [spec.python, "-c", _FIRST_STAGE]
    if spec.setup:
        # A login shell, since conda and `module` exist only there. Our streams stay ours.
        script = (
            f"cd {shlex.quote(spec.workdir or spec.origin)} 2>/dev/null",
            f"{{\n{spec.setup}\n}} </dev/null >&2 || {{ echo 'setup failed' >&2; exit 1; }}",
            f"exec {shlex.join(argv)}",
        )
        argv = ["bash", "-lc", "\n".join(script)]
    return [*spec.wrapper, *argv]


async def why_ended(link: Link) -> ClusterError:
    status, complaint = await link.wait()
    if status == AGENT_GONE:
        crash = f" ({_last_line(complaint)})" if complaint else ""
        return AgentGone(f"its agent ended{crash}")
    return ClusterError("; ".join(complaint.splitlines()[-3:]) or f"its link exited with {status}")


async def _expect(link: Link, marker: bytes) -> bytes:
    """The bootstrap's next word. A login script may print anything before it."""
    while True:
        try:
            await link.reader.readuntil(marker)
            return (await link.reader.readline()).strip()
        except asyncio.LimitOverrunError as noise:
            await link.reader.readexactly(noise.consumed)
        except asyncio.IncompleteReadError:
            raise await why_ended(link) from None


def _last_line(text: str) -> str:
    return text.rpartition("\n")[2]
