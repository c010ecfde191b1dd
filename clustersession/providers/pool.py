"""A provider over a fixed pool of hosts, of which each node takes the next free one."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from clustersession.model.errors import ClusterError, Hopeless
from clustersession.model.specs import Allocation, Capacity
from clustersession.model.words import counted
from clustersession.providers import Desk, Link

_RETRY_SECONDS = 3.0


class HostTransport(Protocol):
    async def open(self, host: str) -> Link:
        """Run `sh` there. Raises Hopeless if a person's answer was missing or refused."""

    async def close(self) -> None: ...


def capacity_of(hosts: Sequence[str]) -> Capacity:
    return Capacity(len(hosts), f"the pool has {counted(len(hosts), 'host')}")


class Pool:
    def __init__(self, hosts: Sequence[str], transport: HostTransport, desk: Desk) -> None:
        self._hosts, self._transport, self._desk = list(hosts), transport, desk
        self._taken = {node: allocation.host for node, allocation in desk.held.items()}
        self._seen = set(self._taken.values())  # A host that answered before is waited for.
        self._reported_skips: set[str] = set()
        self._freed = asyncio.Event()

    async def allocate(self, node: str) -> Allocation:
        failures: dict[str, str] = {}
        while True:
            if host := next((host for host in self._free() if host not in failures), None):
                if (failure := await self._try(node, host)) is None:
                    self._report_skipped(failures)
                    return Allocation(host, neighbours=self._hosts.count(host))
                failures[host] = failure
                continue
            why = "; ".join(f"{host}: {failure}" for host, failure in failures.items())
            leaving = any(map(self._desk.is_leaving, self._taken))
            if failures and not leaving and not self._seen & failures.keys():
                raise Hopeless(why)
            if not failures and not leaving and self._desk.set_aside:  # none will ever come free
                aside = ", ".join(self._desk.set_aside)
                raise Hopeless(f"every host is in use, or set aside for failing ({aside})")
            self._desk.notice(node, f"no free host answers ({why})" if why else "", None)
            self._freed.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._freed.wait(), _RETRY_SECONDS)
            failures.clear()

    async def open(self, allocation: Allocation) -> Link:
        return await self._transport.open(allocation.host)

    async def release(self, node: str, clean: bool) -> None:
        if host := self._taken.pop(node, None):
            self._move_to_end(host)
            self._freed.set()

    def doubt(self) -> None:
        pass

    async def close(self) -> None:
        await self._transport.close()

    async def _try(self, node: str, host: str) -> str | None:
        """Take the host, or say why it cannot be had."""
        self._taken[node] = host
        try:
            link = await self._transport.open(host)
            try:
                link.write(b"exit 0\n")
                await link.reader.read()
                status, stderr = await link.wait()
            finally:
                await link.close()
            if status:
                raise ClusterError(stderr.rpartition("\n")[2] or f"it exited with {status}")
        except Hopeless as error:
            raise Hopeless(f"{host}: {error}") from None
        except ClusterError as error:
            await self.release(node, clean=True)
            return str(error).rstrip(".")
        self._seen.add(host)
        return None

    def _free(self) -> list[str]:
        spare = Counter(self._hosts) - Counter(self._taken.values())
        return [host for host in self._hosts if spare[host] and host not in self._desk.set_aside]

    def _move_to_end(self, host: str) -> None:
        self._hosts.sort(key=lambda each: each == host)

    def _report_skipped(self, failures: dict[str, str]) -> None:
        for host in failures.keys() - self._reported_skips:
            self._reported_skips.add(host)
            self._desk.note("host_skipped", f"{host} was passed over: {failures[host]}.")
