"""An attempt's `{scratch}`: made by one process, found by all, and removed by the last to end.

It lies in a folder with a random name, so to find it is to share it. Beside it, each process
keeps a mark for as long as it lives.
"""

import asyncio
import glob
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

from clustersession.agent.worker import CannotStart
from clustersession.host.folders import make_folders
from clustersession.model.debug import log_and_ignore
from clustersession.model.specs import Program
from clustersession.runtimes.roles.messages import Scratch

_NAME = "scratch"
_PATIENCE_SECONDS = 5.0  # for a network file system to show it
_ADVICE = "Name a folder that all nodes share, with Roles(scratch=...) or --scratch"


async def make(wanted: Scratch, program: Program) -> str:
    # Where the job's folder is only a copy, a home is the likeliest to be shared.
    usual = "." if program.folder == program.home else "~"
    given = os.path.join(program.folder, os.path.expanduser(wanted.parent or usual))
    parent = os.path.normpath(given)
    try:
        return await asyncio.to_thread(_make, wanted, parent)
    except OSError as error:
        reason = f"{{scratch}} cannot be made in {parent} ({error.strerror})"
        raise CannotStart(f"{reason}. {_ADVICE}") from None


async def join(path: str, worker: int) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            await asyncio.to_thread(_mark(path, worker).touch)
            return
        except OSError:
            if time.monotonic() > deadline:
                parent = Path(path).parents[1]
                reason = f"it does not share {parent}, where {{scratch}} is, with the first node"
                raise CannotStart(f"{reason}. {_ADVICE}") from None
            await asyncio.sleep(0.1)


def leave(path: str, worker: int) -> None:
    with log_and_ignore(OSError):
        _mark(path, worker).unlink()
        if os.listdir(os.path.dirname(path)) in ([_NAME], []):
            removal = threading.Thread(target=shutil.rmtree, args=(os.path.dirname(path), True))
            removal.start()
            removal.join(0.5)  # a large one must not keep the agent from answering


def _make(wanted: Scratch, parent: str) -> str:
    # A node that was lost has left its marks, and so an earlier folder.
    for stale in glob.glob(glob.escape(os.path.join(parent, wanted.stale)) + "*"):
        shutil.rmtree(stale, ignore_errors=True)
    make_folders(Path(parent))
    path = os.path.join(tempfile.mkdtemp(prefix=wanted.name, dir=parent), _NAME)
    os.mkdir(path)
    return path


def _mark(path: str, worker: int) -> Path:
    return Path(path).with_name(f"used-by-{worker}")
