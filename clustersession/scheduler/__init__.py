"""The one place that decides. It takes events, changes the state, and returns effects.

There is no I/O and no clock here, so any race can be replayed as a list of events.
"""

from clustersession.model.commands import Command
from clustersession.scheduler import chaos, files, jobs, nodes, spares
from clustersession.scheduler.commands import obey
from clustersession.scheduler.events import Event
from clustersession.scheduler.observations import observe
from clustersession.scheduler.state import State
from clustersession.scheduler.turn import Turn


def on_command(state: State, command: Command, now: float) -> Turn:
    """Raises BadInput, having changed nothing, if the command is refused."""
    turn = Turn(state, now)
    turn.answer = obey(turn, command)
    return _settle(turn)


def on_event(state: State, event: Event, now: float) -> Turn:
    return _settle(record_event(state, event, now))


def record_event(state: State, event: Event, now: float) -> Turn:
    """Change what is known, and decide nothing; a Tick must follow. A decision costs time for
    every node, so the events of many nodes share one.
    """
    turn = Turn(state, now)
    observe(turn, event)
    return turn


def _settle(turn: Turn) -> Turn:
    chaos.reconcile(turn)
    nodes.reconcile(turn)
    for service in turn.state.services.values():
        service.reconcile(turn)
    spares.enlist_standbys(turn.state)
    jobs.reconcile(turn)
    spares.reconcile_standbys(turn)
    nodes.finish_drains(turn)
    files.reconcile(turn)
    return turn
