"""Asks a worker's processes where they are. `rank.inspection` is the other end."""

import asyncio
import itertools
import os
import re
import time
from dataclasses import replace
from pathlib import Path

from clustersession.diagnosis import tracebacks
from clustersession.model.debug import log_and_ignore
from clustersession.model.evidence import ErrorRecord, RankFacts
from clustersession.model.frames import Frame, listed
from clustersession.model.orders import Label
from clustersession.model.stacks import FINISHED, Stack
from clustersession.protocol import rank

_THREAD_SECONDS = 0.5
_SIGNAL_SECONDS = 1.0
_TRACEBACK_BYTES, _LINE_BYTES = 16 << 10, 200
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)', re.MULTILINE)
_ENTRY = re.compile(r"runpy|/clustersession/(rank|runtimes)/")


class Inspector:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._lines: dict[int, asyncio.StreamWriter] = {}
        self._answers: dict[int, asyncio.Future[rank.StackSample]] = {}
        self._ending: RankFacts | None = None
        self._traceback, self._traceback_at = b"", 0.0  # the last on stderr, and what follows it
        self._last_line = b""

    def saw_stderr(self, lines: bytes) -> None:
        if (start := lines.rfind(tracebacks.TRACEBACK.encode())) >= 0:
            # Python prints those of `__del__` too, and healthy loaders cause many.
            if b"Exception ignored" not in (self._last_line + lines[:start])[-_LINE_BYTES:]:
                self._traceback, self._traceback_at = lines[start:][:_TRACEBACK_BYTES], time.time()
        elif 0 < len(self._traceback) < _TRACEBACK_BYTES:
            self._traceback += lines[:_TRACEBACK_BYTES]
        self._last_line = lines[-_LINE_BYTES:] or self._last_line

    def ended(self, facts: RankFacts) -> RankFacts:
        """The script is over. Returns all that is known of it."""
        self._ending = self._with_printed(facts)
        return self._ending

    def hear(
        self, message: rank.Inspectable | rank.StackSample, line: asyncio.StreamWriter
    ) -> None:
        if isinstance(message, rank.Inspectable):
            self._lines = {pid: each for pid, each in self._lines.items() if not each.is_closing()}
            self._lines[message.pid] = line
        elif answer := self._answers.pop(message.pid, None):
            answer.set_result(message)

    async def stack(self, pid: int, label: Label) -> Stack:
        stack = await self._ask(Stack(label.rank, label.role, pid=pid, bytes_moved=_moved(pid)))
        if self._ending and not any(frame.is_users for frame in stack.frames):
            return Stack(label.rank, label.role, pid=pid, absence=FINISHED, facts=self._ending)
        return replace(stack, facts=self._with_printed(stack.facts))

    async def _ask(self, stack: Stack) -> Stack:
        pid, line = stack.pid, self._lines.get(stack.pid)
        if line is None or line.is_closing():
            return replace(stack, absence="It runs as a plain command, which shows no stack.")
        if pid not in self._answers:
            self._answers[pid] = asyncio.get_running_loop().create_future()
            line.write(b"?")
        answer = self._answers[pid]
        await asyncio.wait([answer], timeout=_THREAD_SECONDS)
        if not answer.done() and not self._ending and (dumped := await self._dump(pid, answer)):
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
            mpi_call=said.mpi_call,
            facts=said.facts,
        )

    def _with_printed(self, facts: RankFacts) -> RankFacts:
        """A process that the rank has started cannot be asked, but it shares the rank's stderr."""
        text = tracebacks.plain(self._traceback.decode(errors="replace"))
        if not text or tracebacks.is_outlived(text):
            return facts
        error = tracebacks.parse(text)
        known = (each for record in facts.errors for each in record.chain)
        if not error.frames or any(each.frames[-1:] == error.frames[-1:] for each in known):
            return facts
        printed = ErrorRecord((error,), "printed", time=self._traceback_at)
        errors = sorted((*facts.errors, printed), key=lambda record: record.time)
        return replace(facts, errors=tuple(errors))

    def crash(self, pid: int) -> str:
        """The rank's Python stack at a fatal signal, if it wrote one."""
        _, fatal, rest = self._read(pid).rpartition("Fatal Python error")
        own = _own(_frames(rest)) if fatal else ()
        lines = listed(own)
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


def _moved(pid: int) -> int:
    with log_and_ignore(OSError):
        return sum(map(int, re.findall(r"[rw]char: (\d+)", Path(f"/proc/{pid}/io").read_text())))
    return 0


def _frames(dump: str) -> tuple[Frame, ...]:
    return tuple(Frame(file, int(line), name) for file, line, name in _FRAME.findall(dump))[::-1]


def _own(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return tuple(itertools.dropwhile(lambda frame: _ENTRY.search(frame.file), frames)) or frames
