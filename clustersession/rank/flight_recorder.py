"""Reads torch's flight recorder, which knows how far each NCCL group has got on this rank.

A stack cannot show that: the call has long returned, and the rank spins wherever it next needs
the GPU.
"""

import json
import sys
from collections import defaultdict
from typing import Any

from clustersession.model.debug import log_and_ignore
from clustersession.model.stacks import Collective, GroupProgress

# How many collectives are reported on each side of the first unfinished one. Where the ranks call
# different ones, some ranks can finish theirs and get a little further.
_CONTEXT = 8
_SHAPES_SHOWN = 3


def read() -> tuple[GroupProgress, ...]:
    """Nothing where torch has no NCCL, or the recorder is turned off."""
    c10d: Any = sys.modules.get("torch._C._distributed_c10d")
    with log_and_ignore(AttributeError, RuntimeError, ValueError, KeyError, TypeError):
        return summarize(json.loads(c10d._dump_nccl_trace_json()))
    return ()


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
    return Collective(entry["collective_seq_id"], kind, ", ".join(inputs))
