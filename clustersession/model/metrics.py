"""What is measured of each rank, declared once.

A field of `Load` is a column of the history, `ranks()` and `metrics()`. With `metric` as its
metadata it is also a column of `status` and `top`, and a chart in the report and the dashboard.
"""

import typing
from dataclasses import dataclass, field, fields
from typing import Any, Literal

Unit = Literal["percent", "bytes", "seconds", "count"]


@dataclass(frozen=True)
class Metric:
    name: str
    title: str
    unit: Unit
    always_shown: bool = False  # Otherwise a table has it only while some rank has a value.
    noise: float = 0.0  # A smaller difference from the other ranks makes no outlier in a chart.
    sampled: bool = True  # It is taken every second, so a missing value breaks a chart's line.
    scope: str | None = None  # the field that says whether a value is the rank's or the device's


def metric(title: str, unit: Unit, **more: Any) -> dict[str, Any]:
    """The metadata of a field of `Load`. The keywords are those of `Metric`."""
    return {"title": title, "unit": unit, **more}


@dataclass(frozen=True)
class Load:
    """One sample of a rank's whole process tree. None is unknown, never zero.

    The names are stored. A new field needs no migration, since older samples read as None.
    """

    cpu_percent: float | None = field(
        default=None, metadata=metric("CPU", "percent", always_shown=True, noise=10.0)
    )
    rss_bytes: int | None = field(
        default=None, metadata=metric("Memory", "bytes", always_shown=True)
    )
    gpu_percent: float | None = field(default=None, metadata=metric("GPU", "percent", noise=10.0))
    gpu_memory_bytes: int | None = field(
        default=None, metadata=metric("GPU memory", "bytes", scope="gpu_memory_scope")
    )
    gpu_memory_scope: Literal["rank", "device"] | None = None


def _column_type(annotation: object) -> type:
    return next((kind for kind in (int, float) if kind in typing.get_args(annotation)), str)


LOAD_COLUMNS = {each.name: _column_type(each.type) for each in fields(Load)}
LOAD_METRICS = tuple(Metric(each.name, **each.metadata) for each in fields(Load) if each.metadata)
STEP_TIME = Metric("step_seconds", "Step time", "seconds", sampled=False)
