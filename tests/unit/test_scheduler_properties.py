"""Whatever the order of commands and failures, the scheduler keeps its rules and comes to rest."""

import contextlib

from hypothesis import given
from hypothesis import strategies as st

from clustersession.model.commands import Cancel, Evaluate, Kill, Pause, Restart, Scale, Stop
from clustersession.model.errors import BadInput
from clustersession.model.snapshot import ENDED
from clustersession.protocol import frames
from clustersession.scheduler.files_state import UploadAsked
from clustersession.scheduler.orders import orders_for_nodes
from tests.unit.world import BUG, ECHO, NETWORKS, World

PLANNED = ("move", "move", "move", "settle", "scale", "restart", "pause", "eval", "adopt", "rush")
LOSSES = (*PLANNED, "kill", "replace", "crash", "cut", "heal", "split", "write")
ANYTHING = (*LOSSES, "wait", "signal", "raise", "echo", "run", "cancel", "finish", "misspell")
WITH_FILES = (*ANYTHING, "write", "write", "upload", "fill")
KINDS = st.sampled_from(["ordinary", "elastic", "checkpointing"])
RESUMABLE = st.sampled_from(["ordinary", "checkpointing"])
FOLDERS = st.sampled_from(["local", "shared", "copied", "copied"])
HOSTS = st.sampled_from([{}, {"disposable": True}, {"needs_holder": True}])
SIZES = st.sampled_from([None, None, (1, 4), (2, 2), (2, 3)])


def actions(verbs):
    return st.lists(st.tuples(st.sampled_from(verbs), st.integers(0, 11)), min_size=10, max_size=60)


def act(world, verb, number, fewest=0):
    def pick(choices):
        return list(choices)[number % len(choices)] if choices else None

    node, agent = pick(world.state.nodes) or "node-0", pick(world.agents.values())
    job = 1 + number % world.state.jobs_made
    commands = {
        "scale": Scale(max(fewest, number % 5)),
        "restart": Restart(node),
        "kill": Kill(node),
        "replace": Kill(node, replace=True),
        "misspell": Kill("node-999"),
        "cancel": Cancel(job),
        "pause": Pause(job, number % 2 == 0),
        "eval": Evaluate(job, "1"),
    }
    endings = {"signal": (-9, None), "raise": (1, BUG), "echo": (1, ECHO)}
    others = {
        "move": lambda: world.move(node),
        "settle": world.settle,
        "rush": world.rush,
        "wait": lambda: world.wait(number**2 / 2),
        "adopt": world.replace_controller,
        "split": lambda: world.cuts.add((node, f"node-{number // 3}", NETWORKS[number % 2])),
        "finish": world.finish_job,
        "write": lambda: world.disks.write(node),
        "upload": lambda: world.event(UploadAsked(f"/data-{number % 2}", "data", "/", None)),
        "fill": lambda: world.disks.full.add(node),
        "run": lambda: world.run(pick(["ordinary", "elastic", "checkpointing"])),
    }
    if verb in commands:
        submit(world, commands[verb])
    elif verb in others:
        others[verb]()
    elif verb in endings and (victim := pick(world.live_workers())):
        world.end_worker(*victim, *endings[verb])
    elif verb == "crash" and agent:
        agent.dead = True
    elif verb in ("cut", "heal") and agent:
        agent.cut = verb == "cut"
    check_rules(world)


def submit(world, command):
    before = frames.pack(world.state)
    try:
        world.command(command)
    except BadInput:
        assert frames.pack(world.state) == before, "a refused command changed something"


def check_rules(world):
    view = world.view
    assert view.wanted >= 0
    assert sum(job.state not in (*ENDED, "pending") for job in view.jobs) <= 1
    of_job = [rank for rank in view.ranks if rank.job]
    assert len({(rank.attempt, rank.rank) for rank in of_job}) == len(of_job)
    requested = [h.node for h in world.events if h.kind == "node_requested"]
    assert len(requested) == len(set(requested)), "a node's name was reused"
    attempts = set()
    for orders in orders_for_nodes(world.state, "id").values():
        slots = [(worker.label.job == 0, worker.local_rank) for worker in orders.workers]
        assert len(slots) == len(set(slots)), "two workers share a GPU"
        attempts |= {w.label.attempt for w in orders.workers if w.program.target == "ordinary"}
    assert len(attempts) <= 1, "two attempts of an ordinary job overlap"


def calm_down(world, nodes):
    world.cuts.clear()
    for agent in world.agents.values():
        agent.cut = False
    with contextlib.suppress(BadInput):
        world.command(Pause(1, False))
    world.settle(24)
    world.command(Scale(nodes))
    world.settle(24)


def started(kind, size, ranks, folder, hosts=None):
    world = World(3, ranks, folder, hosts)
    world.run(kind, size=size)
    return world


@given(KINDS, SIZES, st.integers(1, 2), FOLDERS, HOSTS, actions(WITH_FILES), st.booleans())
def test_stop_releases_everything_and_loses_no_result(
    kind, size, ranks, folder, hosts, steps, heal
):
    world = started(kind, size, ranks, folder, hosts)
    for step in steps:
        act(world, *step)
    for agent in world.agents.values():
        agent.cut &= not heal
    world.command(Stop())
    world.settle(2000)
    assert world.view.state == "stopped"
    assert all(job.state in ENDED for job in world.view.jobs)
    assert not world.allocated
    assert not world.agents
    for node, results in world.disks.on_node.items():
        assert results <= world.disks.home or any(node in m for m in world.view.left_behind)
    assert not world.disks.running


@given(KINDS, SIZES, st.integers(1, 2), FOLDERS, actions(WITH_FILES))
def test_every_job_comes_to_an_end(kind, size, ranks, folder, steps):
    world = started(kind, size, ranks, folder)
    for step in steps:
        act(world, *step)
    for job in list(world.state.jobs):
        calm_down(world, 3)
        with contextlib.suppress(BadInput):
            world.command(Pause(job.id, False))
        world.settle()
        world.finish_job()
    calm_down(world, 3)
    assert [node.state for node in world.view.nodes] == ["ready"] * 3
    assert all(job.state in ENDED for job in world.view.jobs)
    assert all(job.diagnosis for job in world.view.jobs if job.state == "failed")


@given(RESUMABLE, SIZES, st.integers(1, 2), FOLDERS, actions(LOSSES))
def test_lost_nodes_and_changes_never_fail_a_job(kind, size, ranks, folder, steps):
    world = World(3, ranks, folder)
    world.run(kind, size=size, max_restarts=0)
    for step in steps:
        act(world, *step)
    calm_down(world, 4)
    assert world.job.state == "running"
    assert [rank.rank for rank in world.view.ranks] == list(range(ranks * (size or (4, 4))[1]))
    assert world.job.edit == world.kinds().count("eval")
    world.finish_job()
    world.settle()
    assert world.job.state == "succeeded"


@given(st.integers(1, 2), FOLDERS, actions(PLANNED))
def test_planned_changes_break_no_step_and_keep_a_holder(ranks, folder, steps):
    world = started("elastic", None, ranks, folder)
    world.settle()
    for verb, number in steps:
        act(world, verb, number, fewest=2)
        assert not world.state.jobs[0].elastic.broken
    calm_down(world, 3)
    assert world.job.state == "running"


@given(SIZES, actions((*PLANNED, "write", "write", "replace", "upload", "wait")))
def test_each_attempt_starts_from_all_that_the_last_one_wrote(size, steps):
    world = started("ordinary", size, 1, "copied")
    for verb, number in steps:
        act(world, verb, number, fewest=2)
    calm_down(world, 3)
    assert world.disks.starts
    for start in world.disks.starts:
        assert start.saw >= start.written_by_earlier_attempts
