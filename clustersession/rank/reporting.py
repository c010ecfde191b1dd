"""`report`: numbers from a rank, for the charts and the history."""

import json
import os
import time
from collections.abc import Mapping
from typing import SupportsFloat, SupportsIndex

from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import BadInput
from clustersession.model.status import Split
from clustersession.protocol import rank


class Reporter:
    def __init__(self, folder: str) -> None:
        # Not blocking while it opens, in case the agent has gone.
        self._pipe = os.open(f"{folder}/{rank.REPORTS}", os.O_WRONLY | os.O_NONBLOCK)
        os.set_blocking(self._pipe, True)
        self.step: int | None = None
        self.counts_steps = False  # whether the script has given `report` a step
        self.split: Split | None = None  # to go with the next report
        self.attempt = int(os.environ["CLUSTERSESSION_ATTEMPT"])
        self.rank = int(os.environ.get("RANK", "0"))
        self.world_size = int(os.environ.get("WORLD_SIZE", "1"))

    def close(self) -> None:
        os.close(self._pipe)

    def send(self, step: int | None, values: dict[str, float]) -> None:
        self.step = self.step if step is None else step
        row = {
            "time": time.time(),
            "attempt": self.attempt,
            "step": self.step,
            "rank": self.rank,
            "world_size": self.world_size,
            "values": values,
            "split": self.split and vars(self.split),
        }
        self.split = None
        line = json.dumps(row).encode() + b"\n"
        if len(line) > rank.MOST_REPORT_BYTES:
            raise BadInput(
                f"A report can take 1 MiB, and this one's {len(values):,} names and values take "
                f"{len(line):,} bytes. Report fewer, or in several calls."
            )
        with log_and_ignore(BrokenPipeError):
            os.write(self._pipe, line)


_reporters: dict[str, Reporter] = {}


def reporter() -> Reporter | None:
    folder = os.environ.get(rank.FOLDER_VARIABLE)
    if folder and folder not in _reporters:
        with log_and_ignore(OSError):
            _reporters[folder] = Reporter(folder)
    return _reporters.get(folder or "")


def close_reporter() -> None:
    if closed := _reporters.pop(os.environ.get(rank.FOLDER_VARIABLE, ""), None):
        closed.close()


def report(step: SupportsIndex | None = None, **values: SupportsFloat) -> None:
    """Record numbers from inside a rank. Outside a session this does nothing.

    Args:
        step: The step that they belong to. By default it is the last that this process reported.
        **values: Each name and its number. `total_steps` gives the panel the job's length.
    """
    if to := reporter():
        to.counts_steps |= step is not None
        to.send(None if step is None else _step(step), numbers(values))


def numbers(values: Mapping[str, SupportsFloat]) -> dict[str, float]:
    converted = {}
    for name, value in values.items():
        try:
            converted[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise BadInput(f"report() takes single numbers, but {name} is {value!r:.80}.") from None
    return converted


def _step(step: SupportsIndex) -> int:
    with log_and_ignore(TypeError, ValueError, OverflowError):
        if abs(whole := int(step)) < 2**63:
            return whole
    raise BadInput(f"report() takes a whole number as its step, not {step!r:.80}.")
