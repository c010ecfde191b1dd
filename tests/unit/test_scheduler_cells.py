"""Cell workers, and the jobs inside them, under any order of commands and failures."""

from hypothesis import given
from hypothesis import strategies as st

from clustersession.model.commands import Cancel
from clustersession.runtimes.cells import service as cells
from clustersession.runtimes.cells.messages import (
    CellBecameJob,
    CellsWanted,
    Replayed,
    Reseat,
    ResetCells,
)
from tests.unit.test_scheduler_properties import ANYTHING, act, actions, calm_down, submit
from tests.unit.world import World

OWN = ("prime", "reseat", "promote", "reset")


def use_cells(world, verb):
    active_workers = tuple(
        worker.id for worker in cells.CellService.of(world.state).active_workers()
    )
    if verb == "prime":
        world.event(CellsWanted())
        for worker in set(active_workers) - set(cells.CellService.of(world.state).replayed):
            world.event(Replayed(worker))
    elif verb == "reset":
        submit(world, ResetCells())
    elif not cells.refusal(world.state) and not cells.obstacle(world.state):
        world.event(Reseat() if verb == "reseat" else CellBecameJob(1, "/", active_workers))


def prime_all(world):
    for _ in range(2):
        use_cells(world, "prime")
        world.settle(24)


@given(st.integers(1, 2), actions((*ANYTHING, *OWN * 2)))
def test_every_place_gets_one_cell_worker_again(ranks, steps):
    world = World(3, ranks)
    prime_all(world)
    use_cells(world, "promote")
    for verb, number in steps:
        use_cells(world, verb) if verb in OWN else act(world, verb, number)
    for job in list(world.state.jobs):
        world.command(Cancel(job.id))
    calm_down(world, 2)
    world.settle(700)
    prime_all(world)
    assert (cells.refusal(world.state), cells.obstacle(world.state)) == (None, None)
    assert (
        len(world.live_workers())
        == len(cells.CellService.of(world.state).active_workers())
        == 2 * ranks
    )
