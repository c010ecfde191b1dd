"""Lengths of time, as people write them."""

import math
import re
import sys
from datetime import timedelta

from clustersession.model.errors import BadInput

Duration = float | str | timedelta

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = re.compile(
    r"(\d+(?:\.\d+)?)\s*(days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s)\s*"
)
_LONGEST_TEXT = 100
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)")


def seconds(value: Duration, what: str) -> float:
    """Read a number of seconds, a timedelta, `1h30m` or `01:30:00`."""
    length = _read(value)
    if length is None or not math.isfinite(length) or length < 0:
        raise BadInput(f"{what} must be a length of time such as 90, '15m' or '2h', not {value!r}.")
    return length


def _read(value: object) -> float | None:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value) if abs(value) <= sys.float_info.max else None
    if not isinstance(value, str) or len(value) > _LONGEST_TEXT:
        return None
    text = value.strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if clock := _CLOCK.fullmatch(text):
        parts = zip(clock.groups("0"), _UNITS.values(), strict=True)
        return float(sum(int(number) * unit for number, unit in parts))
    if text and not _PART.sub("", text):
        return sum(float(number) * _UNITS[unit[0]] for number, unit in _PART.findall(text))
    return None
