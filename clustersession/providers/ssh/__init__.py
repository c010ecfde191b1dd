"""Nodes on hosts that SSH reaches."""

import os
from dataclasses import dataclass
from typing import ClassVar

from clustersession.model import checks
from clustersession.model.errors import BadInput
from clustersession.model.specs import Capacity, SessionSpec
from clustersession.providers import Desk
from clustersession.providers.hostlists import Hosts, expand, read_hosts
from clustersession.providers.pool import Pool, capacity_of
from clustersession.providers.ssh.connections import Connections


@dataclass(init=False)
class SSH:
    """A pool of hosts: a list, a hostlist such as "n[1-4]", or the path of a host file.

    `config` is an ssh_config to use in place of your own. With `login`, the session is run from
    that host, and goes on repairing itself while this machine is away.
    """

    name: ClassVar[str] = "ssh"
    hosts: list[str]
    config: str | None
    login: str | None

    def __init__(
        self, hosts: Hosts, *, config: checks.PathLike | None = None, login: str | None = None
    ) -> None:
        self.hosts = read_hosts(hosts)
        self.config, self.login = config_path(config), login_host(login)

    def capacity(self, session: SessionSpec) -> Capacity:
        checks.program_on_path("ssh", "OpenSSH's client")
        return capacity_of(self.hosts)

    def connect(self, session: SessionSpec, desk: Desk) -> Pool:
        return Pool(self.hosts, Connections(desk.session_id, self.config, desk.ask), desk)


def config_path(config: checks.PathLike | None) -> str | None:
    if config is None:
        return None
    path = os.path.abspath(os.path.expanduser(config))
    if not os.path.exists(path):
        raise BadInput(f"There is no SSH config {path}.")
    return path


def login_host(login: object) -> str | None:
    if login is not None and (not isinstance(login, str) or expand(login) != [login]):
        raise BadInput(f"login must be one host, such as 'me@login.example.org', not {login!r}.")
    return login


PLUGIN = SSH
