"""An elastic job: survivors keep their process, and each attempt seats whoever is ready."""

from collections import Counter

from clustersession.model.debugging import ANY_PROMPT, PromptAnswer
from clustersession.model.orders import Seat
from clustersession.scheduler import attempts, checkpoints, elastic_failures, sharding
from clustersession.scheduler.policy import policy_of
from clustersession.scheduler.state import Elastic, JobRecord, Node, State, WorkerRecord
from clustersession.scheduler.turn import Turn

LEAVE_SECONDS = 30.0  # to reach a step boundary, once the job is cancelled
SAVE_SECONDS = 600.0


def advance(turn: Turn, job: JobRecord, elastic: Elastic) -> None:
    state = turn.state
    if finishers := _finishers(job.active_workers()):
        attempts.succeed(turn, job, finishers)
        return
    elastic_failures.review(turn, job, elastic)
    if job.outcome or elastic_failures.undecided(job.active_workers()):
        return
    _call_back_unsaved(state, job)
    sharding.review(turn, job, elastic)
    nodes = attempts.candidates(state, job, elastic_failures.nodes_that_cannot_join(elastic))
    _start_newcomers(state, job, nodes)
    _choose_members(turn, job, elastic, nodes)
    _pass_edits(job, elastic)


def save_and_leave(turn: Turn, job: JobRecord, elastic: Elastic, save: bool) -> None:
    """Wind a cancelled job down, giving its loop the time for a last checkpoint."""
    attempts.direct(elastic, dissolved=job.attempt, save=save)
    for worker in job.active_workers():
        if worker.leaving is None:
            worker.leaving = turn.now
        worker.answer = PromptAnswer(ANY_PROMPT, "quit")  # a debugger would hold the step up
        patience = SAVE_SECONDS if worker.phase == "saving" else LEAVE_SECONDS
        in_loop = worker.holds and worker.phase not in ("left", "outside", "stuck")
        if not in_loop or turn.passed(worker.leaving + patience):
            if worker.phase != "left":
                elastic_failures.break_attempts(elastic, worker.attempts)
            attempts.stop([worker], job.spec.grace)


def is_settled(job: JobRecord) -> bool:
    """Whether every member of the current attempt is at work in it."""
    members = seated(job)
    return bool(members) and all(
        w.loop and w.loop.attempt == job.attempt and w.phase in ("training", "paused")
        for w in members
    )


def seated(job: JobRecord) -> list[WorkerRecord]:
    return [w for w in job.active_workers() if w.seat and w.seat.attempt == job.attempt]


def _finishers(workers: list[WorkerRecord]) -> list[WorkerRecord]:
    """The ranks of an attempt in which every one ran the script to its end."""
    by_attempt: dict[tuple[int, int], dict[int, WorkerRecord]] = {}
    for worker in workers:
        if worker.status.exit == 0 and worker.failed_at is None and (loop := worker.loop):
            by_attempt.setdefault((loop.attempt, loop.world_size), {})[loop.rank] = worker
    for (_, world_size), ranks in by_attempt.items():
        if len(ranks) == world_size:
            return [ranks[rank] for rank in sorted(ranks)]
    return []


def _call_back_unsaved(state: State, job: JobRecord) -> None:
    """A rank that cannot write its parting checkpoint hands the state over, once a node comes."""
    for worker in job.active_workers():
        is_stuck = worker.phase == "saving" and worker.loop and worker.loop.save_error
        if (
            is_stuck
            and attempts.expects_other_nodes(state, job, [worker.node])
            and checkpoints.is_held_back(state, job, worker)
        ):
            worker.leaving = None


def _start_newcomers(state: State, job: JobRecord, nodes: list[Node]) -> None:
    if any(worker.phase == "outside" for worker in job.active_workers()):
        return
    # A slot is free only when its last tree is gone, and the GPU with it.
    taken = {
        (w.node, w.place.local_rank)
        for w in job.workers.values()
        if not (w.status.gone and w.stop_within is not None)
    }
    if all((n.name, slot) in taken for n in nodes for slot in range(attempts.ranks_on(n, job))):
        return
    policy = policy_of(job.spec.runtime)
    beside = attempts.nodes_of_other_jobs(state, job, nodes)
    for node, place in attempts.placements(job, nodes, port=0, beside=beside):
        if (node.name, place.local_rank) not in taken and policy.can_join(state, node, place):
            attempts.add_worker(state, job, node, place)


def _choose_members(turn: Turn, job: JobRecord, elastic: Elastic, nodes: list[Node]) -> None:
    state, names = turn.state, {node.name for node in nodes}
    workers = [worker for worker in job.active_workers() if worker.leaving is None]
    attempts.stop((w for w in workers if w.node not in names and not w.attempts), job.spec.grace)
    workers = [worker for worker in workers if worker.stop_within is None]
    over = job.attempt <= elastic.directive.dissolved
    if any(w.phase == "outside" for w in job.active_workers()) or not (over or is_settled(job)):
        return
    if not over and _awaits_successors(state, workers, names):
        return
    held = any(worker.holds and worker.node in names for worker in workers)
    holders = _last_holders(state, job, workers, held) | sharding.nodes_yet_to_hand_over(
        workers, over
    )
    holders -= names
    kept = names | holders
    staying = [worker for worker in workers if worker.node in kept]
    going = [worker for worker in workers if worker.node not in kept]
    if going:
        attempts.direct(elastic, dissolved=job.attempt, save=not held and not holders)
        attempts.disturb(turn, job, "its nodes changed")
    for worker in going:
        worker.leaving, worker.seat = turn.now, None
    members = [worker for worker in staying if worker.loop]
    job.waiting = "" if holders else _obstacle(state, job, staying, held)
    job.waiting = job.waiting or sharding.wait_for_memory(turn, job, members)
    if not job.waiting and (going or over or len(members) != len(seated(job))):
        _seat(turn, job, elastic, members)


def _awaits_successors(state: State, workers: list[WorkerRecord], names: set[str]) -> bool:
    """Ranks on a retiring node train on while those that replace them set up."""
    leaving = [state.nodes[worker.node] for worker in workers if worker.node not in names]
    unhurried = bool(leaving) and all(node.retiring and not node.expired for node in leaving)
    return unhurried and any(worker.loop is None for worker in workers)


def _last_holders(
    state: State, job: JobRecord, workers: list[WorkerRecord], held: bool
) -> set[str]:
    """When all holders are on their way out, the nodes that stay until they have handed over."""
    holder = None if held else next((worker for worker in workers if worker.holds), None)
    can_save = holder and holder.loop and not holder.loop.save_error
    if holder is None or (state.nodes[holder.node].expired and can_save):
        return set()
    nodes = {holder.node} | {worker.node for worker in workers if worker.holds_shard}
    return nodes if attempts.expects_other_nodes(state, job, nodes) else set()


def _obstacle(state: State, job: JobRecord, staying: list[WorkerRecord], held: bool) -> str:
    """Why these workers cannot train yet, if they cannot."""
    ready = Counter(worker.node for worker in staying if worker.loop)
    if job.spec.size is None:
        have, need = len(ready), 1
    else:
        have = sum(ranks == attempts.ranks_on(state.nodes[n], job) for n, ranks in ready.items())
        need = job.spec.size[0]
    if stuck := next(
        (w for w in job.active_workers() if checkpoints.is_held_back(state, job, w)), None
    ):
        return f"{stuck.node} stays until its checkpoint can be saved, or another node comes."
    if not held and any(worker.leaving is not None for worker in job.active_workers()):
        return "Its last ranks are writing a checkpoint."
    if (not held or have < need) and any(worker.loop is None for worker in staying):
        return "Its new ranks are starting."
    return attempts.shortage_of(state, job, have, need) if have < need else ""


def _seat(turn: Turn, job: JobRecord, elastic: Elastic, members: list[WorkerRecord]) -> None:
    members.sort(key=lambda w: (not w.holds, w.seat.rank if w.seat else len(members), w.id))
    leader = turn.state.nodes[members[0].node]
    port = attempts.take_port(leader)
    if port is None:
        return
    if job.attempt > elastic.directive.dissolved:
        attempts.disturb(turn, job, "its nodes changed")
    attempts.direct(elastic, dissolved=job.attempt, save=False)
    address = leader.address
    seats = [Seat(job.attempt + 1, r, len(members), address, port) for r in range(len(members))]
    attempts.begin_attempt(turn, job, list(zip(members, seats, strict=True)))
    oldest = min((w.attempts[0] for w in job.active_workers() if w.attempts), default=0)
    elastic.broken = [attempt for attempt in elastic.broken if attempt >= oldest]
    elastic.broken_since = None


def _pass_edits(job: JobRecord, elastic: Elastic) -> None:
    obeyed = all(w.loop and w.loop.serial >= elastic.edit_serial for w in seated(job))
    if elastic.directive.edit and obeyed and is_settled(job):
        elastic.edits_done = elastic.edits.pop(0).id
    edit = elastic.edits[0] if elastic.edits else None
    if edit != elastic.directive.edit:
        attempts.direct(elastic, edit=edit)
        elastic.edit_serial = elastic.directive.serial
