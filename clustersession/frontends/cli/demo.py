"""`clustersession demo`: disturb a training run, and compare it with one that was left alone."""

import asyncio
import contextlib
import json
import secrets
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import click
from rich.console import Console

from clustersession.api import starting
from clustersession.api.session import AsyncSession
from clustersession.client.job import AsyncJob
from clustersession.client.tables import RowReader
from clustersession.frontends.cli import render
from clustersession.frontends.cli.common import blocking
from clustersession.frontends.cli.top import TopScreen
from clustersession.model.errors import ClusterError
from clustersession.protocol.requests import ReadTable
from clustersession.providers.local import Local

_SCRIPT = Path(__file__).parents[2] / "examples" / "digits.py"
_STEPS_BETWEEN = 120
_PATIENCE = 300
_TOLERANCE = 1e-9
_TOLD = ("kill", "scale", "restart", "attempt", "recovered", "node_lost", "job_succeeded")


@click.command()
@blocking
async def demo() -> None:
    """Train on three local nodes, kill one, scale up, restart another, and check the result."""
    console = Console(highlight=False, soft_wrap=True)
    console.print("Starting three nodes on this machine.")
    name = f"demo-{secrets.token_hex(2)}"
    with tempfile.TemporaryDirectory() as folder:
        async with await starting.start(
            Local(gpus=0), nodes=3, name=name, workdir=folder
        ) as session:
            async with _watching(session, console):
                job = await session.run(_SCRIPT, args=["--result", "disturbed.json"])
                await _disturb(session, job)
            disturbed = json.loads(Path(folder, "disturbed.json").read_text())
            await _print_timeline(session, console)
            console.print(f"\nRunning the same {disturbed['steps']} steps on one undisturbed rank.")
            arguments = ["--result", "calm.json", "--steps", disturbed["steps"]]
            await (await session.run(_SCRIPT, args=arguments, nodes=1)).wait(_PATIENCE)
            _compare(disturbed, json.loads(Path(folder, "calm.json").read_text()), console)


async def _disturb(session: AsyncSession, job: AsyncJob) -> None:
    async def train_on() -> None:
        await job.wait_for(step=((await job._view()).step or 0) + _STEPS_BETWEEN, timeout=_PATIENCE)

    await train_on()
    await session.kill("node-0")
    await train_on()
    await session.scale(3)
    await train_on()
    await session.restart("node-1")
    await train_on()
    await job.eval("loop.stop()")
    await job.wait(_PATIENCE)


@contextlib.asynccontextmanager
async def _watching(session: AsyncSession, console: Console) -> AsyncIterator[None]:
    screen = TopScreen(session._connection, Console(highlight=False))

    async def print_now_and_then() -> None:
        while True:
            await asyncio.sleep(6)
            console.print("", (await screen.draw())[1], soft_wrap=False)

    view = asyncio.create_task(screen.run() if console.is_terminal else print_now_and_then())
    try:
        yield
    finally:
        view.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await view


async def _print_timeline(session: AsyncSession, console: Console) -> None:
    events = await RowReader(session._connection, ReadTable("events")).read()
    told = [event for event in events if event["kind"] in _TOLD]
    console.print("\nTimeline", style="bold")
    console.print(*(render.event(event, since=told[0]["time"]) for event in told), sep="\n")


def _compare(disturbed: dict[str, Any], calm: dict[str, Any], console: Console) -> None:
    pairs = zip(disturbed["weights"], calm["weights"], strict=True)
    difference = max(abs(one - other) for one, other in pairs)
    console.print(
        f"\nHeld-out accuracy: {disturbed['accuracy']:.2%} disturbed, "
        f"{calm['accuracy']:.2%} undisturbed.\n"
        f"Largest difference in any of the {len(calm['weights']):,} weights: {difference:.1e}.",
        style="bold",
    )
    if not difference <= _TOLERANCE:
        raise ClusterError(f"The two runs should agree to {_TOLERANCE}, and do not.")
