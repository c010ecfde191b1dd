"""What is not yet a failure: memory heading for its limit, idle GPUs, a loss that is no number."""

import math
from collections.abc import Sequence

from clustersession.model.records import Report
from clustersession.model.snapshot import RankView
from clustersession.model.vitals import Memory
from clustersession.model.words import length_in_words, ranks_in_words, who

_IDLE_PERCENT, _IDLE_SECONDS = 5.0, 120.0
_PRESSURE_SECONDS = 60.0  # without further word, it has passed


class Concerns:
    """The concerns about one attempt. Each keeps its sentence for as long as it lasts."""

    def __init__(self) -> None:
        self.current: dict[str, str] = {}  # by kind of event
        self._busy_at: dict[int, float] = {}
        self._pressed_at = 0.0
        self._not_finite: tuple[int, str] | None = None

    def reported(self, report: Report) -> None:
        for name, value in report.values.items():
            if math.isfinite(value):
                if self._not_finite == (report.rank, name):
                    self._not_finite = None
            elif "loss" in name.lower() and self._not_finite is None:
                self._not_finite = (report.rank, name)
                step = "" if report.step is None else f" at step {report.step}"
                self.current.setdefault(
                    "not_finite",
                    f"Rank {report.rank} reports a {name} of {value}{step}, which is not finite. "
                    "Lower the learning rate, clip the gradients, or look at that batch.",
                )

    def pressed(self, rank: int, role: str, node: str, memory: Memory, now: float) -> None:
        self._pressed_at = now
        self.current.setdefault(
            "memory_rising",
            f"{who(rank, role)} on {node} is heading for its memory limit ({memory}).",
        )

    def review(self, ranks: Sequence[RankView], now: float) -> None:
        if self._not_finite is None:
            self.current.pop("not_finite", None)
        if now - self._pressed_at > _PRESSURE_SECONDS:
            self.current.pop("memory_rising", None)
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
