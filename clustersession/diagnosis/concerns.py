"""What is not yet a failure: memory heading for its limit, idle GPUs, a loss that is no number."""

import math
import re
from collections.abc import Sequence

from clustersession.model.records import Report
from clustersession.model.snapshot import Diagnosis, RankView
from clustersession.model.vitals import Memory
from clustersession.model.words import length_in_words, ranks_in_words, who

_IDLE_PERCENT, _IDLE_SECONDS = 5.0, 120.0
_PRESSURE_SECONDS = 60.0  # without further word, it has passed
_WATCHED = re.compile(r"loss(?!_?scale)|grad", re.IGNORECASE)
_MEMORY_ADVICE = (
    "Look for what it keeps from each step, such as losses without .item(). "
    "`clustersession top` shows its memory."
)


class Concerns:
    """The concerns about one attempt. Each keeps its sentence for as long as it lasts."""

    def __init__(self) -> None:
        self.current: dict[str, str] = {}  # by kind of event
        self._busy_at: dict[int, float] = {}
        self._pressed_at = 0.0
        self._not_finite: tuple[int, str] | None = None
        self._first_step = math.inf  # at which a value was not finite
        self.memory: Diagnosis | None = None

    def reported(self, report: Report) -> None:
        for name, value in report.values.items():
            if math.isfinite(value):
                if self._not_finite == (report.rank, name):
                    self._not_finite = None
            elif _WATCHED.search(name):
                self._saw_not_finite(report, name, value)

    def _saw_not_finite(self, report: Report, name: str, value: float) -> None:
        """Reports come in batches, so the rank that had it first may be heard last."""
        at = math.inf if report.step is None else report.step
        if "not_finite" not in self.current or at < self._first_step:
            self._first_step, step = at, "" if report.step is None else f" at step {report.step}"
            self.current["not_finite"] = (
                f"Rank {report.rank} reports a {name} of {value}{step}, which is not finite. "
                "Lower the learning rate, clip the gradients, or look at that batch."
            )
        self._not_finite = self._not_finite or (report.rank, name)

    def pressed(self, rank: int, role: str, node: str, memory: Memory, now: float) -> None:
        self._pressed_at = now
        summary = f"{who(rank, role)} on {node} is heading for its memory limit ({memory})."
        self.current.setdefault("memory_rising", summary)
        self.memory = self.memory or Diagnosis(
            "memory_rising", rank, node, summary, advice=_MEMORY_ADVICE, certainty="likely"
        )

    def review(self, ranks: Sequence[RankView], now: float) -> None:
        if self._not_finite is None:
            self.current.pop("not_finite", None)
        if now - self._pressed_at > _PRESSURE_SECONDS:
            self.current.pop("memory_rising", None)
            self.memory = None
        for rank in ranks:
            percent = rank.load.gpu_percent
            if percent is None or percent >= _IDLE_PERCENT or rank.pid not in self._busy_at:
                self._busy_at[rank.pid] = now
        trainers = (rank for rank in ranks if rank.role != "driver")
        if idle := [r.rank for r in trainers if now - self._busy_at[r.pid] >= _IDLE_SECONDS]:
            self.current.setdefault(
                "gpu_idle",
                f"The GPU of {ranks_in_words(idle)} has been idle for "
                f"{length_in_words(_IDLE_SECONDS)}. Is the model on it, and is its data in time?",
            )
        else:
            self.current.pop("gpu_idle", None)
