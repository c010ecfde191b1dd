"""Spares, in the make-believe world. tests/integration/test_elastic_faults.py has real ones."""

import pytest

from clustersession.model.commands import Kill, Scale
from clustersession.model.specs import Capacity
from clustersession.scheduler.turn import Allocate
from tests.unit.world import BUG, World


def running(kind="elastic", folder="local", **settings):
    world = World(2, folder=folder, spares=1, **settings)
    world.run(kind)
    world.settle()
    return world


def states(world):
    return {node.node: node.state for node in world.view.nodes}


def move_without_new_nodes(world):
    for _ in range(20):
        for name in list(world.state.nodes):
            if not isinstance(world.pending.get(name), Allocate):
                world.move(name)


@pytest.mark.parametrize("folder", ["local", "copied"])
@pytest.mark.parametrize("kind", ["elastic", "ordinary"])
def test_a_spare_takes_over_before_any_new_node_comes(kind, folder):
    world = running(kind, folder)
    assert states(world) == {"node-0": "ready", "node-1": "ready", "node-2": "spare"}
    world.agents["node-0"].dead = True
    move_without_new_nodes(world)
    assert (world.view.state, world.job.state, world.job.attempt) == ("ready", "running", 2)
    assert [rank.node for rank in world.view.ranks] == ["node-1", "node-2"]
    world.settle()
    assert states(world)["node-3"] == "spare"


def test_the_waiting_rank_of_a_spare_is_the_one_that_joins():
    world = running()
    [standby] = [worker.pid for node, worker in world.live_workers() if node == "node-2"]
    assert standby not in [rank.pid for rank in world.view.ranks]
    world.command(Scale(3))
    move_without_new_nodes(world)
    assert world.view.ranks[2].pid == standby


def test_an_ordinary_jobs_files_are_staged_on_a_spare():
    [copy] = running("ordinary", "copied").state.files.nodes["node-2"].copies
    assert copy.staged


def test_a_script_that_fails_on_a_spare_leaves_the_job_alone():
    world = running()
    for _ in range(3):
        world.end_worker(*world.live_workers()[-1], 1, BUG)
        world.settle()
    assert (world.job.state, world.job.attempt, len(world.live_workers())) == ("running", 1, 2)
    assert world.kinds().count("join_failed") == 3


def test_without_auto_replace_the_spare_is_used_up():
    world = running(auto_replace=False)
    world.agents["node-0"].dead = True
    world.settle()
    assert states(world) == {"node-1": "ready", "node-2": "ready"}
    assert world.view.problem is None


def test_spares_give_way_to_the_size_and_go_with_the_last_node():
    world = running()
    world.state.capacity = Capacity(3, "there are three hosts")
    world.command(Scale(3))
    world.settle()
    assert list(states(world).values()) == ["ready"] * 3
    world.command(Scale(0))
    world.settle(2000)
    assert states(world) == {}


def test_killing_a_spare_leaves_the_size_as_it_is():
    world = running()
    world.command(Kill("node-2"))
    world.settle()
    assert states(world) == {"node-0": "ready", "node-1": "ready"}
    assert (world.view.wanted, world.job.attempt) == (2, 1)


@pytest.mark.parametrize("lost", ["node-0", "node-1"])
def test_of_two_jobs_the_one_that_has_lost_a_node_gets_its_own_waiting_rank(lost):
    world = World(2, spares=2)
    for _ in range(2):
        world.run("elastic", size=(1, 1))
    world.settle()
    before = {worker.pid for _, worker in world.live_workers()}
    world.agents[lost].dead = True
    move_without_new_nodes(world)
    assert [job.state for job in world.view.jobs] == ["running", "running"]
    assert len(before.intersection(rank.pid for rank in world.view.ranks)) == 2
