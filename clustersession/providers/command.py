"""Nodes that are reached through any command, such as `kubectl exec`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from clustersession.model import checks
from clustersession.model.errors import BadInput
from clustersession.model.specs import Capacity, SessionSpec
from clustersession.providers import Desk
from clustersession.providers.hostlists import HOSTS_HELP, Hosts, read_hosts
from clustersession.providers.options import option
from clustersession.providers.pool import Pool, capacity_of
from clustersession.providers.subprocess_link import SubprocessLink


@dataclass(init=False)
class Command:
    """A pool of hosts. `argv`, with `{host}` replaced, must run the words that follow it there,
    and pass its standard streams through: `["kubectl", "exec", "-i", "{host}", "--"]`.
    """

    name: ClassVar[str] = "command"
    title: ClassVar[str] = "Your own command"
    argv: list[str] = field(
        metadata=option(
            "A command that runs the words after it on {host}.",
            label="Command",
            hint="kubectl exec -i {host} --",
            main=True,
            selects=True,
            is_command=True,
        )
    )
    hosts: list[str] = field(
        metadata=option(HOSTS_HELP, hint="gpu[01-08], or a host file", main=True)
    )

    def __init__(self, argv: Sequence[str], hosts: Hosts) -> None:
        self.argv, self.hosts = list(checks.words(argv, "argv")), read_hosts(hosts)
        if not any("{host}" in word for word in self.argv):
            raise BadInput(f"The command needs {{host}} in it, for each host's name: {self.argv}.")

    def capacity(self, session: SessionSpec) -> Capacity:
        if "{host}" not in self.argv[0]:
            checks.program_on_path(self.argv[0], "The command")
        return capacity_of(self.hosts)

    def connect(self, session: SessionSpec, desk: Desk) -> Pool:
        return Pool(self.hosts, _CommandTransport(self.argv), desk)


class _CommandTransport:
    def __init__(self, argv: Sequence[str]) -> None:
        self._argv = argv

    async def open(self, host: str) -> SubprocessLink:
        return await SubprocessLink.start([*(w.replace("{host}", host) for w in self._argv), "sh"])

    async def close(self) -> None:
        pass


PLUGIN = Command
