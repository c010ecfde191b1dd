"""Partitions, and allocations that end."""

from dataclasses import replace

import pytest

from clustersession.model.commands import Restart, Stop
from clustersession.model.orders import Pace
from clustersession.model.specs import Term
from clustersession.scheduler.events import Heard, Late, Lost, Noticed
from tests.unit.world import ECHO, NETWORKS, World


def running(kind="elastic", nodes=3, **settings):
    world = World(nodes, **settings)
    world.run(kind)
    world.settle()
    return world


def cut(world, one, *others, networks=NETWORKS):
    world.cuts |= {(one, other, network) for other in others for network in networks}
    world.settle(8)


def ranks_on(world):
    return [rank.node for rank in world.view.ranks]


def limit(world, renew_in=None):
    renew_at = renew_in and world.now + renew_in
    for name in list(world.state.nodes):
        world.event(Noticed(name, "", Term(world.now + 1000, 1000, 100, renew_at)))


def test_the_node_with_the_most_cuts_goes_even_if_it_is_rank_0s():
    world = running(nodes=4, auto_replace=False)
    cut(world, "node-0", "node-1", "node-2")
    assert (world.job.state, ranks_on(world)) == ("running", ["node-1", "node-2", "node-3"])


def test_a_dead_node_whose_link_still_stands_does_not_cost_the_living_their_place():
    world = World(3, auto_replace=False)
    world.run(size=(2, 2))
    world.settle()
    world.agents["node-0"].dead = True
    for name in ("node-1", "node-2"):
        world.move(name)
    world.wait(4)
    assert "node_lost" not in world.kinds()
    world.event(Heard("node-0", 1, silent=True))
    assert [h.node for h in world.events if h.kind == "node_lost"] == ["node-0"]


def test_a_silent_node_is_evicted_when_all_other_ranks_have_failed_over_it():
    world = running("ordinary", nodes=2)
    workers = world.agents["node-0"].workers
    workers.update({n: replace(w, exit=1, tail=ECHO) for n, w in workers.items()})
    world.agents["node-1"].cut = True
    world.settle(30)
    assert (world.job.state, ranks_on(world)) == ("running", ["node-0", "node-2"])


@pytest.mark.parametrize(("is_reached", "lost"), [(True, []), (False, ["node-2"])])
def test_a_node_that_is_late_goes_at_once_if_no_peer_reaches_it(is_reached, lost):
    world = running(folder="shared")
    assert world.orders["node-2"].pace.heartbeat < 1
    world.event(Late("node-2", 1, late=True))
    assert [peer.urgent for peer in world.orders["node-0"].peers] == [False, True]
    world.agents["node-2"].cut = not is_reached
    world.move("node-0")
    assert "node_lost" not in world.kinds()
    world.move("node-1")
    assert [event.node for event in world.events if event.kind == "node_lost"] == lost


@pytest.mark.parametrize(
    ("kind", "witnesses", "is_late", "ranks"),
    [
        ("elastic", ["node-0", "node-1"], True, 2),
        ("elastic", ["node-0"], True, 3),
        ("elastic", ["node-0", "node-1"], False, 3),
        ("ordinary", ["node-0", "node-1"], True, 3),
    ],
)
def test_a_frozen_node_loses_its_ranks_if_all_agree_and_no_work_is_lost(
    kind, witnesses, is_late, ranks
):
    world = running(kind)
    for name in witnesses:
        world.state.nodes[name].frozen_peers = ("node-2/1",)
    world.event(Late("node-2", 1, late=is_late))
    assert len(world.state.jobs[0].active_workers()) == ranks
    assert ("rank_failed" in world.kinds(), "node_lost" in world.kinds()) == (ranks == 2, False)


def test_a_frozen_node_is_waited_for_if_the_only_other_holder_is_leaving():
    world = running(nodes=2)
    world.command(Restart("node-0"))
    world.state.nodes["node-0"].frozen_peers = ("node-1/1",)
    world.event(Late("node-1", 1, late=True))
    assert "rank_failed" not in world.kinds()


def test_a_freeze_counts_as_a_restart_and_is_waited_out_where_none_is_left():
    world = World(3)
    world.run("elastic", max_restarts=1)
    world.settle()
    for node in world.state.nodes.values():
        node.frozen_peers = ("node-1/1", "node-2/1")
    world.event(Late("node-2", 1, late=True))
    world.event(Late("node-1", 1, late=True))
    assert [worker.node for worker in world.state.jobs[0].active_workers()] == ["node-0", "node-1"]


def test_one_node_that_is_heard_does_not_hurry_out_all_the_others():
    world = running(nodes=4, folder="shared")
    for name in ("node-1", "node-2", "node-3"):
        world.agents[name].cut = True
        world.event(Late(name, 1, late=True))
    world.move("node-0")
    world.wait(2)
    assert "node_lost" not in world.kinds()


def test_the_nodes_of_a_job_that_would_lose_work_are_not_hurried():
    assert {orders.pace for orders in running("ordinary", folder="shared").orders.values()} == {
        Pace()
    }


def test_a_failed_network_is_left_without_losing_a_node():
    world = running("ordinary")
    cut(world, "node-0", "node-1", networks=["ib0"])
    assert [node.address[:3] for node in world.view.nodes] == ["eth", "eth", "ib0"]
    assert (world.job.state, len(ranks_on(world))) == ("running", 3)
    assert world.job.attempt > 1


def test_a_job_that_is_wholly_out_of_sight_is_not_started_a_second_time():
    world = World(3)
    world.run("checkpointing", size=(2, 2))
    world.settle()
    for name in ranks_on(world):
        world.agents[name].cut = True
    world.settle(600)
    assert (world.job.attempt, "node_lost" in world.kinds()) == (1, False)


def test_a_stop_does_not_wait_long_for_the_state_on_a_node_that_is_out_of_reach():
    world = running("checkpointing", nodes=1)
    world.agents["node-0"].cut = True
    world.settle(10)
    world.command(Stop())
    world.settle(90)
    assert world.state.stopped


@pytest.mark.parametrize("kind", ["ordinary", "elastic"])
def test_renewal_moves_the_job_without_a_break(kind):
    world = running(kind)
    limit(world, renew_in=500)
    world.settle(2000)
    assert (world.job.state, ranks_on(world)) == ("running", ["node-3", "node-4", "node-5"])
    assert not {"time_limit", "drain_forced"} & set(world.kinds())


def test_where_the_successors_are_still_queued_the_job_saves_and_waits_for_them():
    world = running("checkpointing")
    limit(world, renew_in=500)
    world.wait(901)
    for _ in range(9):
        for name in ("node-0", "node-1", "node-2"):
            world.move(name)
    assert (world.job.state, world.state.jobs[0].elastic.directive.save) == ("waiting", True)
    assert [node.state for node in world.view.nodes] == ["requested"] * 3
    world.settle()
    assert (world.job.state, len(ranks_on(world))) == ("running", 3)


def test_without_renewal_the_job_ends_before_the_limit_and_the_session_with_it():
    world = running("checkpointing")
    limit(world)
    world.settle(899)
    assert world.job.state == "running"
    world.settle(2)
    assert (world.job.diagnosis.kind, world.view.state) == ("time_limit", "stopped")
    assert world.state.jobs[0].elastic.directive.save


@pytest.mark.parametrize(
    ("here", "elsewhere", "set_aside"), [(3, 0, True), (2, 0, False), (19, 16, False), (7, 2, True)]
)
def test_a_host_is_set_aside_only_if_it_fails_far_more_than_the_others(here, elsewhere, set_aside):
    world = running()
    world.state.spec = replace(world.state.spec, provider="slurm")
    world.state.strikes = {"node-0": here - 1, "node-1": elsewhere}
    world.agents["node-0"].dead = True
    world.settle()
    assert ("host_set_aside" in world.kinds()) == set_aside


def test_a_host_that_failed_often_is_used_again_if_there_is_no_other():
    world = running()
    world.state.spec = replace(world.state.spec, provider="slurm")
    world.state.strikes = {"node-0": 2}
    world.event(Lost("node-0", 1, "its agent ended"))
    assert world.state.set_aside == ["node-0"]
    world.event(Lost("node-3", 1, "too many hosts are set aside", hopeless=True))
    world.settle()
    assert (world.state.set_aside, len(ranks_on(world))) == ([], 3)
