"""A job that hangs counts as idle."""

from clustersession.model.snapshot import Diagnosis
from clustersession.scheduler.events import Alarmed
from tests.unit.world import World


def alarmed(kind, **settings):
    world = World(1, idle_timeout=1000)
    world.run(**settings)
    world.settle(5000)
    world.event(Alarmed(1, 1, Diagnosis(kind, 0, "node-0", "Rank 0 is behind.")))
    return world


def test_progress_before_the_limit_takes_the_warning_back():
    world = alarmed("hang")
    world.settle(900)
    assert "Job 1 hangs" in world.job.warning
    world.event(Alarmed(1, 1, None))
    world.settle(5000)
    assert (world.view.state, world.job.warning) == ("ready", "")


def test_the_limit_runs_from_the_diagnosis():
    world = alarmed("hang")
    world.settle(999)
    assert world.view.state == "ready"
    world.settle(100)
    assert (world.view.state, world.job.why.kind) == ("stopped", "hang")


def test_a_straggler_or_a_hang_with_its_own_timeout_is_not_idle():
    for world in (alarmed("straggler"), alarmed("hang", hang_timeout=10_000)):
        world.settle(5000)
        assert world.view.state == "ready"
