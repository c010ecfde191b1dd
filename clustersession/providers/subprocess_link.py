"""A link that is a child process."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from subprocess import PIPE

from clustersession.host.tasks import TaskOwner
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError

_TAIL_BYTES = 4000
_STDERR_SECONDS = 1.0  # a daemon that `setup` started can hold the pipe open for ever


class SubprocessLink:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        assert process.stdout
        assert process.stderr
        self.reader = process.stdout
        self._process, self._stdin = process, process.stdin
        self._tail = b""
        self._tasks = TaskOwner()
        self._listener = self._tasks.start(self._keep_tail(process.stderr))

    @classmethod
    async def start(
        cls, argv: Sequence[str], env: Mapping[str, str] | None = None
    ) -> "SubprocessLink":
        try:
            return cls(
                await asyncio.create_subprocess_exec(
                    *argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env, start_new_session=True
                )
            )
        except OSError as error:
            raise ClusterError(f"cannot run {argv[0]} ({error.strerror})") from None

    def write(self, data: bytes) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(data)

    def end_input(self) -> None:
        self._stdin.close()

    async def wait(self) -> tuple[int, str]:
        status = await self._process.wait()
        await asyncio.wait([self._listener], timeout=_STDERR_SECONDS)
        return status, self._tail.decode(errors="backslashreplace").strip()

    async def close(self) -> None:
        self._stdin.close()
        if self._process.returncode is None:
            with log_and_ignore(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._tasks.cancel()
        # Unread output would keep the process from being seen to end.
        with log_and_ignore(asyncio.TimeoutError, ClusterError):
            await asyncio.wait_for(self._process.communicate(), _STDERR_SECONDS)

    async def _keep_tail(self, stderr: asyncio.StreamReader) -> None:
        while data := await stderr.read(65536):
            self._tail = (self._tail + data)[-_TAIL_BYTES:]


async def run_to_end(
    argv: Sequence[str], env: Mapping[str, str] | None = None
) -> tuple[int, str, str]:
    """A command's exit status, its output, and the end of its stderr."""
    link = await SubprocessLink.start(argv, env)
    try:
        link.end_input()
        output = await link.reader.read()
        status, stderr = await link.wait()
        return status, output.decode(errors="backslashreplace"), stderr
    finally:
        await link.close()
