"""Shares the session's nodes out among its jobs, and lets queued jobs in, strictly in order.

A job's share is a number of the wanted nodes, whether or not they are ready. It stays the job's
while a lost node is replaced, so that no other job gains or loses by that.
"""

import itertools
import sys
from collections.abc import Callable, Iterator

from clustersession.model.words import counted
from clustersession.scheduler import elastic_failures
from clustersession.scheduler.policy import policy_of
from clustersession.scheduler.state import JobRecord, State


def share_out(state: State, is_scaling: bool) -> None:
    room = state.wanted - state.unreplaced
    has_grown, state.shared_out = room > state.shared_out, room
    _shrink(state, room, is_scaling)
    _grow(state, has_grown)
    _admit(state)
    _assign_nodes(state)


def queue_with_reasons(state: State) -> Iterator[tuple[JobRecord, str]]:
    """The jobs of the queue in order, and what each waits for."""
    queue = state.queued_jobs
    if queue:
        yield queue[0], _obstacle(state, queue[0])
    for ahead, job in itertools.pairwise(queue):
        yield job, f"Job {ahead.id} is ahead of it in the queue."


def _obstacle(state: State, job: JobRecord) -> str:
    if not (running := state.running_jobs):
        return ""
    if _takes_all(job) or _takes_all(running[0]):
        return f"Job {running[-1].id} runs first."
    free = _spare(state)
    are_free = f"{free or 'none'} {'are' if free > 1 else 'is'} free"
    return f"It needs {counted(job.fewest_nodes, 'node')}, and {are_free}."


def _takes_all(job: JobRecord) -> bool:
    return job.spec.size is None or not policy_of(job.spec.runtime).shares_session


def _most_nodes(job: JobRecord) -> int:
    return sys.maxsize if job.spec.size is None or _takes_all(job) else job.spec.size[1]


def _spare(state: State) -> int:
    return state.shared_out - sum(job.share for job in state.running_jobs)


def _shrink(state: State, room: int, is_scaling: bool) -> None:
    """The jobs whose nodes have gone bear the loss. Failing that, the newest do.

    A smaller size first takes what jobs can spare, also where another job awaits a replacement.
    """

    def kept(job: JobRecord) -> int:
        return sum(state.nodes[name].staying for name in job.nodes if name in state.nodes)

    floors: list[Callable[[JobRecord], int]] = [kept, lambda _: 0]
    if is_scaling:
        floors[:0] = [lambda job: max(kept(job), job.fewest_nodes), lambda job: job.fewest_nodes]
    newest_first = state.running_jobs[::-1]
    excess = sum(job.share for job in newest_first) - room
    for floor, job in itertools.product(floors, newest_first):
        if excess <= 0:
            return
        cut = min(excess, max(0, job.share - floor(job)))
        job.share, excess = job.share - cut, excess - cut


def _grow(state: State, session_has_grown: bool) -> None:
    jobs, spare = [job for job in state.running_jobs if job.outcome is None], _spare(state)
    short = [job for job in jobs if job.share < job.fewest_nodes]
    if short:
        # Or two jobs that have each lost a node would wait for each other for ever.
        oldest, pooled = short[0], spare + sum(job.share for job in short)
        for job in short[:0:-1] if pooled >= oldest.fewest_nodes else ():
            given = min(job.share, max(0, oldest.fewest_nodes - oldest.share - spare))
            job.share, spare = job.share - given, spare + given
    for job in short:
        more = min(spare, job.fewest_nodes - job.share)
        job.share, spare = job.share + more, spare - more
    for job in jobs:
        if session_has_grown or _grows_without_loss(job):
            more = min(spare, _most_nodes(job) - job.share)
            job.share, spare = job.share + more, spare - more


def _grows_without_loss(job: JobRecord) -> bool:
    """An ordinary script would restart, and another job's end is no reason for that."""
    workers = job.active_workers()
    return bool(job.elastic) or not workers or any(worker.lost for worker in workers)


def _admit(state: State) -> None:
    running, spare = state.running_jobs, _spare(state)
    for job in state.queued_jobs:
        if running and (_takes_all(running[0]) or _takes_all(job) or job.fewest_nodes > spare):
            return
        job.admitted, job.share = True, min(spare, _most_nodes(job))
        running.append(job)
        job.oldest_beside = running[0].id
        spare -= job.share


def _assign_nodes(state: State) -> None:
    """A node passes to another job only once the last one's processes there are gone."""
    jobs, position = state.running_jobs, {name: n for n, name in enumerate(state.nodes)}
    holders = {name: job.id for job in jobs for name in job.held_nodes()}
    free = [node for node in state.nodes.values() if node.usable and node.name not in holders]
    free.sort(key=lambda node: node.silent)
    for job in (job for job in jobs if job.outcome is None):
        unfit = elastic_failures.nodes_that_cannot_join(job.elastic) if job.elastic else ()
        at_work = {worker.node for worker in job.workers.values()}
        own = [state.nodes[name] for name in job.held_nodes() if name in state.nodes]
        seated = {worker.node for worker in job.workers.values() if worker.attempts}
        own.sort(key=lambda n: (n.name not in at_work, n.name not in seated, position[n.name]))
        restarting = [node for node in own if node.staying and not (node.usable or node.spare)]
        offered = (*(node for node in own if node.usable), *free, *restarting)
        chosen = {n.name for n in [n for n in offered if n.name not in unfit][: job.share]}
        job.nodes = sorted(chosen, key=position.__getitem__)
        free = [node for node in free if node.name not in chosen]
        free += (n for n in own if n.usable and n.name not in chosen and n.name not in at_work)
