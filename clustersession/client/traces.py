"""Merges the ranks' traces from torch.profiler into one file, and sums each of them up."""

import gzip
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from clustersession.model.debugging import Recording

Event = dict[str, Any]
Row = dict[str, Any]
COLUMNS = ("rank", "name", "device", "calls", "self_ms", "total_ms", "percent")
OUTSIDE = "(Python and waiting)"
_DEVICES = {
    **dict.fromkeys(("cpu_op", "user_annotation", "cuda_runtime", "cuda_driver"), "cpu"),
    **dict.fromkeys(("kernel", "gpu_memcpy", "gpu_memset"), "gpu"),
}


class MergedTrace:
    """Written a rank at a time, since a trace can take gigabytes in memory."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._origin = file, 0
        self._separator = ""
        # Processes and arrows are numbered anew, since each node has its own numbers.
        self._numbers = itertools.count(1)
        file.write('{"displayTimeUnit": "ms", "traceEvents": [')

    def add(self, rank: int, node: str, recording: Recording) -> list[Row]:
        """Returns the rank's rows of the table."""
        trace = json.loads(gzip.decompress(recording.trace).decode(errors="replace"), strict=False)
        self._origin = self._origin or recording.boundaries[0]
        steps = [(moment - self._origin) / 1000 for moment in recording.boundaries]
        shift = (trace.get("baseTimeNanoseconds", 0) - self._origin) / 1000
        events = []
        for event in trace["traceEvents"]:
            if event["ph"] in "Xsf" and event.get("cat") != "Trace":
                event["ts"] = round(event["ts"] + shift, 3)
                if steps[0] <= event["ts"] < steps[-1]:
                    events.append(event)
        rows = _summary(rank, events, steps)
        for event in self._relabelled(f"rank {rank} on {node}", events, steps):
            self._file.write(self._separator + json.dumps(event))
            self._separator = ",\n"
        return rows

    def close(self) -> None:
        self._file.write("]}\n")

    def _relabelled(self, name: str, events: list[Event], steps: list[float]) -> Iterator[Event]:
        process = next(self._numbers)
        threads: defaultdict[object, int] = defaultdict(self._numbers.__next__)
        arrows: defaultdict[object, int] = defaultdict(self._numbers.__next__)
        steps_thread, names = threads["steps"], {threads["steps"]: "steps"}
        yield _about("process_name", process, 0, name=name)
        yield _about("process_sort_index", process, 0, sort_index=process)
        for number, (start, end) in enumerate(itertools.pairwise(steps), start=1):
            span = {"ts": start, "dur": end - start, "pid": process, "tid": steps_thread}
            yield {"ph": "X", "cat": "step", "name": f"step {number}", **span}
        for event in events:
            thread = threads[event["pid"], event["tid"]]
            if event["ph"] == "X":
                is_gpu = event.get("cat", "").startswith(("kernel", "gpu_"))
                names[thread] = f"{'GPU stream' if is_gpu else 'thread'} {event['tid']}"
            elif "id" in event:
                event["id"] = arrows[event.get("cat"), event["id"]]
            yield {**event, "pid": process, "tid": thread}
        yield from (_about("thread_name", process, tid, name=text) for tid, text in names.items())


def _about(what: str, process: int, thread: int, **args: object) -> Event:
    return {"ph": "M", "name": what, "pid": process, "tid": thread, "args": args}


@dataclass
class _Total:
    calls: int = 0
    own: float = 0.0  # microseconds, without what it has called
    whole: float = 0.0


def _summary(rank: int, events: list[Event], steps: list[float]) -> list[Row]:
    threads: defaultdict[object, list[Event]] = defaultdict(list)
    for event in events:
        if event["ph"] == "X" and event.get("cat") in _DEVICES:
            threads[event["pid"], event["tid"]].append(event)
    totals: defaultdict[tuple[str, str], _Total] = defaultdict(_Total)
    for own in threads.values():
        _add_thread(own, totals)
    length, count = steps[-1] - steps[0], len(steps) - 1
    in_operators = _covered([e for own in threads.values() for e in own], steps[-1])
    totals[OUTSIDE, "cpu"] = _Total(count, length - in_operators, length - in_operators)
    rows = (
        (
            rank,
            name,
            device,
            each.calls,
            each.own / 1000,
            each.whole / 1000,
            100 * each.own / length,
        )
        for (name, device), each in sorted(totals.items(), key=lambda item: -item[1].own)
    )
    return [dict(zip(COLUMNS, row, strict=True)) for row in rows]


def _add_thread(events: list[Event], totals: defaultdict[tuple[str, str], _Total]) -> None:
    callers: list[tuple[float, _Total]] = []  # with the end of each
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        start, length = event["ts"], max(0.0, event["dur"])
        total = totals[event["name"], _DEVICES[event["cat"]]]
        while callers and callers[-1][0] <= start:
            callers.pop()
        if callers:
            callers[-1][1].own -= min(length, callers[-1][0] - start)
        total.calls, total.own, total.whole = (
            total.calls + 1,
            total.own + length,
            total.whole + length,
        )
        callers.append((start + length, total))


def _covered(events: list[Event], until: float) -> float:
    """For how long anything was recorded, on any thread or GPU."""
    covered, reached = 0.0, -float("inf")
    for start, end in sorted((e["ts"], min(until, e["ts"] + e["dur"])) for e in events):
        covered, reached = covered + max(0.0, end - max(start, reached)), max(reached, end)
    return covered
