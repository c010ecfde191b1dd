"""Commands change what is wanted. Every check comes before any change."""

from clustersession.model.commands import (
    AnswerPrompt,
    Cancel,
    Chaos,
    Command,
    Evaluate,
    InterruptEdit,
    JobCommand,
    Kill,
    Pause,
    Restart,
    Run,
    Scale,
    StartDebugLog,
    Stop,
    TakeProfile,
)
from clustersession.model.errors import BadInput
from clustersession.model.orders import Edit
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.specs import JobSpec
from clustersession.model.words import counted
from clustersession.scheduler import attempts, debugging, files_release, nodes
from clustersession.scheduler.policy import policy_of
from clustersession.scheduler.state import ChaosSchedule, Drain, Elastic, JobRecord, Node, State
from clustersession.scheduler.turn import Turn


def obey(turn: Turn, command: Command) -> int:
    state = turn.state
    if state.stopping and not isinstance(command, Stop | Cancel | Kill):
        raise BadInput(f"Session {state.spec.name!r} has been stopped; start a new one.")
    if isinstance(command, JobCommand):
        return _about_job(turn, command)
    match command:
        case Scale(wanted):
            _scale(turn, wanted)
        case Kill(name, replace):
            _kill(turn, name, replace)
        case Restart(name):
            return _restart(turn, name)
        case Stop():
            nodes.stop_session(turn, "The session is stopping, on request.")
        case Chaos():
            state.chaos = (
                None if command.count == 0 else ChaosSchedule(command, turn.now + command.every)
            )
        case StartDebugLog():
            state.debug = True
        case RuntimeData():
            policy_of(command.runtime).obey(turn, command)
    return 0


def _about_job(turn: Turn, command: JobCommand) -> int:
    state = turn.state
    match command:
        case Run(spec):
            return _run(turn, spec)
        case Cancel(job):
            if record := _job(state, job):
                attempts.conclude(turn, record, "cancelled")
        case Pause(job, paused):
            _pause(turn, _live_job(state, job), paused)
        case Evaluate(job, code, shows):
            loop = _loop(state, job)
            loop.edits.append(Edit(loop.edits_done + len(loop.edits) + 1, code, shows))
            turn.note("eval", f"Job {job} runs this on every rank: {code[:200]}", job=job)
            return loop.edits[-1].id
        case InterruptEdit(job, edit):
            _loop(state, job).interrupted_edit = edit
        case AnswerPrompt(job):
            debugging.answer(turn, _live_job(state, job), command)
        case TakeProfile(job):
            return debugging.take_profile(turn, _live_job(state, job), command)
    return 0


def _pause(turn: Turn, job: JobRecord, paused: bool) -> None:
    is_resumed = not paused and debugging.continue_all(turn, job)
    if job.elastic or not is_resumed:
        attempts.direct(_loop(turn.state, job.id), paused=paused)
    message = "pauses after its current step" if paused else "goes on"
    turn.note("pause" if paused else "resume", f"Job {job.id} {message}.", job=job.id)


def _scale(turn: Turn, wanted: int) -> None:
    state = turn.state
    if wanted < 0:
        raise BadInput(f"A session cannot have {wanted} nodes.")
    if state.capacity and wanted > state.capacity.nodes:
        raise BadInput(f"Cannot have {counted(wanted, 'node')}: {state.capacity.reason}.")
    if state.capacity and wanted > state.capacity.nodes - len(state.set_aside):
        aside = f"{', '.join(state.set_aside)} {'is' if len(state.set_aside) == 1 else 'are'}"
        raise BadInput(
            f"Cannot have {counted(wanted, 'node')}: {state.capacity.reason}, and {aside} set "
            "aside for failing. A new session would try all again."
        )
    if wanted != state.wanted:
        turn.changes_nodes = turn.is_scaling = True
        turn.note("scale", f"Scaling from {state.wanted} to {counted(wanted, 'node')}.")
    state.wanted = wanted
    state.unreplaced = state.spares_given_up = state.boot_failures = 0
    state.problem = None


def _kill(turn: Turn, name: str, replace: bool) -> None:
    node = _node(turn.state, name)
    if node is None or node.phase == "releasing":
        return
    if node.staying and not replace and node.spare:
        turn.state.spares_given_up += 1
    elif node.staying and not replace:
        turn.state.wanted -= 1
        if (job := turn.state.job_on(name)) and name in job.nodes:
            job.share -= 1
    follows = ", and will be replaced" if replace and node.staying else ""
    turn.note("kill", f"{name} was killed on request{follows}.", name)
    files_release.note_abrupt_end(turn.state, name)
    nodes.release(turn, node, f"{name} was killed")


def _restart(turn: Turn, name: str) -> int:
    node = _node(turn.state, name)
    if node is None or not node.staying:
        raise BadInput(
            f"{name} has been released and cannot be restarted; scale up for a new node."
        )
    if node.phase == "requested":
        return node.boot - 1  # it has no processes yet
    if node.drain is None:
        turn.note("restart", f"{name} is restarting, on request.", name)
        node.drain, turn.changes_nodes = Drain("restart", turn.now), not node.spare
    return node.boot


def _run(turn: Turn, spec: JobSpec) -> int:
    state, policy = turn.state, policy_of(spec.runtime)
    if spec.size and spec.size[0] > state.wanted:
        raise BadInput(
            f"The job needs {counted(spec.size[0], 'node')}, but session {state.spec.name!r} "
            f"has {state.wanted}; scale it up first."
        )
    for node in state.nodes.values():
        if node.facts and 0 < node.facts.gpus < (spec.ranks_per_node or 0):
            raise BadInput(
                f"{spec.ranks_per_node} ranks a node need a GPU each, "
                f"but {node.name} has {node.facts.gpus}."
            )
    job = JobRecord(state.jobs_made + 1, spec)
    state.jobs.append(job)
    policy.submitted(turn, job)
    turn.note("job_submitted", f"Job {job.id} ({spec.name}) was submitted.", job=job.id)
    return job.id


def _node(state: State, name: str) -> Node | None:
    """The node, or None if it is gone. A name that never was is refused."""
    if name not in state.nodes and name not in map(nodes.name_of, range(state.nodes_made)):
        known = ", ".join(state.nodes) or "none"
        raise BadInput(f"Session {state.spec.name!r} has no node {name!r}; its nodes are: {known}.")
    return state.nodes.get(name)


def _job(state: State, job: int) -> JobRecord | None:
    """The job, or None if it has been archived. A number that never was is refused."""
    if not 1 <= job <= state.jobs_made:
        raise BadInput(f"Session {state.spec.name!r} has no job {job}.")
    return state.job(job)


def _live_job(state: State, job_id: int) -> JobRecord:
    job = _job(state, job_id)
    if job is None:
        raise BadInput(f"Job {job_id} has already ended.")
    if job.outcome:
        raise BadInput(f"Job {job.id} has already ended ({job.outcome}).")
    return job


def _loop(state: State, job_id: int) -> Elastic:
    job = _live_job(state, job_id)
    if job.elastic is None:
        raise BadInput(f"Job {job.id} is not in an elastic loop, so it has no step boundary.")
    return job.elastic
