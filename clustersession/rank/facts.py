"""Gathers what this rank knows about itself: when it is asked, and when its script ends."""

import atexit
import functools
import os
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Iterable
from dataclasses import replace
from types import FrameType, ModuleType
from typing import NoReturn

from clustersession.model.debug import log_and_ignore
from clustersession.model.evidence import ErrorRecord, RankFacts, Software
from clustersession.model.frames import listed
from clustersession.model.specs import Source
from clustersession.protocol import rank
from clustersession.rank import channel, exceptions, flight_recorder, settings, training_watch
from clustersession.rank.flight_recorder import Trace
from clustersession.rank.giving_up import gave_up

_MOST_ERRORS, _MOST_PACKAGES, _MOST_SOURCES = 6, 40, 100
_JUST_NOW_SECONDS = 2.0
_sources: list[tuple[str, bytes]] = []


def install() -> None:
    settings.remember()
    exceptions.install()
    training_watch.install()
    _watch_hard_exit()


def remember_sources(sources: Iterable[Source], folder: str) -> None:
    _sources[:] = [(s.path.removeprefix(f"{folder}/"), s.text) for s in sources][-_MOST_SOURCES:]


def gather(
    trace: Trace, frames: Iterable[FrameType] = (), ending: ErrorRecord | None = None
) -> RankFacts:
    """`frames` are those of the main thread, or of the exception that has ended it."""
    watch = training_watch.WATCH
    exceptions.look_for_dead_children()
    times = [*trace.times_of_work(), *filter(None, (watch.began_at, watch.worked_at))]
    began, worked = min(times, default=0.0), max(times, default=0.0)
    records = [each.record() for each in exceptions.handled()] + ([ending] if ending else [])
    # An exception that is raised again has been seen on its way, with the same innermost frame.
    distinct = {(r.error.type, r.error.message, r.error.frames[-1:]): r for r in records}
    errors = [
        replace(r, when="last" if r.time > worked else "during" if r.time > began else "before")
        for r in sorted(distinct.values(), key=lambda record: record.time)
    ]
    while len(errors) > _MOST_ERRORS:
        errors.remove(next((each for each in errors if each.fate == "handled"), errors[0]))
    software = _software(with_sources=ending is not None or settings.given("RANK") in (None, "0"))
    changes = settings.changes(frames)
    return RankFacts(tuple(errors), False, trace.groups(), changes, software, time.time())


def of_uncaught(error: BaseException) -> RankFacts | None:
    with log_and_ignore(Exception):  # its traceback is told all the same
        training_watch.WATCH.finish()
        ending = ErrorRecord(exceptions.chain_of(error), "uncaught", "MainThread", time.time())
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        return gather(Trace(with_nccl=False), frames, ending)
    return None


def tell_at_exit(handling: BaseException | None, has_result: bool = False) -> None:
    """Once the script's other threads have ended too, and before any clean-up that can block."""
    atexit.register(_tell_ending, os.getpid(), _exit_record(handling), has_result)


def _exit_record(handling: BaseException | None) -> ErrorRecord | None:
    """Of the exception whose handler exits. A library's handler, such as click's, says little."""
    with log_and_ignore(Exception):
        if isinstance(handling, Exception):
            chain, thread = exceptions.chain_of(handling), threading.current_thread().name
            if chain[-1].frames[0].is_users:
                return ErrorRecord(chain, "exited", thread, exceptions.caught_at(handling))
    return None


def _tell_ending(pid: int, ending: ErrorRecord | None, has_result: bool = False) -> None:
    if os.getpid() != pid:
        return
    with log_and_ignore(Exception):
        training_watch.WATCH.finish()
        facts = replace(gather(Trace(), ending=ending), finished=True)
        if not has_result and (last := _reason_for_giving_up(facts)):
            errors = (replace(e, fate="gave_up") if e is last else e for e in facts.errors)
            lines = ["Traceback (most recent call last):", *listed(last.error.frames)]
            text = "\n".join([*lines, f"{last.error}\n"])
            channel.tell(rank.Raised(text, replace(facts, errors=tuple(errors))))
        else:
            channel.tell(rank.ScriptEnded(facts))


def _reason_for_giving_up(facts: RankFacts) -> ErrorRecord | None:
    """Clean-up can meet more errors after the one that broke off the work."""
    handlers = {each.chain[-1].frames: each.handler for each in exceptions.handled()}
    lines_of_work = functools.cache(flight_recorder.lines_of_work)
    for record in facts.errors:
        is_main = record.thread == "MainThread" and record.fate in ("handled", "exited")
        if is_main and record.when == "last":
            work = training_watch.WATCH.lines or lines_of_work()
            with log_and_ignore(SyntaxError, ValueError):  # such as a notebook's source
                if gave_up(record.error, handlers.get(record.error.frames, ()), work):
                    return record
    return None


def _watch_hard_exit() -> None:
    """A handler may end with `os._exit`, which runs nothing else."""
    pid, hard_exit = os.getpid(), os._exit

    @functools.wraps(hard_exit)
    def tell_and_exit(status: int) -> NoReturn:
        try:
            recent = exceptions.handled()[-1:] if os.getpid() == pid else []
            is_users = exceptions.frames_above(sys._getframe(1))[-1].is_users
            if is_users and recent and time.time() - recent[0].time < _JUST_NOW_SECONDS:
                _tell_ending(pid, _exit_record(sys.exc_info()[1]))
        finally:
            hard_exit(status)

    tell_and_exit.__module__ = "os"  # where pickle looks for it
    os._exit = tell_and_exit


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def _software(with_sources: bool) -> Software:
    packages = []
    for name in sorted(name for name in sys.modules.copy() if "." not in name):
        # Not by attribute, which would load a lazy module.
        module = sys.modules.get(name)
        names = object.__getattribute__(module, "__dict__") if _is_module(module) else {}
        version = names.get("__version__")
        if isinstance(version, str) and "-packages/" in str(names.get("__file__")):
            packages.append((name, "".join(version)))
    sources = _sources if with_sources else ()
    return Software(
        f"{sys.version.split()[0]} ({sys.executable})",
        tuple(packages[-_MOST_PACKAGES:]),
        tuple((name, zlib.crc32(text)) for name, text in sources),
    )
