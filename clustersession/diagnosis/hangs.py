"""Tells a job that has stopped from one that is slow, or only silent."""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

from clustersession.diagnosis import launch, survived
from clustersession.diagnosis import stacks as merging
from clustersession.diagnosis.collectives import CollectiveFault, find_fault
from clustersession.model.evidence import ErrorRecord
from clustersession.model.snapshot import Certainty, Diagnosis
from clustersession.model.stacks import Stack
from clustersession.model.words import length_in_words, who

LEAST_SECONDS = 15.0
_PAUSE_FACTOR = 3  # patience is this many times the longest pause that the job has recovered from
_SAMPLES = 3  # how often stacks are taken in one period of patience
_WHILE_ONE_WORKS = 40  # periods of patience: ten minutes, when NCCL itself would give up
_READING_BYTES = 1 << 20  # between two looks
_REMEMBERED, _REPEATS = 64, 3
_LEFT_ALONE = "Nothing is stopped, unless a job has a hang_timeout."
_CLOCK = re.compile(r"\d+[-/]\d+[-/]\d+|\d+:\d\d(:\d\d)?([.,]\d+)?|\b\d{10}(\.\d+)?\b")
_FIGURE = re.compile(r"[\d.]+")
_WAITING = re.compile(
    r"\b(wait(ing|ed)?|still|pending|queued|cannot|polling|unavailable)\b|retry|trying|reconnect"
    r"|not (yet )?(ready|available|found)",
    re.IGNORECASE,
)
_WORK = re.compile(r"\b(step|epoch|iter\w*|batch|shard|sample|loss)\b\W*\d|\d%", re.IGNORECASE)


class HangWatch:
    """Watches one attempt. Progress is a new line, report, collective, place or much I/O."""

    def __init__(self, now: float, timeout: float | None = None) -> None:
        self._timeout = timeout or math.inf
        self._since = self._looked_at = now
        self._has_begun = self._has_trained = False
        self._moved: dict[int, int] = {}  # bytes, by rank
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
        self._has_trained = True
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
        moved, self._moved = self._moved, {s.rank: s.bytes_moved for s in stacks if not s.waits_in}
        reads = any(n - moved.get(rank, n) >= _READING_BYTES for rank, n in self._moved.items())
        if reads or (self._places and not places <= self._places):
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
        if waits and odd and odd.frames and not odd.waits_in:
            is_in_library = "-packages/" in odd.frames[-1].file
            if odd.rank in busy:
                return 4 if is_still and not is_in_library else _WHILE_ONE_WORKS
            error = survived.telling_error(odd.facts, (stack.facts for stack in stacks))
            is_starting = not self._has_trained and all((s.collectives or 0) <= 1 for s in stacks)
            is_loading = any("/torch/utils/data/" in frame.file for frame in odd.frames)
            is_broken = error is not None and survived.is_unattended(error)
            return 4 if (is_starting or is_loading) and not is_broken else 1
        if waits or (self._repeated and not busy):
            return 1
        has_peers = sum(not stack.has_finished for stack in stacks) > 1
        if odd and has_peers and is_still and not odd.role and odd.rank not in busy:
            return 2  # they may wait in a call that Python does not show
        return math.inf if busy else 4

    def _diagnosis(self, stacks: Sequence[Stack], busy: set[int], quiet: float) -> Diagnosis:
        hang = describe_hang(stacks, busy, quiet, self._repeated)
        if self._timeout < math.inf:
            return hang
        return replace(hang, advice=f"{hang.advice} {_LEFT_ALONE}")


def describe_hang(
    stacks: Sequence[Stack], busy: set[int], quiet: float, repeated: str = ""
) -> Diagnosis:
    odd, fault = merging.find_outlier(stacks, busy), find_fault(stacks)
    sentences = [f"No progress for {length_in_words(quiet)}"]
    if any(stack.frames for stack in stacks):
        sentences[0] += f": {merging.in_words(stacks)}"
    if odd and odd.handling:
        sentences[0] += f", while it handles {odd.handling.rstrip('.')}"
    if fault:
        backend = "NCCL" if any(stack.nccl_groups for stack in stacks) else "gloo"
        sentences.append(f"In {backend}, {fault.description}")
    if repeated:
        sentences.append(f"It only repeats {repeated!r}")
    evidence, advice = str(merging.merge(stacks)), _advice(stacks, odd, fault)
    is_proven = odd is not None and (odd.has_finished or bool(fault and fault.is_mismatch))
    if found := _survived_error(stacks, odd):
        odd, record = found
        sentences.append(f"{who(odd.rank, odd.role)} {survived.in_words(record)}")
        evidence, advice = (
            f"{survived.traceback_of(record)}\n{evidence}",
            survived.advice_for(record),
        )
    elif changed := _misconfigured(stacks):
        odd, advice = changed, launch.SETTINGS_ADVICE
        sentences.append(f"On rank {odd.rank} the script {' and '.join(odd.facts.changes)}")
    rank, node = (odd.rank if odd.rank >= 0 else None, odd.node) if odd else (None, None)
    certainty: Certainty = "certain" if is_proven else "likely" if odd else "unsure"
    return Diagnosis(
        "hang", rank, node, f"{'. '.join(sentences)}.", evidence, advice, None, certainty
    )


def _advice(stacks: Sequence[Stack], odd: Stack | None, fault: CollectiveFault | None) -> str:
    if odd and odd.handling:
        return "Keep collectives out of `finally` and `except`: the others never come there."
    if fault and fault.is_mismatch:
        return "All ranks must call the same collectives, in the same order and sizes."
    if odd and odd.has_finished:
        return "The others cannot go on without it. Cancel the job, and let no rank leave early."
    if all(stack.waits_in for stack in stacks):
        return "See that all call the same collectives. `clustersession doctor` tests the network."
    return "`clustersession stacks` shows whether it moves. It may only be slow."


def _survived_error(stacks: Sequence[Stack], odd: Stack | None) -> tuple[Stack, ErrorRecord] | None:
    """Of the rank that stands out. Where none does, of one that has lost a thread or a task."""
    if odd and odd.handling:
        return None
    for stack in [odd] if odd else stacks:
        record = survived.telling_error(stack.facts, (each.facts for each in stacks))
        if record and (odd or (survived.is_unattended(record) and not stack.waits_in)):
            return stack, record
    return None


def _misconfigured(stacks: Sequence[Stack]) -> Stack | None:
    """All are there and cannot find each other, so look at what the script told them."""
    if not all(stack.waits_in == "init_process_group" for stack in stacks):
        return None
    changed = [stack for stack in stacks if stack.facts.changes]
    return max(changed, key=lambda stack: len(stack.facts.changes), default=None)
