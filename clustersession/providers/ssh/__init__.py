"""Nodes on hosts that SSH reaches."""

import os
from dataclasses import dataclass, field
from typing import ClassVar

from clustersession.model import checks
from clustersession.model.errors import BadInput
from clustersession.model.specs import Capacity, SessionSpec
from clustersession.providers import Desk
from clustersession.providers.hostlists import HOSTS_HELP, Hosts, expand, read_hosts
from clustersession.providers.options import option
from clustersession.providers.pool import Pool, capacity_of
from clustersession.providers.ssh.connections import Connections

# Other providers that use SSH have these options too.
LOGIN = option(
    "Run the session from this host, through SSH.",
    label="Login host",
    hint="me@cluster, from a laptop",
    metavar="HOST",
    main=True,
)
CONFIG = option(
    "An ssh_config to use in place of your own.",
    label="SSH config file",
    hint="~/.ssh/config",
    metavar="FILE",
)


@dataclass(init=False)
class SSH:
    """A pool of hosts: a list, a hostlist such as "n[1-4]", or the path of a host file.

    `config` is an ssh_config to use in place of your own. With `login`, the session is run from
    that host, and goes on repairing itself while this machine is away.
    """

    name: ClassVar[str] = "ssh"
    title: ClassVar[str] = "SSH hosts"
    hosts: list[str] = field(
        metadata=option(HOSTS_HELP, hint="gpu[01-08], or a host file", main=True, selects=True)
    )
    config: str | None = field(metadata=CONFIG)
    login: str | None = field(metadata=LOGIN)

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
    if not isinstance(config, str | os.PathLike):
        raise BadInput(f"config must be the path of an ssh_config, not {config!r}.")
    path = os.path.abspath(os.path.expanduser(config))
    if not os.path.exists(path):
        raise BadInput(f"There is no SSH config {path}.")
    return path


def login_host(login: object) -> str | None:
    if login is not None and (not isinstance(login, str) or expand(login) != [login]):
        raise BadInput(f"login must be one host, such as 'me@login.example.org', not {login!r}.")
    return login


PLUGIN = SSH
