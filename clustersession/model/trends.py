"""What the ranks report and use, summed up so that charts cost the same at any size and length."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

LINES = 8  # up to this many ranks, each is kept
_OUTLIERS = 3
REPORTED = "reported:"  # before the name of a value of the user's


@dataclass(frozen=True)
class Spread:
    """How the ranks differ."""

    count: int
    low: float  # the 10th percentile
    median: float
    high: float  # the 90th
    ranks: dict[int, float]  # all of a few, and the outliers of many


@dataclass(frozen=True)
class Point:
    """One reading of a value on all ranks, or several readings in a row.

    The figures are of the finite values, and None where there was none.
    """

    time: float  # of the last reading, and so is the step
    step: int | None
    readings: int
    mean: float | None
    least: float | None
    most: float | None
    not_finite: bool  # in some reading, on some rank
    spread: Spread | None


@dataclass(frozen=True)
class Curve:
    """One value of one job. Its last point is always the latest reading in the window."""

    job: int
    name: str
    points: tuple[Point, ...]
    level: int = 0  # how coarse it is
    settled: int = 0  # At this level, so many of the first points will never change.
    kept: int = 0  # So many of the first points are left out, since the reader has them.


def point_of(
    time: float, step: int | None, by_rank: Mapping[int, float], least_distance: float = 0.0
) -> Point:
    finite = {rank: value for rank, value in by_rank.items() if math.isfinite(value)}
    if not finite:
        return Point(time, step, 1, None, None, None, True, None)
    values, spread = list(finite.values()), spread_of(finite, least_distance)
    not_finite = len(finite) < len(by_rank)
    return Point(time, step, 1, _mean(values), min(values), max(values), not_finite, spread)


def merged(points: Sequence[Point]) -> Point:
    """Points of equally many readings, as one that keeps their extremes."""
    means = [point.mean for point in points if point.mean is not None]
    spreads = [point.spread for point in points if point.spread]
    return Point(
        points[-1].time,
        points[-1].step,
        sum(point.readings for point in points),
        _mean(means) if means else None,
        min((point.least for point in points if point.least is not None), default=None),
        max((point.most for point in points if point.most is not None), default=None),
        any(point.not_finite for point in points),
        _mean_spread(spreads) if spreads else None,
    )


def spread_of(by_rank: Mapping[int, float], least_distance: float = 0.0) -> Spread:
    values = sorted(by_rank.values())
    median, tenth = values[len(values) // 2], len(values) // 10
    kept = list(by_rank)
    if len(values) > LINES:
        distances = {rank: abs(value - median) for rank, value in by_rank.items()}
        usual = max(6 * statistics.median(distances.values()), abs(median) / 10, least_distance)
        far = (rank for rank, distance in distances.items() if distance > usual)
        kept = sorted(far, key=distances.__getitem__)[-_OUTLIERS:]
    ranks = {rank: _short(by_rank[rank]) for rank in kept}
    low, high = _short(values[tenth]), _short(values[-1 - tenth])
    return Spread(len(values), low, _short(median), high, ranks)


def _mean_spread(spreads: Sequence[Spread]) -> Spread:
    seen = Counter(rank for spread in spreads for rank in spread.ranks)
    count = max(spread.count for spread in spreads)
    if count > LINES:
        kept = [rank for rank, times in seen.most_common(_OUTLIERS) if 2 * times >= len(spreads)]
    else:
        kept = list(seen)[:LINES]
    return Spread(
        count,
        _mean([spread.low for spread in spreads]),
        _mean([spread.median for spread in spreads]),
        _mean([spread.high for spread in spreads]),
        {rank: _mean([s.ranks[rank] for s in spreads if rank in s.ranks]) for rank in kept},
    )


def _mean(values: Sequence[float]) -> float:
    """Divided first, since the sum of a diverging loss can overflow."""
    return _short(sum(value / len(values) for value in values))


def _short(value: float) -> float:
    rounded = float(f"{value:.7g}")
    return rounded if math.isfinite(rounded) else math.copysign(1e308, value)
