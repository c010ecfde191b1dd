"""Rich output from a rank, such as a plot or a table."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Shown:
    """What a rank displays, or a notice of ours. In the log it is a line of JSON."""

    action: Literal["display", "update", "clear", "notice"]
    data: dict[str, Any] = field(default_factory=dict)  # by MIME type
    metadata: dict[str, Any] = field(default_factory=dict)
    id: str | None = None  # the name by which an update finds this display
