"""Tells a job that has stopped from one that is slow, or only silent."""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from clustersession.diagnosis import stacks as merging
from clustersession.diagnosis.collectives import find_fault
from clustersession.model.snapshot import Diagnosis
from clustersession.model.stacks import Stack
from clustersession.model.words import length_in_words

LEAST_SECONDS = 15.0
_PAUSE_FACTOR = 3  # patience is this many times the longest pause that the job has recovered from
_SAMPLES = 3  # how often stacks are taken in one period of patience
_REMEMBERED, _REPEATS = 64, 3
_CLOCK = re.compile(r"\d+[-/]\d+[-/]\d+|\d+:\d\d(:\d\d)?([.,]\d+)?|\b\d{10}(\.\d+)?\b")
_FIGURE = re.compile(r"[\d.]+")
_WAITING = re.compile(
    r"\b(wait(ing|ed)?|still|pending|queued|cannot|polling|unavailable)\b|retry|trying|reconnect"
    r"|not (yet )?(ready|available|found)",
    re.IGNORECASE,
)
_WORK = re.compile(r"\b(step|epoch|iter\w*|batch|shard|sample|loss)\b\W*\d|\d%", re.IGNORECASE)


class HangWatch:
    """Watches one attempt. Progress is a new line, report, collective or place in a stack."""

    def __init__(self, now: float, timeout: float | None = None) -> None:
        self._timeout = timeout or math.inf
        self._since = self._looked_at = now
        self._has_begun = False
        self._pauses: deque[float] = deque(maxlen=_REMEMBERED)
        self._lines: defaultdict[int, deque[str]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._repeats: Counter[tuple[int, str]] = Counter()
        self._repeated = ""
        self._places: set[object] = set()
        self._counts: list[tuple[int | None, int]] | None = None
        self._blocked: set[int] = set()  # what these ranks print comes from another thread
        self._background: set[str] = set()

    def quiet_for(self, now: float) -> float:
        return now - self._since

    def reported(self, now: float) -> None:
        self._progress(now)
        self._looked_at, self._counts, self._places, self._blocked = now, None, set(), set()

    def heard(self, rank: int, lines: Sequence[str], now: float) -> None:
        """Take in the last few lines that one process printed in this second."""
        said = "\n".join(lines)
        is_waiting = _WAITING.search(said) and not _WORK.search(said)
        for line in lines:
            text = _CLOCK.sub("", line[:300])
            shape = _FIGURE.sub("", text)
            if rank in self._blocked:
                self._background.add(shape)
            if self._blocked and shape in self._background:
                continue
            if (key := shape if is_waiting else text) not in self._lines[rank]:
                self._lines[rank].append(key)
                self._progress(now)
                self._places = set()
                continue
            self._repeats[rank, key] += 1
            if self._repeats[rank, key] >= _REPEATS:
                self._repeated = line[:200].strip()

    def wants_stacks(self, now: float) -> bool:
        """Ask now and then even while lines come, since a timer thread may print them all."""
        period = min(self._patience, self._timeout, 180)
        is_quiet = self.quiet_for(now) >= period / _SAMPLES
        return now - self._looked_at >= (period / _SAMPLES if is_quiet else period)

    def saw(self, stacks: Sequence[Stack], busy: set[int], now: float) -> Diagnosis | None:
        """`busy` are the ranks that use a CPU or a GPU."""
        # A rank that waits in NCCL spins, so both its CPU and its GPU only look busy.
        busy = busy - {stack.rank for stack in stacks if stack.pending}
        counts = [
            (stack.collectives, sum(group.completed for group in stack.nccl_groups))
            for stack in sorted(stacks, key=lambda stack: stack.rank)
        ]
        places = {(stack.rank, stack.role, stack.own_frame) for stack in stacks}
        before, self._counts, self._looked_at = self._counts, counts, now
        if before not in (None, counts):
            self._progress(now)
            self._places, self._blocked, self._background = set(), set(), set()
        elif before is not None:
            self._blocked = {stack.rank for stack in stacks if stack.waits_in}
        if self._places and not places <= self._places:
            self._progress(now)
        self._places |= places
        quiet = self.quiet_for(now)
        if before is None or not stacks:
            return None
        if quiet >= min(self._timeout, self._patience * self._patience_factor(stacks, busy)):
            return self._diagnosis(stacks, busy, quiet)
        return None

    @property
    def _patience(self) -> float:
        return max(LEAST_SECONDS, _PAUSE_FACTOR * max(self._pauses, default=0))

    def _progress(self, now: float) -> None:
        if self._has_begun and (pause := now - self._since) > LEAST_SECONDS / 2:
            self._pauses.append(pause)
        self._since, self._has_begun, self._repeated = now, True, ""
        self._repeats.clear()

    def _patience_factor(self, stacks: Sequence[Stack], busy: set[int]) -> float:
        """How many periods of patience to wait before calling these stacks a hang."""
        odd = merging.find_outlier(stacks, busy)
        # A backward pass that uses the CPU is at work, unless a peer is seen not to be in one.
        waits = any(s.waits_in and (s.waits_in != "backward" or odd or not busy) for s in stacks)
        is_still = len(self._places) <= len(stacks)
        if waits and odd and odd.rank in busy and not odd.waits_in:
            return 4 if is_still else 8
        if waits or (self._repeated and not busy):
            return 1
        if odd and is_still and not odd.role and odd.rank not in busy:
            return 2  # they may wait in a call that Python does not show, as with MPI
        return math.inf if busy else 4

    def _diagnosis(self, stacks: Sequence[Stack], busy: set[int], quiet: float) -> Diagnosis:
        odd = merging.find_outlier(stacks, busy)
        summary = f"No progress for {length_in_words(quiet)}"
        if any(stack.frames for stack in stacks):
            summary += f": {merging.in_words(stacks)}"
        fault = find_fault(stacks)
        if fault:
            summary += f". In NCCL, {fault.description}"
        if self._repeated:
            summary += f". It only repeats {self._repeated!r}"
        if odd and odd.handling:
            summary += f", while it handles {odd.handling.rstrip('.')}"
            advice = "Keep collectives out of `finally` and `except`: the others never come there."
        elif fault and fault.is_mismatch:
            advice = "All ranks must call the same collectives, in the same order and sizes."
        elif all(stack.waits_in for stack in stacks):
            advice = "See that all ranks call the same collectives, and can reach each other."
        elif odd:
            advice = "See what that rank waits for. In a long evaluation, it is only being slow."
        else:
            advice = "See what the job waits for."
        if self._timeout == math.inf:
            advice += " Nothing is stopped, unless a job has a hang_timeout."
        rank, node = (odd.rank if odd.rank >= 0 else None, odd.node) if odd else (None, None)
        return Diagnosis("hang", rank, node, f"{summary}.", str(merging.merge(stacks)), advice)
