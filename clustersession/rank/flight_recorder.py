"""Reads torch's flight recorder, which knows how far each process group has got on this rank.

A stack cannot show that. Under NCCL the call has long returned, and the rank spins wherever it next
needs the GPU.
"""

import json
import math
import pickle
import sys
from collections import defaultdict
from typing import Any

from clustersession.model.debug import log_and_ignore
from clustersession.model.frames import Collective, Frame, GroupProgress

# How many collectives are reported on each side of the first unfinished one. Where the ranks call
# different ones, some ranks can finish theirs and get a little further.
_CONTEXT = 8
_SHAPES_SHOWN = 3
_NCCL, _GLOO = "_dump_nccl_trace", "_dump_fr_trace"
# Where there is no torch, it lacks that backend, or its format has changed.
_UNREADABLE = (AttributeError, RuntimeError, ValueError, KeyError, TypeError)


class Trace:
    """The latest collectives. NCCL's are read by asking the GPU, which a broken one can block."""

    def __init__(self, with_nccl: bool = True) -> None:
        self._entries = {_NCCL: _entries(f"{_NCCL}_json") if with_nccl else []}
        self._entries[_GLOO] = _entries(f"{_GLOO}_json")

    def nccl_groups(self) -> tuple[GroupProgress, ...]:
        return self._groups(_NCCL)

    def groups(self) -> tuple[GroupProgress, ...]:
        return self._groups(_NCCL) or self._groups(_GLOO)

    def times_of_work(self) -> list[float]:
        entries = (entry for each in self._entries.values() for entry in each)
        return [entry.get("time_created_ns", 0) / 1e9 for entry in entries if _is_work(entry)]

    def _groups(self, backend: str) -> tuple[GroupProgress, ...]:
        with log_and_ignore(*_UNREADABLE):
            groups, begun = summarize({"entries": self._entries[backend]}), _counts() or {}
            # Until a new group has begun a collective, the entries under its name are an old one's.
            return tuple(group for group in groups if begun.get(group.name) != 0)
        return ()


def lines_of_work() -> set[Frame]:
    """The lines that have led to a collective."""
    entries = (entry for backend in (_NCCL, _GLOO) for entry in _entries(backend))
    frames = (frame for entry in entries if _is_work(entry) for frame in entry.get("frames", ()))
    return {Frame(frame["filename"], frame["line"], frame["name"]) for frame in frames}


def count() -> int | None:
    """How many collectives this rank has begun in the groups that it has now."""
    counts = _counts()
    return None if counts is None else sum(counts.values())


def _counts() -> dict[str, int] | None:
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    try:
        counts = {}
        for group, name in list(c10d._world.pg_names.items()):
            backends = {group._get_backend(kind) for kind in group._device_types}
            counts[name] = sum(each._get_sequence_number_for_group() for each in backends)
        return counts
    except Exception:  # there is no torch, or no group just now
        return None


def _entries(function: str) -> list[dict[str, Any]]:
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), function, None)
    load: Any = json.loads if function.endswith("json") else pickle.loads
    with log_and_ignore(*_UNREADABLE):
        return list(load(dump()).get("entries", ())) if dump else []
    return []


def _is_work(entry: dict[str, Any]) -> bool:
    """Clean-up after an error has barriers too."""
    return "barrier" not in entry.get("profiling_name", "")


def summarize(trace: dict[str, Any]) -> tuple[GroupProgress, ...]:
    by_group: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for entry in trace.get("entries", ()):
        if not entry["is_p2p"]:
            by_group[entry["pg_id"]].append(entry)
    # Names are used again after a regroup. The recorder's ids are not, so the highest is current.
    current = {each[0]["process_group"][0]: each for _, each in sorted(by_group.items())}
    return tuple(_progress(name, entries) for name, entries in current.items())


def _progress(name: str, entries: list[dict[str, Any]]) -> GroupProgress:
    unfinished = (
        i for i, e in enumerate(entries) if not e["retired"] and e["state"] != "completed"
    )
    first = next(unfinished, len(entries))
    enqueued = entries[-1]["collective_seq_id"]
    completed = entries[first]["collective_seq_id"] - 1 if first < len(entries) else enqueued
    nearby = entries[max(0, first - _CONTEXT) : first + _CONTEXT]
    return GroupProgress(name, enqueued, completed, tuple(map(_collective, nearby)))


def _collective(entry: dict[str, Any]) -> Collective:
    kind = entry["profiling_name"].partition(":")[2]
    tensors = zip(entry["input_dtypes"], entry["input_sizes"], strict=False)
    inputs = [f"{dtype.lower()}{shape}" for dtype, shape in tensors][:_SHAPES_SHOWN]
    elements = sum(map(math.prod, entry["input_sizes"]))
    return Collective(entry["collective_seq_id"], kind, ", ".join(inputs), elements)
