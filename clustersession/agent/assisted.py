"""What the workers share that need more from their agent than a start."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from typing import Any

from clustersession.agent.worker import CannotStart, Worker
from clustersession.model.specs import Program

_ANSWER_SECONDS = 60.0


class AssistedWorker(Worker):
    def _in_background(
        self, cleanup: contextlib.ExitStack, work: Coroutine[Any, Any, None]
    ) -> None:
        task = asyncio.create_task(work)
        task.add_done_callback(self._give_up_if_crashed)
        cleanup.callback(task.cancel)

    def _give_up_if_crashed(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._give_up(f"its agent met {error!r}")

    def _give_up(self, reason: str) -> None:
        if self.root and not self.root.exit.done():
            self._update(refusal=reason)
            self.root.ask_to_end(signal.SIGKILL)

    def _environment(self) -> dict[str, str]:
        return {**os.environ, **self.order.program.env}

    async def _ask(self, argv: Sequence[str]) -> tuple[int, str]:
        """A short command's status and output. Only the tracker may reap the agent's children."""
        with open(f"{self._folder}/answer", "w+", errors="replace") as answer:
            root = self._context.tracker.spawn(
                argv,
                None,
                stdin=subprocess.DEVNULL,
                stdout=answer,
                stderr=answer,
                cwd=self.order.program.folder,
                env=self._environment(),
            )
            try:
                ended, _ = await asyncio.wait([root.exit], timeout=_ANSWER_SECONDS)
            finally:
                await self._context.tracker.end_tree(root, 0)
            if not ended:
                raise CannotStart(f"{argv[0]} did not answer within {_ANSWER_SECONDS:.0f} s")
            answer.seek(0)
            return root.exit.result(), answer.read().strip()


def as_plain_argv(program: Program) -> Program:
    """A script or a module under another Python, with none of our code in it."""
    if program.python is None or program.kind not in ("script", "module"):
        return program
    script = program.kind == "script"
    target = (program.locate(program.target),) if script else ("-m", program.target)
    return replace(program, kind="argv", target=program.python, args=(*target, *program.args))
