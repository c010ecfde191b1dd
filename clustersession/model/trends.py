"""The ranks' load and reports, summed up each second, so that charts cost the same at any size."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

LINES = 8  # up to this many ranks, each is kept
_OUTLIERS = 3
REPORTED = "reported:"  # before the name of a value of the user's


@dataclass(frozen=True)
class Spread:
    count: int
    low: float  # the 10th percentile
    median: float
    high: float  # the 90th
    ranks: dict[int, float]  # all of a few, and the outliers of many


@dataclass(frozen=True)
class Point:
    time: float
    job: int
    step: int | None
    spreads: dict[str, Spread]
    not_finite: tuple[str, ...] = ()  # on some rank


def spread_of(by_rank: Mapping[int, float], least_distance: float = 0.0) -> Spread:
    values = sorted(by_rank.values())
    median, tenth = statistics.median(values), len(values) // 10
    kept = list(by_rank)
    if len(values) > LINES:
        distances = {rank: abs(value - median) for rank, value in by_rank.items()}
        usual = max(6 * statistics.median(distances.values()), abs(median) / 10, least_distance)
        far = (rank for rank, distance in distances.items() if distance > usual)
        kept = sorted(far, key=distances.__getitem__)[-_OUTLIERS:]
    ranks = {rank: _short(by_rank[rank]) for rank in kept}
    low, high = _short(values[tenth]), _short(values[-1 - tenth])
    return Spread(len(values), low, _short(median), high, ranks)


def _short(value: float) -> float:
    return float(f"{value:.4g}")
