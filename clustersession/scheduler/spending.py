"""Nodes that cost money, or that nobody uses: a warning first, and then a stop."""

from clustersession.model.snapshot import Cost
from clustersession.model.words import length_in_words
from clustersession.scheduler import debugging
from clustersession.scheduler.state import JobRecord, Node, State
from clustersession.scheduler.turn import Turn

_HANGS = "Job {} hangs, so the session counts as idle"
_WARN_AT = 0.8  # of either limit
_LAST_SECONDS = 120.0  # of the budget, kept for a checkpoint and for fetching outputs


def cost_of(state: State) -> Cost | None:
    paid = [(node.since_paid, _price(node)) for node in state.nodes.values() if _price(node)]
    if not paid and not state.spent:
        return None
    latest = max((since for since, _ in paid), default=0.0)
    spent = state.spent + sum(price * (latest - since) / 3600 for since, price in paid)
    return Cost(sum(price for _, price in paid), spent, latest, state.spec.max_cost)


def settle(turn: Turn, node: Node) -> None:
    turn.state.spent += _price(node) * (turn.now - node.since_paid) / 3600


def runs_out_at(state: State) -> float | None:
    cost = cost_of(state)
    return _reaches(cost, cost.limit) if cost and cost.limit and cost.hourly else None


def reason_to_stop(turn: Turn) -> str | None:
    return None if turn.state.stopping else _too_dear(turn) or _idle(turn)


def _price(node: Node) -> float:
    return (node.allocation.hourly_price or 0.0) if node.allocation else 0.0


def _reaches(cost: Cost, amount: float) -> float:
    return cost.as_of + 3600 * (amount - cost.spent) / cost.hourly


def _too_dear(turn: Turn) -> str | None:
    state, cost = turn.state, cost_of(turn.state)
    if cost is None or cost.limit is None or not cost.hourly:
        return None
    warning_at, out_at = _reaches(cost, _WARN_AT * cost.limit), _reaches(cost, cost.limit)
    stop_at = max(out_at - _LAST_SECONDS, (warning_at + out_at) / 2)
    spent = f"${cost.at(turn.now):.2f} of its max_cost of ${cost.limit:.2f}"
    if not state.cost_warned and turn.passed(warning_at):
        state.cost_warned, left = True, length_in_words(stop_at - turn.now)
        turn.note("cost_warning", message := f"The session has spent {spent}, and stops in {left}.")
        for job in state.running_jobs:
            job.warning = message
    return f"The session is stopping, having spent {spent}." if turn.passed(stop_at) else None


def _is_stranded(state: State, job: JobRecord) -> bool:
    """A job that waits for nodes that nobody is bringing would hold the others for ever."""
    is_short = state.wanted > 0 and job.share < job.fewest_nodes
    return bool(job.waiting) and (bool(state.unreplaced) or is_short)


def _hangs(state: State, job: JobRecord) -> bool:
    """And no service has other work. A `hang_timeout` ends a hang by itself."""
    if job.alarm is None or job.alarm.kind != "hang" or job.spec.hang_timeout:
        return False
    others = (each for runtime, each in state.services.items() if runtime != job.spec.runtime)
    return not any(each.is_busy for each in others)


def _waits_at_a_cost(state: State, job: JobRecord) -> bool:
    """A forgotten breakpoint must not run up a bill. Each command to the debugger is a use."""
    return bool(debugging.stopped_ranks(job)) and cost_of(state) is not None


def _idle(turn: Turn) -> str | None:
    state, limit, jobs = turn.state, turn.state.spec.idle_timeout, turn.state.running_jobs
    hung = [job for job in jobs if _hangs(state, job)]
    stalls = (_hangs, _is_stranded, _waits_at_a_cost)
    are_stalled = all(any(stall(state, job) for stall in stalls) for job in jobs)
    is_idle = not state.is_busy or (jobs and are_stalled)
    if limit is None or not is_idle or not state.started:
        for job in jobs:
            if job.warning.startswith(_HANGS.format(job.id)):
                job.warning = ""
        state.idle_since = None
        return None
    if state.idle_since is None:
        state.idle_since, state.idle_warned = turn.now, False
    stop_at = state.idle_since + limit
    if not state.idle_warned and turn.passed(state.idle_since + _WARN_AT * limit):
        state.idle_warned, left = True, length_in_words(stop_at - turn.now)
        message = f"The session is idle, and stops in {left} unless it is used."
        for job in hung:
            message = job.warning = f"{_HANGS.format(job.id)} and stops in {left}."
        turn.note("idle_warning", message)
    if not turn.passed(stop_at):
        return None
    for job in hung:
        job.diagnosis = job.alarm
    if hung:
        return f"The session is stopping, since job {hung[0].id} has hung for {limit:g} s."
    return f"The session is stopping, having been idle for {limit:g} s."
