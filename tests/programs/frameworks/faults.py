"""Faults that strike a script at a named place, and the options that every script takes."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

OPTIONS = json.loads(sys.argv[1])
OUT = Path(OPTIONS["out"])


def wait_until_admitted():
    """A new rank holds back until an "admit" fault, so that the others train without it."""
    if "CLUSTERSESSION_JOINING" in os.environ and not OPTIONS.get("is_open"):
        while not (OUT / "admitted").exists():
            time.sleep(0.02)


def strike(place, step):
    """Each fault is (place, step, rank, what), and strikes once in the whole job."""
    from clustersession.elastic.supervision import supervisor

    if place == "step":
        time.sleep(OPTIONS.get("pause", 0))
    for number, (where, first_step, rank, what) in enumerate(OPTIONS.get("faults", ())):
        if where != place or step < first_step or rank != int(os.environ["RANK"]):
            continue
        with contextlib.suppress(FileExistsError):
            (OUT / f"struck-{number}").touch(exist_ok=False)
            if what in ("admit", "await"):
                await_regroup(supervisor(), what == "admit")
            else:
                (OUT / "admitted").unlink(missing_ok=True)
                if what == "everyone":
                    (OUT / "admitted").touch()
                    kill_the_others()
                os.kill(os.getpid(), getattr(signal, what, signal.SIGKILL))


def whole(weights):
    """Every rank calls it."""
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in weights.items()}


def await_regroup(supervisor, admits):
    if admits:
        (OUT / "admitted").touch()
    attempt = supervisor.status.attempt
    supervisor.wait(lambda: supervisor.loop_order.directive.dissolved >= attempt)


def kill_the_others():
    others = [int(path.suffix[1:]) for path in OUT.glob("pid.*")]
    others.remove(os.getpid())
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in others:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


OUT.mkdir(exist_ok=True)
(OUT / f"pid.{os.getpid()}").touch()
wait_until_admitted()
