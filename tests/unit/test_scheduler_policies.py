"""The rules on size and restarts, each as a short list of events."""

from dataclasses import replace

import pytest

from clustersession.model.commands import Cancel, Kill, Restart, Scale
from clustersession.model.records import Progress
from clustersession.scheduler.events import Lost
from tests.unit.world import BUG, ECHO, World


def running(kind="ordinary", nodes=3, session=None, **settings):
    world = World(nodes, **(session or {}))
    world.run(kind, **settings)
    world.settle()
    assert world.job.state == "running"
    return world


def end_rank(world, rank, exit, raised=None):
    name = world.view.ranks[rank].node
    world.end_worker(name, dict(world.live_workers())[name], exit, raised)
    world.move(name)


def crash(world, name):
    world.agents[name].dead = True
    world.move(name)


def move_only(world, *names):
    for _ in range(6):
        for name in names:
            world.move(name)


def test_an_ordinary_job_waits_for_the_replacement_of_a_lost_node():
    world = running()
    crash(world, "node-0")
    move_only(world, "node-1", "node-2")
    assert (world.job.state, world.job.reason) == ("waiting", "It needs 3 nodes and has 2.")
    world.settle()
    assert [rank.node for rank in world.view.ranks] == ["node-1", "node-2", "node-3"]


@pytest.mark.parametrize(("kind", "size"), [("ordinary", (1, 4)), ("elastic", None)])
def test_a_job_that_can_goes_on_at_once(kind, size):
    world = running(kind, size=size)
    crash(world, "node-0")
    move_only(world, "node-1", "node-2")
    assert (world.job.state, len(world.view.ranks)) == ("running", 2)


def test_a_pinned_elastic_job_keeps_its_survivors_while_it_waits():
    world = running("elastic", size=(3, 3))
    survivors = [rank.pid for rank in world.view.ranks[1:]]
    crash(world, "node-0")
    move_only(world, "node-1", "node-2")
    assert world.job.state == "waiting"
    world.settle()
    assert [rank.pid for rank in world.view.ranks[:2]] == survivors


def test_a_pinned_job_is_not_disturbed_by_spare_nodes():
    world = running(size=(2, 2))
    world.command(Kill("node-2"))
    world.command(Scale(4))
    world.settle()
    world.command(Scale(2))
    world.settle()
    assert world.job.attempt == 1


def test_without_auto_replace_the_job_waits_and_says_why():
    world = running(session={"auto_replace": False})
    crash(world, "node-1")
    world.settle(60)
    assert world.job.state == "waiting"
    assert "node-1 was lost" in world.job.reason
    world.command(Scale(3))
    world.settle()
    assert world.job.state == "running"


@pytest.mark.parametrize("kind", ["ordinary", "elastic"])
def test_a_signal_is_restarted_three_times_without_progress(kind):
    world = running(kind)
    for step in (None, None, 5, None, None):
        if step:
            world.event(Progress(1, world.job.attempt, step, world.now, step))
        end_rank(world, 1, -11)
        world.settle(8)
        assert world.job.state == "running"
    end_rank(world, 1, -11)
    world.settle(8)
    assert (world.job.state, world.job.diagnosis.kind) == ("failed", "segfault")


@pytest.mark.parametrize("kind", ["ordinary", "elastic"])
@pytest.mark.parametrize("allowed", [None, 0, 2])
def test_an_exception_is_restarted_only_as_often_as_asked(kind, allowed):
    world = running(kind, max_restarts=allowed)
    for _ in range((allowed or 0) + 1):
        assert world.job.state == "running"
        end_rank(world, 2, 1, BUG)
        world.settle(8)
    assert (world.job.state, world.job.diagnosis.rank) == ("failed", 2)


def test_the_origin_is_blamed_although_its_victims_exit_first():
    world = running()
    end_rank(world, 0, 1, ECHO)
    end_rank(world, 0, -6, ECHO)
    world.settle(4)
    end_rank(world, 0, 1, BUG)
    world.settle(4)
    assert world.job.diagnosis.summary == (
        "Rank 2 on node-2 raised KeyError: 7. The other 2 ranks only lost their peer."
    )


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_rank_that_dies_just_before_its_node_costs_no_restart(allowed):
    world = running(max_restarts=allowed)
    end_rank(world, 0, -9)
    crash(world, "node-0")
    world.settle(8)
    assert (world.job.state, world.job.diagnosis.kind) == ("running", "node_lost")
    assert world.state.jobs[0].restarts.total == 0


def test_a_silent_node_is_evicted_only_if_its_peers_cannot_reach_it_either():
    world = running()
    for agent in world.agents.values():
        agent.cut = True
    world.settle(600)
    assert [node.state for node in world.view.nodes] == ["unreachable"] * 3
    world.agents["node-0"].cut = world.agents["node-1"].cut = False
    world.settle(8)
    assert [node.node for node in world.view.nodes] == ["node-0", "node-1", "node-3"]


def test_word_about_an_earlier_boot_decides_nothing():
    world = running()
    world.command(Restart("node-1"))
    world.settle()
    world.event(Lost("node-1", 1, "its agent ended"))
    assert [(n.node, n.state, n.restarts) for n in world.view.nodes][1] == ("node-1", "ready", 1)


def test_killing_a_node_twice_or_while_it_is_queued_is_ordinary():
    world = World(3)
    world.command(Kill("node-1"))
    world.command(Kill("node-1"))
    world.settle()
    world.command(Kill("node-1"))
    assert (world.view.wanted, world.view.state) == (2, "ready")


def test_nodes_that_never_start_are_not_requested_for_ever():
    world = running()
    world.command(Scale(4))
    for number in range(3, 6):
        world.event(Lost(f"node-{number}", 1, "no room"))
    world.settle(60)
    assert world.view.problem == "node-5 could not start: no room."
    assert (len(world.view.nodes), world.job.attempt) == (3, 1)


def fail_to_join(world, node):
    for name in list(world.state.nodes) * 10:
        if node not in dict(world.live_workers()):
            world.move(name)
    world.end_worker(node, dict(world.live_workers())[node], 1, BUG)
    world.move(node)


def test_failed_joins_with_good_ones_between_them_do_not_cost_a_job_its_node():
    world = running("elastic", nodes=2, max_restarts=10)
    for _ in range(4):
        world.end_worker("node-1", dict(world.live_workers())["node-1"], -9)
        fail_to_join(world, "node-1")
        world.settle(8)
    assert world.kinds().count("join_failed") == 4
    assert len(world.view.ranks) == 2


def test_a_failed_join_never_harms_the_survivors():
    world = running("elastic", nodes=2)
    world.command(Scale(3))
    for _ in range(3):
        fail_to_join(world, "node-2")
    world.settle(8)
    assert (world.job.state, world.job.attempt) == ("running", 1)
    assert world.kinds().count("join_failed") == 3


def test_a_rank_that_cannot_be_freed_is_replaced():
    world = running("elastic")
    worker = dict(world.live_workers())["node-1"]
    stuck = replace(worker, loop=replace(worker.loop, phase="stuck"))
    world.agents["node-1"].workers[worker.id] = stuck
    world.settle()
    assert [rank.node for rank in world.view.ranks] == ["node-0", "node-2", "node-1"]
    assert world.view.ranks[2].pid != worker.pid


def test_jobs_run_in_turn_and_a_queued_one_can_be_cancelled():
    world = running()
    world.run()
    world.run()
    world.command(Cancel(2))
    assert [job.state for job in world.view.jobs] == ["running", "cancelled", "pending"]
    world.finish_job()
    world.settle()
    assert [job.state for job in world.view.jobs] == ["succeeded", "cancelled", "running"]


def test_idle_means_no_job():
    world = running(session={"idle_timeout": 60})
    world.settle(600)
    world.finish_job()
    world.settle(50)
    assert world.view.state == "ready"
    world.settle(20)
    assert world.view.state == "stopped"
