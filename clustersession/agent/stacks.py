"""Asks a worker's processes where they are. `rank.inspection` is the other end."""

import asyncio
import itertools
import os
import re
from dataclasses import replace
from pathlib import Path

from clustersession.model.debug import log_and_ignore
from clustersession.model.orders import Label
from clustersession.model.stacks import Frame, Stack
from clustersession.protocol import rank

_THREAD_SECONDS = 0.5
_SIGNAL_SECONDS = 1.0
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)', re.MULTILINE)
_ENTRY = re.compile(r"runpy|/clustersession/(rank|runtimes)/")


class Inspector:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._lines: dict[int, asyncio.StreamWriter] = {}
        self._answers: dict[int, asyncio.Future[rank.StackSample]] = {}

    def hear(
        self, message: rank.Inspectable | rank.StackSample, line: asyncio.StreamWriter
    ) -> None:
        if isinstance(message, rank.Inspectable):
            self._lines = {pid: each for pid, each in self._lines.items() if not each.is_closing()}
            self._lines[message.pid] = line
        elif answer := self._answers.pop(message.pid, None):
            answer.set_result(message)

    async def stack(self, pid: int, label: Label) -> Stack:
        stack, line = Stack(label.rank, label.role, pid=pid), self._lines.get(pid)
        if line is None or line.is_closing():
            return replace(stack, absence="It runs as a plain command, which shows no stack.")
        if pid not in self._answers:
            self._answers[pid] = asyncio.get_running_loop().create_future()
            line.write(b"?")
        answer = self._answers[pid]
        await asyncio.wait([answer], timeout=_THREAD_SECONDS)
        if not answer.done() and (dumped := await self._dump(pid, answer)):
            return replace(stack, frames=_own(dumped))
        if not answer.done():
            return replace(stack, absence="It does not answer: it is stopped, or in the kernel.")
        said = answer.result()
        own = _own(said.frames)
        return replace(
            stack,
            frames=own,
            collectives=said.collectives,
            handling=said.handling,
            nccl_groups=said.nccl_groups,
        )

    def crash(self, pid: int) -> str:
        """The rank's Python stack at a fatal signal, if it wrote one."""
        _, fatal, rest = self._read(pid).rpartition("Fatal Python error")
        own = _own(_frames(rest)) if fatal else ()
        lines = [f'  File "{f.file}", line {f.line}, in {f.function}' for f in own]
        return "\n".join(["It was at:", *lines]) if lines else ""

    async def _dump(self, pid: int, answer: asyncio.Future[rank.StackSample]) -> tuple[Frame, ...]:
        with log_and_ignore(OSError):
            os.truncate(self._path(pid), 0)
            os.kill(pid, rank.DUMP_SIGNAL)
        before = ""
        for _ in range(20):
            await asyncio.wait([answer], timeout=_SIGNAL_SECONDS / 20)
            if answer.done() or (before and self._read(pid) == before):
                break
            before = self._read(pid)
        return () if answer.done() else _frames(before.rpartition("(most recent call first)")[2])

    def _path(self, pid: int) -> Path:
        return Path(self._folder, f"{rank.DUMP}{pid}")

    def _read(self, pid: int) -> str:
        try:
            return self._path(pid).read_text(errors="replace")
        except OSError:
            return ""


def _frames(dump: str) -> tuple[Frame, ...]:
    return tuple(Frame(file, int(line), name) for file, line, name in _FRAME.findall(dump))[::-1]


def _own(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return tuple(itertools.dropwhile(lambda frame: _ENTRY.search(frame.file), frames)) or frames
