"""Staging, collecting and releasing, with each race written out as a list of events."""

from dataclasses import replace

import pytest

from clustersession.model.commands import Cancel, Kill, Restart, Scale, Stop
from clustersession.scheduler import files_release, planned_restarts
from clustersession.scheduler.events import Recalled
from clustersession.scheduler.files_state import (
    BackUpCheckpoint,
    Collect,
    Deliver,
    EndProcesses,
    FolderUsed,
    RestoreCheckpoint,
    Stage,
    TransferDone,
    TransferFailed,
    UploadAsked,
)
from tests.unit.world import World


def running(nodes=2, kind="ordinary", folder="copied", allocation=None, **job):
    world = World(nodes, folder=folder, allocation=allocation)
    world.state.capacity = None
    world.run(kind, **job)
    world.settle()
    assert world.job.state == "running"
    return world


def orders(world, node):
    return world.orders[node].workers


def done(world, kind):
    return [task for task in world.disks.done if isinstance(task, kind)]


def said(world, kind):
    return [event.message for event in world.events if event.kind == kind]


def test_a_rank_is_held_until_its_files_are_there_and_then_runs_in_the_copy():
    world = World(1, folder="copied")
    world.disks.stalled = (Stage,)
    world.run()
    world.settle()
    assert [order.staging for order in orders(world, "node-0")] == [True]
    world.disks.stalled = ()
    world.settle()
    assert [(o.staging, o.program.folder) for o in orders(world, "node-0")] == [(False, "/copy")]


@pytest.mark.parametrize(("folder", "transfers"), [("local", 0), ("shared", 2)])
def test_a_folder_that_is_not_copied_costs_one_look_for_each_node_at_most(folder, transfers):
    world = running(folder=folder)
    for _ in range(2):
        world.command(Restart("node-1"))
        world.settle(100)
        world.finish_job()
        world.run()
        world.settle()
    world.command(Stop())
    world.settle()
    assert (world.view.state, len(world.disks.done)) == ("stopped", transfers)


def test_a_job_ends_only_when_its_results_are_home_also_across_a_controllers_death():
    world = running()
    file = world.disks.write("node-1")
    world.disks.stalled = (Collect,)
    world.finish_job()
    world.settle(100)
    assert world.job.state == "running"
    assert "Its results are being fetched from node-" in world.job.reason
    late = list(world.disks.running)
    world.replace_controller()
    for number in late:
        world.event(TransferDone(number))  # an outcome of the dead controller's decides nothing
    assert world.job.state == "running"
    world.disks.stalled = ()
    world.settle()
    assert (world.job.state, world.disks.home) == ("succeeded", {file})


def test_a_fetch_that_fails_is_tried_again_less_and_less_often():
    world = running(nodes=1)
    file = world.disks.write("node-0")
    world.disks.unreachable.add("node-0")
    world.finish_job()
    world.settle()
    pauses = []
    for _ in range(7):
        [transfer] = world.state.files.transfers.values()
        pauses.append(round(transfer.retry_at - world.now, 1))
        world.wait(transfer.retry_at - world.now)
        world.settle()
    assert pauses == [0.5, 1, 2, 4, 8, 15, 15]
    world.disks.unreachable.clear()
    world.settle(16)
    assert (world.job.state, world.disks.home) == ("succeeded", {file})


@pytest.mark.parametrize("cause", ["scale", "kill", "stop", "recall"])
def test_no_node_is_released_before_its_results_are_home(cause):
    world = running()
    file = world.disks.write("node-1")
    world.disks.stalled = (Collect,)
    if cause == "recall":
        world.event(Recalled("node-1", world.now + 120, "it is wanted back"))
    else:
        world.command({"scale": Scale(1), "kill": Kill("node-1"), "stop": Stop()}[cause])
    world.settle(1000)
    assert "node-1" in world.allocated
    assert world.state.nodes["node-1"].detail == "its results are being fetched"
    world.disks.stalled = ()
    world.settle()
    assert "node-1" not in world.allocated
    assert file in world.disks.home


def test_what_cells_wrote_comes_home_at_an_idle_stop():
    world = World(1, folder="copied", idle_timeout=60)
    world.settle()
    world.disks.stalled = (Collect,)
    world.event(FolderUsed("node-0", "/", "/copy"))
    world.disks.on_node["node-0"].add(1)
    world.settle(100)
    assert (world.view.state, world.allocated) == ("stopping", {"node-0"})
    world.disks.stalled = ()
    world.settle()
    assert (world.view.state, world.disks.home) == ("stopped", {1})


def test_the_next_attempt_waits_for_what_the_leaving_node_wrote():
    world = running()
    file = world.disks.write("node-1")
    world.disks.unreachable.add("node-1")
    world.command(Scale(1))
    world.settle(files_release.HOLD_SECONDS / 2)
    assert [order.staging for order in orders(world, "node-0")] == [True]
    world.disks.unreachable.clear()
    world.settle(16)
    assert world.disks.starts[-1].saw == {file}


def test_a_dead_nodes_files_are_served_as_far_as_they_were_copied_and_the_rest_come_later():
    world = running()
    copied = world.disks.write("node-0")
    world.settle(3)
    stranded = world.disks.write("node-0")
    world.disks.unreachable.add("node-0")
    world.agents["node-0"].dead = True
    world.settle()
    assert [start.saw for start in world.disks.starts[-2:]] == [{copied}] * 2
    assert "They are in /copy on node-0." in world.view.left_behind[0]
    world.disks.unreachable.clear()
    world.settle(16)
    assert (world.disks.home, world.view.left_behind) == ({copied, stranded}, ())
    assert "node-0" not in world.state.files.nodes


def test_stop_has_a_last_try_at_a_node_that_was_left_behind():
    world = running()
    file = world.disks.write("node-0")
    world.disks.unreachable.add("node-0")
    world.command(Kill("node-0"))
    world.settle(100)
    world.disks.unreachable.clear()
    world.command(Stop())
    world.settle()
    assert (world.view.state, world.disks.home, world.view.left_behind) == ("stopped", {file}, ())


def test_a_full_disk_is_named_and_holds_up_neither_the_job_nor_stop():
    world = running(nodes=1)
    world.disks.write("node-0")
    world.disks.full.add("node-0")
    world.finish_job()
    world.settle()
    assert world.job.state == "succeeded"
    assert "model.pt: No space left on device" in world.job.warning
    world.command(Stop())
    world.settle()
    assert world.view.state == "stopped"
    assert "No space left on device. They are in /copy on node-0" in world.view.left_behind[0]


@pytest.mark.parametrize(("progressed", "state"), [(False, "stopped"), (True, "stopping")])
def test_a_fetch_that_times_out_holds_stop_only_while_it_gets_on(progressed, state):
    world = running(nodes=1)
    world.disks.write("node-0")
    world.disks.stalled = (Collect,)
    world.command(Stop())
    for _ in range(4):
        world.settle(120)
        for number in list(world.disks.running):
            del world.disks.running[number]
            world.event(TransferFailed(number, "link", "its host stopped answering", progressed))
    assert world.view.state == state


def test_stop_gives_up_on_processes_that_cannot_be_ended():
    world = running(nodes=1)
    world.disks.write("node-0")
    world.disks.stalled = (EndProcesses,)
    world.command(Stop())
    for _ in range(10):
        world.settle(20)
        for number in list(world.disks.running):
            del world.disks.running[number]
            world.event(TransferFailed(number, "file", "ssh: Too many open files"))
    assert world.view.state == "stopped"


def test_results_come_by_themselves_once_there_is_room():
    world = running(nodes=1)
    file = world.disks.write("node-0")
    world.disks.full.add("node-0")
    world.finish_job()
    world.settle(1000)
    assert len(said(world, "output_stranded")) == 1
    world.disks.full.clear()
    world.settle(61)
    assert world.disks.home == {file}


def test_a_rented_disk_outlives_its_node_just_while_it_holds_results():
    world = running(allocation={"disposable": True})
    assert world.disks.kept_disks == {"node-0", "node-1"}
    world.disks.unreachable.add("node-1")
    world.command(Stop())
    world.settle(files_release.HOLD_SECONDS / 2)
    assert world.allocated == {"node-1"}
    world.settle(files_release.HOLD_SECONDS)
    assert (world.view.state, world.disks.kept_disks) == ("stopped", {"node-1"})
    assert "on its disk vol-node-1, which is kept" in world.view.left_behind[0]


@pytest.mark.parametrize("is_writing", [False, True])
def test_a_node_that_is_lost_with_its_disk_warns_only_if_it_was_writing(is_writing):
    world = running(allocation={"disposable": True})
    world.state.files.nodes["node-0"].disk = ""  # as a pod's, which cannot be kept
    world.settle(30)
    if is_writing:
        file = world.disks.write("node-0")
        while file not in world.disks.home:
            world.settle(1)
    world.disks.unreachable.add("node-0")
    world.agents["node-0"].dead = True
    world.settle(30)
    warnings = (world.view.left_behind, said(world, "output_stranded"), world.job.warning)
    assert [bool(each) for each in warnings] == [is_writing] * 3
    assert bool(said(world, "output_unchecked")) != is_writing


def test_files_that_cannot_be_staged_fail_the_job_and_not_the_next():
    world = World(1, folder="copied")
    world.disks.stalled = (Stage,)
    world.run()
    world.settle()
    world.event(TransferFailed(world.disks.running.popitem()[0], "file", "data: Permission denied"))
    world.disks.stalled = ()
    world.run()
    world.settle(20)
    first, second = world.view.jobs
    assert (first.state, second.state) == ("failed", "running")
    assert "data: Permission denied" in first.diagnosis.summary


def test_cancelling_a_job_cancels_its_staging():
    world = World(1, folder="copied")
    world.disks.stalled = (Stage,)
    world.run()
    world.settle()
    assert world.disks.running
    world.command(Cancel(1))
    world.settle()
    assert (world.job.state, world.disks.running) == ("cancelled", {})


def test_an_output_that_no_node_made_is_a_warning():
    world = running(outputs=("model.pt",))
    world.finish_job()
    world.settle()
    assert said(world, "output_missing") == ["Job 1 made no model.pt, which is among its outputs."]


def test_a_later_node_is_owed_the_uploads_and_a_changed_source_goes_to_all():
    world = running()
    world.event(UploadAsked("/data", "data", "/", None))
    assert [task.node for task in world.disks.running.values()] == ["node-0"]
    world.settle()
    world.replace_controller()
    world.disks.stalled, world.disks.fingerprint = (Deliver,), "changed"
    world.command(Scale(3))
    world.settle()
    assert [order.staging for node in world.agents for order in orders(world, node)] == [True] * 3
    world.disks.stalled = ()
    world.settle()
    assert [(task.node, task.again) for task in done(world, Deliver)] == [
        *[("node-0", False), ("node-1", False), ("node-2", False)],
        *[("node-0", True), ("node-1", True)],
    ]
    assert len(world.view.ranks) == 3


def test_a_checkpoint_counts_once_it_is_safe_and_rank_0_is_seated_once_it_has_it():
    world = running(nodes=1, kind="checkpointing")
    [(node, worker)] = world.live_workers()
    world.disks.stalled = (BackUpCheckpoint,)
    world.agents[node].workers[worker.id] = replace(worker, loop=replace(worker.loop, saved=20))
    world.settle()
    world.replace_controller()
    assert world.job.checkpoint_step is None
    world.disks.stalled = (RestoreCheckpoint,)
    world.settle()
    assert world.job.checkpoint_step == 20
    world.command(Kill("node-0", replace=True))
    world.settle(10)
    assert [order.loop_order.seat for order in orders(world, "node-1")] == [None]
    world.disks.stalled = ()
    world.settle()
    assert [order.loop_order.seat.rank for order in orders(world, "node-1")] == [0]


@pytest.mark.parametrize("folder", ["local", "copied"])
@pytest.mark.parametrize("change", [Scale(1), Scale(3), Restart("node-1")])
def test_a_planned_change_says_its_cost_and_stops_no_rank_while_one_saves(folder, change):
    world = running(folder=folder)
    world.saving = {world.live_workers()[0][1].id}
    world.command(change)
    [warning] = said(world, "restart_planned")
    assert "It goes back to its start" in warning
    assert ("changes its global batch" in warning) == isinstance(change, Scale)
    world.settle(planned_restarts.SAVE_SECONDS / 2)
    assert (world.job.attempt, len(world.live_workers())) == (1, 2)
    world.saving.clear()
    world.settle()
    assert (world.job.attempt, said(world, "drain_forced")) == (2, [])


def test_a_save_that_never_ends_does_not_hold_a_change_for_ever():
    world = running(folder="local")
    world.saving = {worker.id for _, worker in world.live_workers()}
    world.command(Scale(1))
    world.settle(planned_restarts.SAVE_SECONDS + 1)
    assert (world.job.attempt, len(said(world, "save_cut_short"))) == (2, 1)


@pytest.mark.parametrize("job", [{"kind": "elastic"}, {"size": (1, 1)}])
def test_a_change_that_restarts_nothing_is_not_warned_of(job):
    world = running(folder="local", **job)
    world.command(Scale(1))
    world.settle()
    assert said(world, "restart_planned") == []
