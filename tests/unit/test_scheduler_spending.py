"""What nodes cost, the limits on that, and nodes that are taken back."""

from dataclasses import replace

import pytest

from clustersession.model.commands import Kill, Scale
from clustersession.scheduler.events import Allocated, Lost, Recalled
from tests.unit.world import World

HOUR = 3600


class PaidWorld(World):
    """Each node costs a dollar an hour."""

    def event(self, event):
        if isinstance(event, Allocated):
            event = replace(event, allocation=replace(event.allocation, hourly_price=1.0))
        super().event(event)

    @property
    def spent(self):
        return pytest.approx(self.view.cost.at(self.now), abs=1e-3)

    def said(self, kind):
        return [event.message for event in self.events if event.kind == kind]

    def recall(self, node):
        self.event(Recalled(node, self.now + 120, "it is wanted"))


def running(kind="checkpointing", nodes=2, **settings):
    world = PaidWorld(nodes, **settings)
    if kind:
        world.run(kind)
    world.settle()
    return world


def ranks_on(world):
    return [rank.node for rank in world.view.ranks]


def test_free_nodes_have_no_cost():
    world = World(2)
    world.settle(HOUR)
    assert world.view.cost is None


def test_each_node_is_paid_for_from_its_allocation_to_its_release():
    world = running()
    world.settle(HOUR)
    world.command(Scale(3))
    world.wait(HOUR)  # the third is still requested
    world.settle(HOUR)
    assert (world.view.cost.hourly, world.spent) == (3, 7)
    world.replace_controller()
    world.command(Kill("node-0", False))
    world.settle(HOUR)
    assert (world.view.cost.hourly, world.spent) == (2, 9)
    world.command(Scale(0))
    world.settle(HOUR)
    assert (world.view.cost.hourly, world.spent) == (0, 9)


def test_max_cost_warns_once_and_then_checkpoints_and_stops_within_it():
    world = running(max_cost=10)
    world.settle(4 * HOUR - 1)
    assert world.said("cost_warning") == []
    world.settle(HOUR - 121)
    assert world.said("cost_warning") == [world.job.warning]
    assert "$8.00 of its max_cost of $10.00, and stops in 58 min" in world.job.warning
    assert world.job.state == "running"
    world.settle(100)
    assert (world.job.state, world.view.state) == ("cancelled", "stopped")
    assert world.state.jobs[0].elastic.directive.save
    assert 9.9 < world.view.cost.spent < 10


def test_the_stop_comes_sooner_with_more_nodes_and_never_with_none():
    world = running(None, nodes=1, max_cost=10)
    world.command(Scale(0))
    world.settle(100 * HOUR)
    world.command(Scale(10))
    world.settle(HOUR - 121)
    assert world.view.state == "ready"
    world.settle(2)
    assert world.view.state == "stopped"


def test_a_loop_knows_when_to_checkpoint_should_the_controller_be_away():
    world = running(max_cost=10)
    (order,) = world.orders["node-0"].workers
    assert order.loop_order.save_at == pytest.approx(world.now + 5 * HOUR)


def test_the_idle_limit_warns_first_and_use_starts_it_anew():
    world = running(None, idle_timeout=1000)
    world.settle(801)
    assert len(world.said("idle_warning")) == 1
    assert world.view.idle_stop_at == pytest.approx(world.now + 199)
    world.run()
    world.settle(5000)
    assert (world.view.state, world.view.idle_stop_at) == ("ready", None)
    world.finish_job()
    world.settle(999)
    assert (world.view.state, len(world.said("idle_warning"))) == ("ready", 2)
    world.settle(2)
    assert world.view.state == "stopped"


def test_a_job_that_waits_for_a_node_in_vain_does_not_keep_the_others_for_ever():
    world = running("ordinary", idle_timeout=1000)
    world.event(Lost("node-0", None, "it is gone"))
    for _ in range(5):
        world.move("node-1")
    world.wait(5000)
    assert (world.job.state, world.view.state) == ("waiting", "changing")
    world.event(Lost("node-2", None, "there is no capacity", hopeless=True))
    world.settle(1001)
    assert (world.job.state, world.view.state) == ("cancelled", "stopped")


@pytest.mark.parametrize("kind", ["ordinary", "elastic"])
def test_nor_does_one_that_needs_more_nodes_than_the_session_is_to_have(kind):
    world = running(None, idle_timeout=1000)
    world.run(kind, size=(2, 2))
    world.settle(5000)
    world.command(Kill("node-0", False))
    world.settle(999)
    assert (world.job.state, world.view.state) == ("waiting", "ready")
    world.settle(1000)
    assert (world.job.state, world.view.state) == ("cancelled", "stopped")


@pytest.mark.parametrize("kind", ["ordinary", "elastic", "checkpointing"])
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_recalled_node_is_replaced_at_once_and_left_without_force(kind, nodes):
    world = running(kind, nodes)
    world.recall("node-0")
    world.recall("node-0")
    assert world.view.nodes[-1].state == "requested"
    world.settle(10)
    assert (world.job.state, sorted(ranks_on(world))) == ("running", ["node-1", "node-2"][:nodes])
    assert len(world.said("preempted")) == 1
    assert not {"node_lost", "drain_forced", "rank_failed"} & set(world.kinds())


def test_the_last_holder_checkpoints_without_waiting_for_its_replacement():
    world = running(nodes=1)
    world.recall("node-0")
    for _ in range(9):
        world.move("node-0")
    assert (world.job.state, world.state.jobs[0].elastic.directive.save) == ("waiting", True)


def test_a_recalled_node_is_not_replaced_where_that_is_not_wanted():
    world = running(auto_replace=False)
    world.recall("node-0")
    world.settle(10)
    assert (world.job.state, [node.node for node in world.view.nodes]) == ("running", ["node-1"])
    assert "node-0 is preempted" in world.view.problem
    assert "replaced" not in world.said("preempted")[0]


def test_a_recalled_node_that_is_leaving_anyway_is_not_said_to_be_replaced():
    world = running()
    world.command(Scale(1))
    world.recall("node-1")
    world.settle(10)
    assert (ranks_on(world), world.view.problem) == (["node-0"], None)
    assert "replaced" not in world.said("preempted")[0]
