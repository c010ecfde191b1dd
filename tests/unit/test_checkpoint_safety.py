"""Checkpoints that cannot be written or read, and files and flags that a stranger may have made."""

import argparse
import os
from datetime import timedelta

import pytest
import torch.distributed as dist

import clustersession as cs
from clustersession.elastic.group import Group
from clustersession.host.trust import reason_to_distrust
from clustersession.model.commands import Cancel, Restart, Scale
from clustersession.model.orders import Seat
from clustersession.rank import signatures
from tests.exposure import STRANGER, needs_root
from tests.unit.test_elastic_loop import make_loop, run
from tests.unit.world import World


def unable_to_save():
    world = World(1)
    world.run("checkpointing")
    world.settle()
    world.save_error = "The disk is full."
    return world


def test_the_only_holder_stays_until_it_has_saved():
    world = unable_to_save()
    world.command(Restart("node-0"))
    world.settle(5000)
    assert (world.state.nodes["node-0"].boot, world.job.diagnosis.kind) == (1, "checkpoint_failed")
    world.save_error = ""
    world.settle(5)
    assert (world.state.nodes["node-0"].boot, world.job.diagnosis) == (2, None)


def test_a_holder_that_cannot_save_is_called_back_for_a_new_node():
    world = unable_to_save()
    world.command(Scale(0))
    world.settle(5000)
    assert "node-0 stays" in world.job.reason
    world.command(Scale(1))
    assert world.state.worker(1).leaving is None


def test_a_cancelled_job_fails_if_its_last_checkpoint_does():
    world = unable_to_save()
    world.command(Cancel(1))
    world.settle()
    assert (world.job.state, world.job.diagnosis.summary) == ("failed", "The disk is full.")


def test_a_failed_final_write_is_an_error(tmp_path):
    loop, _, _ = make_loop(checkpoint=tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    with pytest.raises(cs.CheckpointError, match="could not be written"):
        run(loop, 1)


def test_an_unreadable_checkpoint_is_not_passed_over(tmp_path):
    run(make_loop(checkpoint=tmp_path, checkpoint_every=1)[0], 2)
    newest = max(tmp_path.iterdir())
    newest.unlink()
    newest.mkdir()
    with pytest.raises(cs.CheckpointError, match="no sign of damage"):
        run(make_loop(checkpoint=tmp_path, resume="always")[0], 3)


def test_objects_are_unpickled_only_from_a_file_that_no_stranger_can_write(tmp_path):
    run(make_loop(checkpoint=tmp_path, state={"options": argparse.Namespace(a=1)})[0], 1)
    [file] = tmp_path.iterdir()
    file.chmod(0o666)
    with pytest.raises(cs.CheckpointError, match="could run code"):
        run(make_loop(checkpoint=tmp_path, resume="always")[0], 2)
    file.chmod(0o644)
    loop, _, _ = make_loop(checkpoint=tmp_path, resume="always")
    assert (run(loop, 2), loop.state["options"].a) == ([1], 1)


@needs_root
@pytest.mark.parametrize(("mode", "trusted"), [(0o1777, False), (0o775, False), (0o2775, True)])
def test_every_folder_behind_a_link_is_checked(tmp_path, mode, trusted):
    theirs = tmp_path / "shared/theirs"
    theirs.mkdir(parents=True)
    (theirs / "file").touch()
    (tmp_path / "link").symlink_to("shared/theirs/file")
    os.chown(theirs, STRANGER, STRANGER)
    os.chown(theirs.parent, 0, STRANGER)
    theirs.parent.chmod(mode)
    assert (reason_to_distrust(tmp_path / "link") is None) == trusted


def test_a_member_without_the_sessions_key_counts_for_nothing(monkeypatch):
    store = dist.HashStore()

    def member(rank):
        return Group(Seat(1, rank, 2, "", 1), lambda _: store, timedelta(seconds=1))

    member(1).all_arrive("stop", 0)
    member(1).meets_at(4)
    monkeypatch.setattr(signatures, "_key", lambda: b"the session's")
    first, second = member(0), member(1)
    assert not any([first.all_arrive("stop", 0), first.meets_at(4), first.meets_at(5)])
    assert second.all_arrive("stop", 0)
    assert [second.meets_at(5), first.meets_at(6), second.meets_at(6)] == [False, True, True]
