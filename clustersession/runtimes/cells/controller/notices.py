"""What we tell the person among a cell's output."""

import os
from collections.abc import Iterator, Sequence

from clustersession.model.snapshot import ROUTINE, TimelineEvent
from clustersession.model.words import counted, ranks_in_words

OUT_OF_STEP = (
    "The ranks' collectives, sends and receives did not match, or one ended its process group. "
    "The next cell gets a new one."
)
NOT_RUN = "So the present cell was not run; later ones will be."
RUNNING = "`attach` follows it, and `cancel` interrupts it."
STUCK = "It has ignored an interrupt. Interrupt again, or restart that node and lose its variables."


def about_change(before: Sequence[int], now: Sequence[int]) -> Iterator[str]:
    if len(before) != len(now):
        yield f"Cells now run on {counted(len(now), 'rank')}, where they ran on {len(before)}."
    if moved := [w for rank, w in enumerate(now) if w in before and before.index(w) != rank]:
        old, present = ([*map(order.index, moved)] for order in (before, now))
        yield (
            f"What was {ranks_in_words(old)} is now {ranks_in_words(present)}. Whatever was made "
            "from `rank`, such as a shard or a sampler, is out of date."
        )
    if new := [rank for rank, worker in enumerate(now) if worker not in before]:
        yield (
            f"New: {ranks_in_words(new)}. A new rank has replayed the pushes and --setup cells, "
            "and none of the other cells before it came."
        )


def about_job(events: Sequence[TimelineEvent], job: int) -> Iterator[str]:
    for event in events:
        ending = event.kind in ("job_succeeded", "job_cancelled", "cell_worker_lost", "eval")
        if event.job in (job, None) and event.kind not in ROUTINE and not ending:
            yield event.message


def about_edits(paths: Sequence[str]) -> str:
    return f"Every rank loads the edited {', '.join(map(os.path.basename, paths))}."
