"""Answers one client's request, keeping it informed meanwhile, and putting questions to it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from clustersession.model.errors import BadInput, ClusterError, Unreachable
from clustersession.protocol import frames
from clustersession.protocol.requests import Answer, Question, Refused, Reply, Working

_ALONE_SECONDS = 0.02
_WORKING_SECONDS = 2.0
_ANSWER_SECONDS = 120.0  # as long as sshd waits by default


@dataclass(frozen=True)
class Caller:
    source: asyncio.StreamReader
    sink: asyncio.StreamWriter

    async def tell(self, message: object) -> None:
        self.sink.write(frames.pack(message))
        await self.sink.drain()


class Questions:
    """What logins ask. Each goes to one client that is waiting, and is never stored."""

    def __init__(self) -> None:
        self._open: list[tuple[str, asyncio.Future[str | None]]] = []
        self.arrival: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def ask(self, prompt: str) -> str:
        answered: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._offer(prompt, answered)
        with contextlib.suppress(asyncio.TimeoutError):
            if (answer := await asyncio.wait_for(answered, _ANSWER_SECONDS)) is not None:
                return answer
        asked = prompt.strip().rpartition("\n")[2]
        raise ClusterError(
            f"its login asked {asked!r}, and nobody was there to answer. Do this from a terminal "
            "or a notebook, or first log in with a ControlMaster"
        )

    async def put_to(self, caller: Caller) -> None:
        while self._open:
            prompt, answered = self._open.pop(0)
            try:
                if not answered.done():
                    await caller.tell(Question(prompt))
                    answer: Answer = await frames.receive(Answer, caller.source)
                    with contextlib.suppress(asyncio.InvalidStateError):
                        answered.set_result(answer.text)
            finally:
                if not answered.done():  # that client has gone
                    self._offer(prompt, answered)

    def _offer(self, prompt: str, answered: "asyncio.Future[str | None]") -> None:
        self._open.append((prompt, answered))
        self.arrival.set_result(None)
        self.arrival = asyncio.get_running_loop().create_future()


async def answer_request(
    caller: Caller, work: Callable[[], Awaitable[Reply]], questions: Questions | None
) -> Reply:
    """The work is cancelled if the caller goes away."""
    loop, worker = asyncio.get_running_loop(), asyncio.current_task()
    done: asyncio.Future[None] = loop.create_future()
    informers: list[asyncio.Task[None]] = []

    async def keep_informed() -> None:
        try:
            await _keep_informed(caller, questions, done)
        except (EOFError, OSError, ClusterError):
            if worker and not done.done():
                worker.cancel()

    # Most requests are over before it is worth a second task.
    later = loop.call_later(
        _ALONE_SECONDS, lambda: informers.append(loop.create_task(keep_informed()))
    )
    try:
        return await work()
    except ClusterError as error:
        return Refused(str(error), isinstance(error, BadInput), isinstance(error, Unreachable))
    except asyncio.CancelledError:
        raise EOFError from None
    finally:
        later.cancel()
        done.set_result(None)
        for task in informers:  # it may be waiting for an answer
            await task


async def _keep_informed(
    caller: Caller, questions: Questions | None, done: "asyncio.Future[None]"
) -> None:
    while not done.done():
        if questions:
            await questions.put_to(caller)
        news = [done, questions.arrival] if questions else [done]
        await asyncio.wait(news, timeout=_WORKING_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if not done.done():
            await caller.tell(Working())


async def splice(
    caller: Caller, reader: asyncio.StreamReader, write: Callable[[bytes], None]
) -> None:
    """Pass bytes both ways, until either side ends."""

    async def outward() -> None:
        while data := await caller.source.read(65536):
            write(data)

    async def inward() -> None:
        while data := await reader.read(65536):
            caller.sink.write(data)
            await caller.sink.drain()

    tasks = [asyncio.ensure_future(outward()), asyncio.ensure_future(inward())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    # The caller closes first, since a write that fails would make it drop what it has yet to show.
    with contextlib.suppress(OSError):
        caller.sink.write_eof()
        while await caller.source.read(65536):
            pass
