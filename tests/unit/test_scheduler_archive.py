"""A decision stores the whole state, so its size must not depend on the past."""

from clustersession.protocol import frames
from tests.unit.world import World


def test_the_state_does_not_grow_with_finished_jobs():
    world, sizes = World(1), []
    for _ in range(40):
        world.run()
        world.settle()
        world.finish_job()
        world.settle()
        sizes.append(len(frames.pack(world.state)))
    assert sizes[-1] < 1.02 * sizes[15]
    jobs = [*world.archived, *world.view.jobs]
    assert [(job.id, job.state) for job in jobs] == [(id, "succeeded") for id in range(1, 41)]


def test_a_long_job_does_not_keep_later_finished_ones_in_the_state():
    world = World(2)
    world.run(size=(1, 1))
    for _ in range(12):
        short = world.run(size=(1, 1))
        world.settle()
        world.finish_job(short)
        world.settle()
    assert [job.id for job in world.archived] == [2, 3, 4, 5]
    assert [job.id for job in world.view.jobs] == [1, *range(6, 14)]
    assert (world.view.jobs[0].state, world.state.job(3)) == ("running", None)
