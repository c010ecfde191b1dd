"""Connections through the system's `ssh`: the user's own master, or one of ours."""

import asyncio
import hashlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Any

from clustersession.host.folders import runtime_folder
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError
from clustersession.providers.ssh.prompts import LoginAttempt, LoginPrompts
from clustersession.providers.ssh.routes import HandshakeRefused, Route
from clustersession.providers.subprocess_link import SubprocessLink, run_to_end

_HANDSHAKE_REFUSED = re.compile(
    "kex_exchange_identification|ssh_exchange_identification|MaxStartups"
)
_PLAIN = ("ClearAllForwardings=yes", "RemoteCommand=none", "RequestTTY=no", "ForwardX11=no")
# A client whose master has gone must fail, and not log in by itself.
_CLIENT = (*_PLAIN, "ControlMaster=no", "BatchMode=yes", "ProxyCommand=false")
# It outlives a controller, so that the next one need not ask for a second factor again.
_MASTER = (
    *(*_PLAIN, "ControlMaster=yes", "ControlPersist=1h", "NumberOfPasswordPrompts=1"),
    *("ServerAliveInterval=5", "ServerAliveCountMax=4"),
)


@dataclass(frozen=True)
class ControlMaster:
    route: Route
    path: str

    @property
    def is_up(self) -> bool:
        with socket.socket(socket.AF_UNIX) as client:
            return client.connect_ex(self.path) == 0

    def ssh(self, *options: str, settings: tuple[str, ...] = _CLIENT) -> list[str]:
        named = (word for setting in settings for word in ("-o", setting))
        return self.route.ssh("-S", self.path.replace("%", "%%"), *named, *options)

    async def open_shell(self) -> SubprocessLink:
        return await SubprocessLink.start([*self.ssh("-T"), "sh"])


class ControlMasters:
    def __init__(self, session_id: str, prompts: LoginPrompts) -> None:
        self._session_id, self._prompts = session_id, prompts

    def existing(self, hops: tuple[str, ...], route: Route) -> ControlMaster | None:
        theirs = ControlMaster(route, route.get("controlpath") or "/nonexistent")
        return next((m for m in (theirs, self._own(hops, route)) if m.is_up), None)

    async def start(
        self, hops: tuple[str, ...], route: Route, jump: ControlMaster | None
    ) -> ControlMaster:
        master = self._own(hops, route)
        with log_and_ignore(FileNotFoundError):
            os.unlink(master.path)
        settings: tuple[str, ...] = (*_MASTER, f"ConnectTimeout={route.seconds}")
        if jump:
            through = shlex.join(jump.ssh("-W", "[HOST]:PORT")).replace("%", "%%")
            settings += (f"ProxyCommand={through.replace('[HOST]:PORT', '[%h]:%p')}",)
        async with self._prompts.login(hops[-1], f"{master.path}.ask") as login:
            status, stderr = await _log_in(master.ssh("-f", "-N", settings=settings), login)
            if status:
                _check_proxy_command(route)
                raise (HandshakeRefused if _HANDSHAKE_REFUSED.search(stderr) else ClusterError)(
                    stderr
                )
        return master

    async def close(self) -> None:
        """End the session's masters, an earlier controller's too, but never the user's own."""
        for path in runtime_folder().glob(f"{self._session_id}-ssh-????????"):
            await run_to_end(["ssh", "-F", "/dev/null", "-S", str(path), "-O", "exit", "master"])
            path.unlink(missing_ok=True)

    def _own(self, hops: tuple[str, ...], route: Route) -> ControlMaster:
        name = hashlib.sha256(",".join(hops).encode()).hexdigest()[:8]
        return ControlMaster(route, str(runtime_folder() / f"{self._session_id}-ssh-{name}"))


def _check_proxy_command(route: Route) -> None:
    """With ControlPersist, ssh hides the shell's complaint, and only says that the link closed."""
    command = re.match(r"[\w./~+-]+(?!\S)", route.get("proxycommand") or "")
    if command and not shutil.which(os.path.expanduser(command[0])):
        raise ClusterError(
            f"its ProxyCommand runs {command[0]}, and {socket.gethostname()} has no such program. "
            "Install it, or give its full path in your SSH config"
        )


async def _log_in(argv: list[str], login: LoginAttempt) -> tuple[int, str]:
    """`ssh -f` returns once it has logged in, and leaves the master in the background."""
    with tempfile.TemporaryFile() as log:  # the master would hold a pipe open
        ssh = await asyncio.create_subprocess_exec(
            *argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            env={**os.environ, **login.env},
            start_new_session=True,
        )
        ended: asyncio.Future[Any] = asyncio.ensure_future(ssh.wait())
        try:
            await asyncio.wait([ended, login.given_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if ssh.returncode is None:  # left without an answer, it would send an empty one
                with log_and_ignore(ProcessLookupError):
                    os.killpg(ssh.pid, signal.SIGKILL)
        status = await ended
        log.seek(0)
        lines = log.read().decode(errors="backslashreplace").strip().splitlines()
    return status, "; ".join(line.rstrip(".") for line in lines[-2:]) or f"ssh exited with {status}"
