"""When a node that is leaving may go. One that holds results is held until they are fetched.

It cannot be held for ever, since it costs money and `stop` must end. Then it is released with its
files left in place, or with its disk kept, and users are told where they are.
"""

from collections.abc import Iterator

from clustersession.model.orders import NO_JOB
from clustersession.scheduler.files_outcomes import SHORTEST_INTERVAL
from clustersession.scheduler.files_state import (
    Collect,
    EndProcesses,
    FileTask,
    JobCopy,
    KeepDisk,
    NodeFiles,
    Transfer,
)
from clustersession.scheduler.state import Node, State
from clustersession.scheduler.turn import Release, Turn

# For how long a node that does not answer is held, from the first try that failed.
HOLD_SECONDS = 60.0
ABRUPT_HOLD_SECONDS = 10.0  # it was lost or killed, and a replacement may need its place
LAST_CHANCE_HOLD_SECONDS = 600.0  # a batch job's nodes cannot be reached again
_LATE_FETCH_SECONDS = 5.0  # a fetch that has taken longer may have been of a large file


def is_leaving(state: State, name: str) -> bool:
    return name not in state.nodes or state.nodes[name].phase == "releasing"


def is_done(state: State) -> bool:
    """Whether a session that has released its nodes has nothing more to fetch."""
    return not any(files.left_behind for files in state.files.nodes.values())


def note_abrupt_end(state: State, name: str) -> None:
    """An ended job has nothing to wait for but its results, so their node is held as usual."""
    job = state.job_on(name)
    if name in state.files.nodes and not (job and job.outcome):
        state.files.nodes[name].abrupt = True


def link_failure(state: State, name: str) -> Transfer | None:
    """The transfer that has been failing longest because the node does not answer."""
    failing = (
        transfer
        for transfer in state.files.transfers.values()
        if transfer.task.node == name
        and transfer.cause
        and (transfer.cause != "file" or isinstance(transfer.task, EndProcesses))
        and not isinstance(transfer.task, KeepDisk)
    )
    return min(failing, key=lambda transfer: transfer.failing_since, default=None)


def review(turn: Turn) -> list[FileTask]:
    """Release the nodes that may go, and return the tasks that the others wait for."""
    state, files = turn.state, turn.state.files
    released = set(files.released)
    for node in state.nodes.values():
        if node.phase == "releasing" and node.name not in released:
            _release_if_safe(turn, node)
    for name in [name for name in files.nodes if name not in state.nodes and state.stopping]:
        _try_a_last_time(turn, name)
    return [task for name, each in files.nodes.items() for task in _tasks(state, name, each)]


def forget(state: State, name: str) -> None:
    """The provider has the node back."""
    files = state.files.nodes.get(name)
    if name in state.files.released:
        state.files.released.remove(name)
    if files and not (files.left_behind and _stays_within_reach(files) and not files.last_try):
        del state.files.nodes[name]


def _try_a_last_time(turn: Turn, name: str) -> None:
    files = turn.state.files
    own = [(key, each) for key, each in files.transfers.items() if each.task.node == name]
    failed = [key for key, transfer in own if transfer.retry_at is not None]
    if not files.nodes[name].last_try:
        files.nodes[name].last_try = True
        for key in failed:
            del files.transfers[key]
    elif failed:
        del files.nodes[name]
        turn.wake_at = turn.now


def _tasks(state: State, name: str, files: NodeFiles) -> Iterator[FileTask]:
    if files.allocation.disposable and _disk_is_unsettled(state, name, files):
        yield KeepDisk(name, files.has_results)
    if files.has_results and is_leaving(state, name) and not files.processes_ended:
        yield EndProcesses(name, keep_files=True)
    if files.left_behind and not files.has_results:
        yield EndProcesses(name, keep_files=False)


def _disk_is_unsettled(state: State, name: str, files: NodeFiles) -> bool:
    """A call that is under way, or whose answer was lost, may have changed it."""
    return files.disk_kept != files.has_results or bool(state.files.transfer(KeepDisk, name))


def _release_if_safe(turn: Turn, node: Node) -> None:
    state, files = turn.state, turn.state.files.nodes.get(node.name)
    reason = None
    if files and files.has_results and (reason := _reason_to_give_up(turn, node, files)) is None:
        node.detail = "its results are being fetched"
        return
    if files and files.allocation.disposable and _disk_is_unsettled(state, node.name, files):
        call = state.files.transfer(KeepDisk, node.name)
        if not (call and call.failures and call.task == KeepDisk(node.name, files.has_results)):
            return
    if files and reason:
        _leave_behind(turn, node.name, files, reason)
    node.detail = ""
    state.files.released.append(node.name)
    turn.effects.append(Release(node.name, keep_files=reason is not None))


def _reason_to_give_up(turn: Turn, node: Node, files: NodeFiles) -> str | None:
    state = turn.state
    if failure := link_failure(state, node.name):
        if failure.cause == "gone" or turn.passed(failure.failing_since + _hold_seconds(files)):
            # A try that is under way may be a long one that is going well.
            is_fetching = isinstance(failure.task, Collect) and failure.retry_at is None
            return None if is_fetching else failure.reason
        return None
    problems = [copy.problem for copy in files.copies if copy.has_results]
    return problems[0] if files.processes_ended and all(problems) else None


def _hold_seconds(files: NodeFiles) -> float:
    if files.abrupt:
        return 0.0 if _stays_within_reach(files) else ABRUPT_HOLD_SECONDS
    return LAST_CHANCE_HOLD_SECONDS if files.allocation.needs_holder else HOLD_SECONDS


def _stays_within_reach(files: NodeFiles) -> bool:
    return not (files.allocation.disposable or files.allocation.needs_holder)


def _leave_behind(turn: Turn, name: str, files: NodeFiles, reason: str) -> None:
    state = turn.state
    files.left_behind, files.last_try = True, state.stopping
    copies = [copy for copy in files.copies if copy.has_results]
    whose = " and ".join(
        dict.fromkeys("cells" if copy.job == NO_JOB else f"job {copy.job}" for copy in copies)
    )
    paths = " and ".join(dict.fromkeys(files.paths.get(c.folder, c.folder) for c in copies))
    if not files.allocation.disposable:
        fate = f"They are in {paths} on {files.allocation.host}."
    elif files.disk_kept and files.disk:
        fate = f"They are in {paths} on its disk {files.disk}, which is kept and costs money."
    elif all(_wrote_nothing_new(state, name, copy) for copy in copies):
        message = (
            f"{name} had no new files of {whose} when it was last checked, seconds before its "
            "end. Any that came after that are gone with it."
        )
        turn.note("output_unchecked", message, name, copies[-1].job or None)
        return
    else:
        fate = "What was not fetched earlier is lost with it."
    message = f"The latest results of {whose} could not be fetched from {name}: {reason}. {fate}"
    state.files.left_behind[name] = message
    for job in state.running_jobs:
        if any(copy.job == job.id for copy in copies):
            job.warning = message
    turn.note("output_stranded", message, name, copies[-1].job or None)


def _wrote_nothing_new(state: State, name: str, copy: JobCopy) -> bool:
    """Whether its job goes on, its last fetch found no file, and the next was not overdue."""
    failure, job = link_failure(state, name), state.job(copy.job)
    if failure is None or job is None or job.outcome or copy.problem:
        return False
    is_overdue = failure.failing_since > copy.fetch_at + _LATE_FETCH_SECONDS
    return copy.interval > SHORTEST_INTERVAL and not is_overdue
