"""What is wrong with a node, by itself or beside the others."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from clustersession.model.checkup import NodeEnvironment, NodeReport
from clustersession.model.sizes import MIB, size_in_words
from clustersession.model.versions import OLDEST, is_too_old
from clustersession.model.words import counted

_CLOCK_SECONDS = 2.0
_LEAST_SHARED_MEMORY = 256 * MIB
_LEAST_LOCKED_MEMORY = 1024 * MIB
_LOGOUT = {
    "KillUserProcesses": "ends its ranks",
    "RemoveIPC": "empties its shared memory",
}


def with_problems(reports: Sequence[NodeReport]) -> tuple[NodeReport, ...]:
    packages = sorted({name for r in reports if r.environment for name in r.environment.packages})
    traits = {r.node: _traits(r, r.environment, packages) for r in reports if r.environment}
    usual = [Counter(column).most_common(1)[0] for column in zip(*traits.values(), strict=True)]
    checked = []
    for report in reports:
        odd = [
            f"has {own}, and {counted(count, 'other node')} {most}."
            for own, (most, count) in zip(traits.get(report.node, ()), usual, strict=False)
            if own != most and own != "no torch"  # `_faults` reports that
        ]
        problems = (f"{report.node} ({report.host}) {it}" for it in (*_faults(report), *odd))
        checked.append(replace(report, problems=tuple(problems)))
    return tuple(checked)


def _traits(report: NodeReport, seen: NodeEnvironment, packages: list[str]) -> list[str]:
    def limit(value: int | None, words: str) -> str:
        return "no limit" if value is None else f"a limit of {words}"

    return [
        f"Python {seen.python.rpartition('.')[0]}",
        *(f"{p} {seen.packages[p]}" if p in seen.packages else f"no {p}" for p in packages),
        counted(report.cpus, "CPU"),
        counted(report.gpus, "GPU"),
        f"about {size_in_words(_roughly(seen.shared_memory))} of shared memory",
        f"{limit(seen.open_files, str(seen.open_files))} on open files",
        f"{limit(seen.locked_memory, size_in_words(seen.locked_memory or 0))} on locked memory",
    ]


def _roughly(size: int) -> int:
    """Round to a power of two, since equal machines differ a little in their memory."""
    return 1 << round(math.log2(size)) if size else 0


def _faults(report: NodeReport) -> Iterator[str]:
    seen = report.environment
    if report.unreachable:
        yield f"cannot reach {', '.join(report.unreachable)} over TCP."
    if seen is None:
        yield f"could not be examined: {report.failure}."
        return
    if "torch" not in seen.packages:
        yield (
            f"has no `torch` in {seen.interpreter}. "
            "Pass `python=` or `setup=` to choose another environment."
        )
    elif is_too_old("torch", seen.packages["torch"]):
        yield (
            f"has torch {seen.packages['torch']} in {seen.interpreter}, and cells and the elastic "
            f"loop need {OLDEST['torch']} or newer."
        )
    if 0 < seen.shared_memory < _LEAST_SHARED_MEMORY:
        size = size_in_words(seen.shared_memory)
        yield f"has only {size} in /dev/shm, which DataLoader workers and NCCL soon fill."
    locked = _LEAST_LOCKED_MEMORY if seen.locked_memory is None else seen.locked_memory
    has_rdma = seen.has_rdma or report.interface.startswith("ib")
    if report.gpus and has_rdma and locked < _LEAST_LOCKED_MEMORY:
        yield (
            f"may lock only {size_in_words(locked)} of memory, too little for InfiniBand or EFA. "
            "Ask its administrator to raise the hard limit, which `ulimit -Hl` shows."
        )
    if abs(seen.clock) > _CLOCK_SECONDS:
        way = "ahead" if seen.clock > 0 else "behind"
        yield f"has a clock that is {abs(seen.clock):.0f} s {way}, and so will its logs' times be."
    for setting in seen.logout:
        yield (
            f"has {setting}=yes, so logind {_LOGOUT[setting]} if its link drops. "
            "`loginctl enable-linger` there prevents that."
        )
