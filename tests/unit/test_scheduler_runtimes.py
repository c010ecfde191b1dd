"""Word of a failure can come in any order. The verdict on MPI and roles must not depend on it."""

from dataclasses import replace

import pytest

from clustersession.model.commands import Scale
from clustersession.runtimes.mpi.messages import MpiStatus
from clustersession.runtimes.roles.messages import RolesSpec, RoleStatus
from tests.unit.world import BUG, NETWORKS, World

PS = RolesSpec({"ps": 1, "worker": 1}, servers=("ps",))


def running(nodes, runtime, **settings):
    world = World(nodes)
    world.settle()
    world.run(runtime=runtime, **settings)
    world.settle()
    return world


def report(world, who, **changes):
    """Of a role, or of a rank by its number."""
    worker = next(
        w
        for w in world.state.first_job.active_workers()
        if who in (w.place.role, w.place.seat.rank)
    )
    statuses = world.agents[worker.node].workers
    statuses[worker.id] = replace(statuses[worker.id], **changes)
    world.settle()


def test_mpirun_and_its_victims_are_not_blamed_for_a_rank_that_is_heard_of_later():
    world = running(3, "mpi", max_restarts=0)
    report(world, "mpirun", exit=205)
    report(world, 0, exit=14, details=MpiStatus(dismissed=True))
    world.settle(5)
    assert world.job.state == "running"
    report(world, 2, exit=-9)
    world.settle(20)
    why = world.job.diagnosis
    assert (world.job.state, why.kind, why.rank, why.node) == ("failed", "killed", 2, "node-2")


def test_a_node_whose_loss_mpirun_notices_first_costs_nothing():
    world = running(2, "mpi", max_restarts=0)
    report(world, "mpirun", exit=205)
    world.settle(5)
    world.agents["node-1"].dead = True
    world.settle(1)
    assert (world.job.state, world.job.attempt) == ("running", 2)


def test_mpirun_that_gives_up_for_no_reason_is_quoted_and_tried_again():
    world = running(2, "mpi")
    report(world, "mpirun", exit=1, tail="-----\nsomething odd\n-----\n")
    world.settle(20)
    assert (world.job.attempt, world.job.diagnosis.evidence) == (2, "something odd")


def test_a_killed_server_is_blamed_though_its_clients_error_comes_first():
    world = running(2, "roles", options=PS)
    report(world, "worker/0", exit=1, tail=BUG)
    report(world, "ps/0", exit=-9)
    assert world.job.attempt == 2
    assert world.job.diagnosis.summary.startswith("ps/0 on node-0 died of SIGKILL")


def test_a_workers_error_waits_for_word_of_its_servers_silent_node():
    world = running(2, "roles", options=PS, max_restarts=0)
    world.agents["node-0"].cut = True
    world.move("node-0")
    worker = world.state.first_job.active_workers()[1]
    world.end_worker("node-1", worker.status, 1, BUG)
    world.agents["node-0"].cut = False  # its peer still reaches it, so it is not evicted
    world.move("node-1")
    world.wait(5)
    assert world.state.first_job.outcome is None
    world.agents["node-0"].dead = True
    world.settle(1)
    assert world.job.attempt == 2


def test_a_server_may_exit_just_before_its_workers_but_not_long_before():
    world = running(2, "roles", options=PS)
    report(world, "ps/0", exit=0)
    assert world.job.attempt == 1
    report(world, "ps/0", details=RoleStatus(exited_early=True))
    assert world.job.attempt == 2
    assert "exited with status 0" in world.job.diagnosis.summary


def test_roles_move_to_new_nodes_only_if_they_would_use_them():
    world = running(1, "roles", options=PS)
    for nodes in (2, 3):
        world.command(Scale(nodes))
        world.settle(5)
        assert (world.job.attempt, world.view.wanted_ranks) == (2, 2)


def test_a_workers_error_waits_for_the_nodes_to_probe_each_other():
    world = running(2, "roles", options=PS, max_restarts=0)
    report(world, "worker/0", exit=1, tail=BUG)
    world.wait(2)
    world.cuts = {("node-0", "node-1", network) for network in NETWORKS}
    world.settle(8)
    assert (world.job.state, world.job.attempt) == ("running", 2)


@pytest.mark.parametrize(
    ("seconds", "code", "kept"), [(5, 1, False), (700, 1, True), (700, 0, False)]
)
def test_the_sessions_checkpoint_outlives_only_an_mpi_job_that_fails_late(seconds, code, kept):
    world = running(1, "mpi", max_restarts=0)
    world.settle(seconds)
    report(world, 0, exit=code, gone=True)
    if code:  # otherwise the job has already succeeded
        report(world, "mpirun", exit=code, gone=True)
    world.settle(30)
    assert (world.kept_checkpoints, world.removed_checkpoints) == (([1], []) if kept else ([], [1]))
