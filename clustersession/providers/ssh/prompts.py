"""Carries the questions of `ssh` to the person, each once, and never repeats a refused answer."""

import asyncio
import contextlib
import re
import shlex
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from clustersession.host.tasks import TaskOwner
from clustersession.model.errors import ClusterError, Hopeless
from clustersession.providers import Ask

_ASKPASS = (
    "import os,socket,sys;"
    "s=socket.socket(socket.AF_UNIX);s.connect(sys.argv[1]);"
    "s.sendall(os.fsencode(sys.argv[2]));s.shutdown(1);"
    "os.write(1,s.makefile('rb').read())"
)
_PASSPHRASE = re.compile(r"^Enter passphrase for")
_PASSWORD = re.compile(r"(^|\) |'s )password( for \S+)?:\s*$", re.IGNORECASE)


class LoginPrompts:
    """Logins that ask take turns, so that a passphrase or password that worked serves the rest."""

    def __init__(self, ask: Ask) -> None:
        self.ask = ask
        self.turn = asyncio.Lock()
        self.accepted: dict[str, str] = {}
        self.refusals: list[str] = []

    @contextlib.asynccontextmanager
    async def login(self, host: str, address: str) -> AsyncIterator["LoginAttempt"]:
        login, program = LoginAttempt(self, host, f"{address}pass"), Path(f"{address}pass")
        command = shlex.join([sys.executable, "-S", "-c", _ASKPASS, address])
        # With "none", ssh only shows a notice, and ends the program by itself.
        program.write_text(f'#!/bin/sh\n[ "$SSH_ASKPASS_PROMPT" = none ] || exec {command} "$1"\n')
        program.chmod(0o700)
        server = await asyncio.start_unix_server(login.on_connect, address)
        try:
            yield login
            self.accepted.update(login.answers)
        except ClusterError as error:
            raise login.failure(error) from None
        finally:
            login.end()
            server.close()
            program.unlink()
            Path(address).unlink(missing_ok=True)


class LoginAttempt:
    def __init__(self, prompts: LoginPrompts, host: str, program: str) -> None:
        self.env = {"SSH_ASKPASS": program, "SSH_ASKPASS_REQUIRE": "force", "DISPLAY": ":0"}
        self.given_up: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.answers: dict[str, str] = {}  # those that can be used again
        self._prompts, self._host = prompts, host
        self._refusals_before = len(prompts.refusals)
        self._asked: set[str] = set()
        self._has_turn = False
        self._tasks = TaskOwner()
        self._sinks: list[asyncio.StreamWriter] = []

    def on_connect(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        self._sinks.append(sink)
        self._tasks.start(self._serve(source, sink))

    def failure(self, error: ClusterError) -> ClusterError:
        if not self._has_turn:
            return error
        for key in self.answers:
            self._prompts.accepted.pop(key, None)
        why = self.given_up.result() if self.given_up.done() else str(error)
        self._prompts.refusals.append(why)
        return Hopeless(why)

    def end(self) -> None:
        self._tasks.cancel()
        for sink in self._sinks:
            sink.close()
        if self._has_turn:
            self._prompts.turn.release()

    async def _serve(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        prompt = (await source.read()).decode(errors="replace")
        if not self._has_turn:
            await self._prompts.turn.acquire()
            self._has_turn = True
        try:
            sink.write(f"{await self._answer(prompt)}\n".encode())
            sink.close()
        except ClusterError as error:
            self.given_up.set_result(str(error))

    async def _answer(self, prompt: str) -> str:
        if refusals := self._prompts.refusals[self._refusals_before :]:
            raise ClusterError(refusals[0])
        key = "password" if _PASSWORD.search(prompt) else prompt
        if key in self._asked:
            raise ClusterError("the login was refused, and is not tried again")
        self._asked.add(key)
        labelled = prompt if self._host in prompt else f"({self._host}) {prompt}"
        if key != "password" and not _PASSPHRASE.search(prompt):
            return await self._prompts.ask(labelled)
        self.answers[key] = self._prompts.accepted.get(key) or await self._prompts.ask(labelled)
        return self.answers[key]
