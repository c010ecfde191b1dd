"""How jobs share a session's nodes, and when a queued one starts."""

import pytest

from clustersession.model.commands import Cancel, Kill, Scale
from tests.unit.world import World

ONE, TWO = (1, 1), (2, 2)


def running(nodes, *sizes, kind="ordinary", **settings):
    world = World(nodes, **settings)
    world.settle()
    for size in sizes:
        world.run(kind, size=size)
    world.settle()
    return world


def states(world):
    return [job.state for job in world.view.jobs]


def do(world, *commands):
    for command in commands:
        world.command(command)
    world.settle()


def finish(world, job):
    world.finish_job(job)
    world.settle()


def test_a_job_that_would_fit_does_not_pass_one_that_does_not():
    world = running(3, TWO, TWO, ONE)
    assert [(job.nodes, job.queue_position, job.reason) for job in world.view.jobs] == [
        (("node-0", "node-1"), None, ""),
        ((), 1, "It needs 2 nodes, and 1 is free."),
        ((), 2, "Job 2 is ahead of it in the queue."),
    ]
    assert [node.job for node in world.view.nodes] == [1, 1, None]
    do(world, Cancel(2))
    assert states(world) == ["running", "cancelled", "running"]


def test_a_job_without_a_size_has_the_session_to_itself():
    world = running(3, ONE, None, ONE)
    assert states(world) == ["running", "pending", "pending"]
    finish(world, 1)
    do(world, Scale(4))
    assert states(world) == ["succeeded", "running", "pending"]
    assert len(world.view.jobs[1].nodes) == 4


def test_new_nodes_start_the_queue():
    world = running(1, ONE, ONE, ONE)
    do(world, Scale(3))
    assert [(job.state, job.attempt) for job in world.view.jobs] == [("running", 1)] * 3


def test_a_killed_nodes_replacement_is_not_the_queues():
    world = running(2, ONE, ONE, ONE)
    do(world, Kill("node-1", replace=True))
    assert [job.nodes for job in world.view.jobs] == [("node-0",), ("node-2",), ()]


def test_a_job_that_is_left_short_goes_on_before_the_queue():
    world = running(3, TWO, ONE, ONE)
    do(world, Kill("node-0"))
    assert states(world) == ["waiting", "running", "pending"]
    assert "when another job ends" in world.view.jobs[0].reason
    finish(world, 2)
    assert states(world) == ["running", "succeeded", "pending"]


@pytest.mark.parametrize("kind", ["ordinary", "checkpointing"])
def test_two_jobs_that_each_lost_a_node_do_not_wait_for_each_other(kind):
    world = running(4, TWO, TWO, kind=kind)
    do(world, Kill("node-0"), Kill("node-2"))
    assert states(world) == ["running", "waiting"]
    finish(world, 1)
    assert states(world) == ["succeeded", "running"]


def test_a_job_that_awaits_a_replacement_is_not_the_one_that_a_smaller_size_stops():
    world = running(3, (1, 2), (1, 2), kind="checkpointing")
    world.command(Kill("node-2", replace=True))
    do(world, Scale(2))
    assert [(job.state, len(job.nodes)) for job in world.view.jobs] == [("running", 1)] * 2


def test_shrinking_takes_free_nodes_then_surplus_ones_then_the_newest_jobs():
    world = running(6, (1, 2), ONE, TWO, kind="checkpointing")
    sizes = []
    for wanted in (5, 4, 2):
        do(world, Scale(wanted))
        sizes.append([len(job.nodes) for job in world.view.jobs])
    assert sizes == [[2, 1, 2], [1, 1, 2], [1, 1, 0]]
    assert world.view.jobs[1].attempt == 1
    do(world, Scale(4))
    assert states(world) == ["running"] * 3


@pytest.mark.parametrize(("kind", "nodes"), [("ordinary", 1), ("elastic", 2)])
def test_another_jobs_end_grows_only_a_job_that_loses_nothing_by_it(kind, nodes):
    world = running(2, ONE, (1, 2), kind=kind)
    finish(world, 1)
    assert (len(world.job.nodes), world.job.attempt) == (nodes, nodes)


def test_a_job_starts_without_waiting_for_a_neighbours_files():
    world = running(2, ONE, folder="copied")
    world.disks.write("node-0")
    world.disks.unreachable.add("node-0")
    world.run(size=ONE)
    world.settle()
    assert [rank.job for rank in world.view.ranks] == [1, 2]
