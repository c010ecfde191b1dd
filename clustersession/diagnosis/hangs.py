"""Tells a job that has stopped from one that is slow, or only silent."""

import re
from collections import deque
from collections.abc import Sequence

from clustersession.diagnosis import stacks as merging
from clustersession.model.snapshot import Diagnosis
from clustersession.model.stacks import Stack
from clustersession.model.words import length_in_words

LEAST_SECONDS = 15.0
_PACES = 5  # times the longest pause that the job has got over
_LOOKS = 3  # in one period of patience
_IDLE_FACTOR, _BUSY_FACTOR = 4, 8  # where no rank is seen to wait; where the awaited one computes
_REMEMBERED = 64
_CLOCK = re.compile(r"\d+[-/]\d+[-/]\d+|\d+:\d\d(:\d\d)?([.,]\d+)?|\b\d{10}(\.\d+)?\b")
_WAITING = re.compile(
    r"\bwait|retry|trying|\bstill\b|not (yet )?(ready|available)|unavailable|reconnect|polling",
    re.IGNORECASE,
)
_WORK = re.compile(r"\b(step|epoch|iter\w*|batch|loss)\b\W*\d", re.IGNORECASE)


class HangWatch:
    """Of one attempt. A new line, a report, a collective or a new place in a stack is progress."""

    def __init__(self, now: float, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._since = self._looked_at = now
        self._pauses: deque[float] = deque(maxlen=_REMEMBERED)
        self._lines: deque[str] = deque(maxlen=_REMEMBERED)
        self._places: set[object] = set()
        self._counts: list[int | None] = []
        self._looks, self._repeated = 0, ""

    def quiet_for(self, now: float) -> float:
        return now - self._since

    def progressed(self, now: float) -> None:
        if (pause := now - self._since) > 1:
            self._pauses.append(pause)
        self._since = self._looked_at = now
        self._places, self._looks, self._repeated = set(), 0, ""

    def heard(self, line: str, now: float) -> None:
        text = _CLOCK.sub("", line[:300])
        if _WAITING.search(text) and not _WORK.search(text):
            text = re.sub(r"[\d.]+", "", text)
        if text in self._lines:
            self._repeated = line[:200].strip()
        else:
            self._lines.append(text)
            self.progressed(now)

    def wants_stacks(self, now: float) -> bool:
        return now - self._looked_at >= min(self._patience, self._timeout or 1e9, 180) / _LOOKS

    def saw(self, stacks: Sequence[Stack], busy: set[int], now: float) -> Diagnosis | None:
        """`busy` are the ranks that use a CPU or a GPU."""
        counts = [stack.collectives for stack in sorted(stacks, key=lambda stack: stack.rank)]
        places = {(stack.rank, stack.role, stack.own_frame) for stack in stacks}
        if self._looks and counts != self._counts:
            self.progressed(now)
        moved = bool(self._looks) and not places <= self._places
        self._places |= places
        self._counts, self._looks, self._looked_at = counts, self._looks + 1, now
        quiet = self.quiet_for(now)
        if self._looks < 2 or not stacks:
            return None
        overdue = self._timeout is not None and quiet >= self._timeout
        if overdue or (not moved and quiet >= self._patience * self._doubt(stacks, busy)):
            return self._diagnosis(stacks, quiet)
        return None

    @property
    def _patience(self) -> float:
        return max(LEAST_SECONDS, _PACES * max(self._pauses, default=0))

    def _doubt(self, stacks: Sequence[Stack], busy: set[int]) -> float:
        """How many periods of patience such a picture gets."""
        odd = merging.odd_one(stacks)
        # A backward pass that uses the CPU is at work, unless a peer is seen not to be in one.
        waits = any(s.waits_in and (s.waits_in != "backward" or odd or not busy) for s in stacks)
        is_still = len(self._places) <= len(stacks)
        if waits:
            return _BUSY_FACTOR if odd and odd.rank in busy and not is_still else 1
        if self._repeated and not busy:
            return 1
        if odd and is_still and not odd.role and odd.rank not in busy:
            return 2  # they may wait in a call that Python does not show, as with MPI
        return float("inf") if busy else _IDLE_FACTOR

    def _diagnosis(self, stacks: Sequence[Stack], quiet: float) -> Diagnosis:
        odd = merging.odd_one(stacks)
        summary = f"No progress for {length_in_words(quiet)}"
        if any(stack.frames for stack in stacks):
            summary += f": {merging.in_words(stacks)}"
        if self._repeated:
            summary += f". It only repeats {self._repeated!r}"
        if all(stack.waits_in for stack in stacks):
            advice = "See that all ranks call the same collectives, and can reach each other."
        elif odd:
            advice = "See what that rank waits for. In a long evaluation, it is only being slow."
        else:
            advice = "See what the job waits for."
        if self._timeout is None:
            advice += " Nothing is stopped, unless a job has a hang_timeout."
        rank, node = (odd.rank if odd.rank >= 0 else None, odd.node) if odd else (None, None)
        return Diagnosis("hang", rank, node, f"{summary}.", str(merging.merge(stacks)), advice)
