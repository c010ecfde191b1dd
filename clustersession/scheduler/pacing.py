"""How often agents speak: seldom in a large session, and often where a loss should show at once."""

from clustersession.model.orders import Pace
from clustersession.scheduler.state import State

_UNPACED_NODES = 256
_LONGEST_HOLD = 8.0
_CLOSE_WATCH = Pace(heartbeat=0.25)


def usual_pace(state: State) -> Pace:
    """It changes only when the size doubles, since each change is news for every node."""
    multiple = (state.wanted or len(state.nodes)) // _UNPACED_NODES
    if not multiple:
        return Pace()
    seconds = min(_LONGEST_HOLD, 2.0 ** (multiple.bit_length() - 1))
    return Pace(heartbeat=seconds, hold=seconds)


def closer_paces(state: State) -> dict[str, Pace]:
    """For the nodes whose eviction loses no work, while their loss holds up all the others."""
    if usual_pace(state).hold:
        return {}
    workers = (worker for job in state.running_jobs for worker in job.active_workers())
    return {w.node: _CLOSE_WATCH for w in workers if w.holds and not w.holds_shard}
