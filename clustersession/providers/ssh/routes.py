"""How to reach a host, as OpenSSH itself reads the user's config."""

from dataclasses import dataclass

from clustersession.model.errors import ClusterError
from clustersession.providers.subprocess_link import run_to_end

_CONNECT_SECONDS = 20


class HandshakeRefused(ClusterError):
    """The server turned us away before any login, most likely for having too many at once."""


@dataclass(frozen=True)
class Route:
    options: tuple[str, ...]  # for `ssh`
    destination: str
    settings: dict[str, list[str]]

    def get(self, name: str) -> str | None:
        value = self.settings.get(name, ["none"])[0]
        return None if value == "none" else value

    @property
    def seconds(self) -> int:
        return int(self.get("connecttimeout") or 0) or _CONNECT_SECONDS

    def ssh(self, *options: str) -> list[str]:
        return ["ssh", *options, *self.options, "--", self.destination]


async def find_route(config: str | None, hops: tuple[str, ...]) -> Route:
    """To the last of the hops, through the others or else through what the config says."""
    *jumps, host = hops
    options = [*(["-F", config] if config else []), *(["-J", ",".join(jumps)] if jumps else [])]
    with_port = host.count(":") == 1 and "://" not in host
    route = Route(tuple(options), f"ssh://{host}" if with_port else host, {})
    status, output, stderr = await run_to_end(route.ssh("-G", "-T"))
    if status:
        raise ClusterError("; ".join(stderr.splitlines()))
    for line in output.splitlines():
        name, _, value = line.partition(" ")
        route.settings.setdefault(name, []).append(value)
    # The jump hosts are left out, since each is reached through a connection of its own.
    return Route(("-F", config) if config else (), route.destination, route.settings)
