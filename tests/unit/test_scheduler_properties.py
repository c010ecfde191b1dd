"""Whatever the order of commands and failures, the scheduler keeps its rules and comes to rest."""

import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st

from clustersession.model.commands import Cancel, Evaluate, Kill, Pause, Restart, Scale, Stop
from clustersession.model.errors import BadInput
from clustersession.model.snapshot import ENDED
from clustersession.protocol import frames
from clustersession.scheduler.files_state import UploadAsked
from clustersession.scheduler.orders import Orders
from tests.unit.world import BUG, ECHO, NETWORKS, World

PLANNED = ("move", "move", "move", "settle", "scale", "restart", "pause", "eval", "adopt", "rush")
LOSSES = (*PLANNED, "kill", "replace", "crash", "cut", "heal", "split", "write")
ANYTHING = (*LOSSES, "wait", "signal", "raise", "echo", "run", "cancel", "finish", "misspell")
WITH_FILES = (*ANYTHING, "write", "write", "upload", "fill")
KINDS = st.sampled_from(["ordinary", "elastic", "checkpointing"])
RESUMABLE = st.sampled_from(["ordinary", "checkpointing"])
FOLDERS = st.sampled_from(["local", "shared", "copied", "copied"])
HOSTS = st.sampled_from([{}, {"disposable": True}, {"needs_holder": True}])
SPARES = st.sampled_from([0, 0, 1, 2])
SIZES = st.sampled_from([None, None, (1, 4), (2, 2), (2, 3), (1, 1)])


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
        "run": lambda: run_another(world, pick(["ordinary", "elastic", "checkpointing"]), number),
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


def run_another(world, kind, number):
    with contextlib.suppress(BadInput):  # the session is too small for it
        world.run(kind, size=[None, (1, 1), (1, 1), (2, 2), (1, 2)][number % 5])


def submit(world, command):
    before = frames.pack(world.state)
    try:
        world.command(command)
    except BadInput:
        assert frames.pack(world.state) == before, "a refused command changed something"


def check_rules(world):
    view = world.view
    assert view.wanted >= 0
    check_sharing(world.state, view)
    of_job = [rank for rank in view.ranks if rank.job]
    assert len({(rank.job, rank.attempt, rank.rank) for rank in of_job}) == len(of_job)
    requested = [h.node for h in world.events if h.kind == "node_requested"]
    assert len(requested) == len(set(requested)), "a node's name was reused"
    attempts = set()
    assert world.stored_state() == world.state
    assert world.orders == Orders("id").for_nodes(world.state)
    for orders in world.orders.values():
        slots = [(worker.label.job == 0, worker.local_rank) for worker in orders.workers]
        assert len(slots) == len(set(slots)), "two workers share a GPU"
        labels = [w.label for w in orders.workers if w.label.job]
        assert len({label.job for label in labels}) <= 1, "two jobs share a node"
        ordinary = (w.label for w in orders.workers if w.program.target == "ordinary")
        attempts |= {(label.job, label.attempt) for label in ordinary}
    assert len(attempts) == len(dict(attempts)), "two attempts of an ordinary job overlap"


def check_sharing(state, view):
    running = state.running_jobs
    assert sum(job.share for job in running) <= state.wanted
    assert all(job.share >= 0 for job in running)
    assert len(running) == 1 or all(job.spec.size for job in running)
    queue = [job for job in view.jobs if job.queue_position]
    assert [job.queue_position for job in queue] == list(range(1, len(queue) + 1))
    assert all(job.state == "pending" and job.reason for job in queue)
    assert all(job.id < queue[0].id for job in running if queue), "a job has jumped the queue"


def calm_down(world, nodes):
    world.cuts.clear()
    for agent in world.agents.values():
        agent.cut = False
    with contextlib.suppress(BadInput):
        world.command(Pause(1, False))
    world.settle(24)
    world.command(Scale(nodes))
    world.settle(24)


def started(kind, size, ranks, folder, hosts=None, spares=0):
    world = World(3, ranks, folder, hosts, spares=spares)
    world.run(kind, size=size)
    return world


@given(KINDS, SIZES, st.integers(1, 2), FOLDERS, HOSTS, SPARES, actions(WITH_FILES), st.booleans())
def test_stop_releases_everything_and_loses_no_result(
    kind, size, ranks, folder, hosts, spares, steps, heal
):
    world = started(kind, size, ranks, folder, hosts, spares)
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


@given(KINDS, SIZES, st.integers(1, 2), FOLDERS, SPARES, actions(WITH_FILES))
def test_every_job_comes_to_an_end(kind, size, ranks, folder, spares, steps):
    world = started(kind, size, ranks, folder, spares=spares)
    for step in steps:
        act(world, *step)
    for job in list(world.state.jobs):
        calm_down(world, 3)
        with contextlib.suppress(BadInput):
            world.command(Pause(job.id, False))
        world.settle()
        world.finish_job()
    calm_down(world, 3)
    assert sorted(node.state for node in world.view.nodes) == ["ready"] * 3 + ["spare"] * spares
    assert all(job.state in ENDED for job in world.view.jobs)
    assert all(job.diagnosis for job in world.view.jobs if job.state == "failed")


@given(RESUMABLE, SIZES, st.integers(1, 2), FOLDERS, SPARES, actions(LOSSES))
def test_lost_nodes_and_changes_never_fail_a_job(kind, size, ranks, folder, spares, steps):
    world = World(3, ranks, folder, spares=spares)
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


@given(st.integers(1, 2), FOLDERS, SPARES, actions(PLANNED))
def test_planned_changes_break_no_step_and_keep_a_holder(ranks, folder, spares, steps):
    world = started("elastic", None, ranks, folder, spares=spares)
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


NEIGHBOURS = st.lists(
    st.tuples(RESUMABLE, st.sampled_from([(1, 1), (2, 2), (1, 2), (2, 3)])), min_size=2, max_size=4
)
FEWER = settings(max_examples=settings.default.max_examples // 4)  # each runs several jobs


@FEWER
@given(NEIGHBOURS, FOLDERS, actions(LOSSES))
def test_jobs_side_by_side_all_succeed_through_lost_nodes_and_changes(jobs, folder, steps):
    world = World(4, 1, folder)
    for kind, size in jobs:
        world.run(kind, size=size, max_restarts=0)
    for step in steps:
        act(world, *step)
    for job in world.state.jobs:
        submit(world, Pause(job.id, False))
    calm_down(world, 3)
    for _ in jobs:
        world.finish_job()
        world.settle()
    assert [job.state for job in world.view.jobs] == ["succeeded"] * len(jobs)


@FEWER
@given(
    RESUMABLE,
    st.sampled_from([(1, 1), (2, 2), (1, 3)]),
    KINDS,
    FOLDERS,
    actions(("move", "settle", "rush", "adopt", "kill", "replace", "restart", "crash", "signal")),
)
def test_what_befalls_one_jobs_nodes_never_touches_another(kind, size, other, folder, steps):
    world = World(5, 1, folder)
    world.run(other, size=(2, 2))
    world.settle()
    world.run(kind, size=size)
    world.run(kind, size=(1, 1))
    world.settle()
    before = [rank for rank in world.view.ranks if rank.job == 1]
    for verb, number in steps:
        victims = [name for name in world.state.nodes if name not in world.view.jobs[0].nodes]
        if verb in ("move", "settle", "rush", "adopt"):
            act(world, verb, number)
        elif victims:
            harm(world, verb, victims[number % len(victims)])
    world.settle(24)
    assert [rank for rank in world.view.ranks if rank.job == 1] == before
    assert {e.kind for e in world.events if e.job == 1} <= {"job_submitted", "attempt"}


def harm(world, verb, node):
    commands = {"kill": Kill(node), "replace": Kill(node, True), "restart": Restart(node)}
    if verb in commands:
        submit(world, commands[verb])
    elif verb == "crash" and node in world.agents:
        world.agents[node].dead = True
    elif verb == "signal":
        for victim in [each for each in world.live_workers() if each[0] == node]:
            world.end_worker(*victim, -9)
    check_rules(world)
