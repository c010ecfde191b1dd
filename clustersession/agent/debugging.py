"""Passes a worker's debugger prompts up, and answers and requests for a profile down."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePosixPath

from clustersession.model.debugging import ANY_PROMPT, Breakpoint, Profilable, ProfileOrder
from clustersession.model.orders import WorkerOrder
from clustersession.protocol import frames


class DebugRelay:
    def __init__(self, order: WorkerOrder, show: Callable[[Breakpoint | None], None]) -> None:
        self._order, self._show = order, show
        # A worker's threads and children can each be stopped. They are shown one at a time.
        self._stopped: dict[asyncio.StreamWriter, Breakpoint] = {}
        self._profilable: asyncio.StreamWriter | None = None
        self._profiles: list[ProfileOrder] = []
        self._profiles_sent = 0

    def obey(self, order: WorkerOrder) -> None:
        self._order = order
        for profile in order.profiles:
            self.ask_for(profile)
        self._pass_answer()

    def ask_for(self, profile: ProfileOrder) -> None:
        if profile not in self._profiles:
            self._profiles.append(profile)
            self._pass_profiles()

    def hear(self, message: Breakpoint | Profilable, sink: asyncio.StreamWriter) -> None:
        if isinstance(message, Profilable):
            self._profilable = sink
            self._pass_profiles()
            return
        # At random, so that no answer can reach another rank's prompt. JavaScript holds 53 bits.
        file, number = self._at_home(message.file), secrets.randbits(52)
        self._stopped[sink] = replace(message, file=file, number=number)
        self._show_first()
        self._pass_answer()

    def forget(self, sink: asyncio.StreamWriter) -> None:
        if self._stopped.pop(sink, None):
            self._show_first()

    def _pass_answer(self) -> None:
        answer = self._order.answer
        for sink, stop in self._stopped.items():
            if answer and stop.prompt and answer.number in (stop.number, ANY_PROMPT):
                sink.write(frames.pack(answer))
                self._stopped[sink] = replace(stop, prompt="", output="")
                self._show_first()

    def _pass_profiles(self) -> None:
        if self._profilable and not self._profilable.is_closing():
            self._profilable.writelines(map(frames.pack, self._profiles[self._profiles_sent :]))
            self._profiles_sent = len(self._profiles)

    def _show_first(self) -> None:
        self._show(next(iter(self._stopped.values()), None))

    def _at_home(self, file: str) -> str:
        program, path = self._order.program, PurePosixPath(file)
        is_inside = path.is_relative_to(program.folder)
        return str(program.home / path.relative_to(program.folder)) if is_inside else file
