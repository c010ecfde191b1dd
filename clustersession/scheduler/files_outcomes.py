"""What the end of a transfer changes."""

import logging

from clustersession.model.orders import NO_JOB
from clustersession.scheduler import files_uploads
from clustersession.scheduler.files_state import (
    BackUpCheckpoint,
    Collect,
    Deliver,
    EndProcesses,
    FileEvent,
    FolderUsed,
    JobCopy,
    JobTask,
    KeepDisk,
    NodeFiles,
    RestoreCheckpoint,
    Stage,
    Transfer,
    TransferDone,
    TransferFailed,
    UploadAsked,
    UploadWithdrawn,
    key_of,
)
from clustersession.scheduler.state import JobRecord
from clustersession.scheduler.turn import Turn

# Between the fetches from a node whose ranks are running. It grows while they write nothing.
SHORTEST_INTERVAL, LONGEST_INTERVAL = 2.0, 10.0
_REST_PER_SECOND = 2.0  # after a long fetch, so that it does not hog the node's disk and link
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0
_LONGEST_FILE_PAUSE = 60.0
_log = logging.getLogger(__name__)


def observe(turn: Turn, event: FileEvent) -> None:
    files = turn.state.files
    match event:
        case UploadAsked():
            files_uploads.add(turn, event)
        case UploadWithdrawn(upload):
            files_uploads.withdraw(turn.state, upload)
        case FolderUsed(node) if node in files.nodes:
            _folder_used(turn, files.nodes[node], event)
        case TransferDone() | TransferFailed():
            transfer = next((t for t in files.transfers.values() if t.id == event.id), None)
            if transfer is None or transfer.task.node not in files.nodes:
                return  # it was cancelled
            if isinstance(event, TransferDone):
                del files.transfers[key_of(transfer.task)]
                _done(turn, transfer, event)
            else:
                _failed(turn, transfer, event)


def adopt(turn: Turn) -> None:
    """What the last controller had under way died with it, and links may work again by now."""
    turn.state.files.released.clear()
    for transfer in turn.state.files.transfers.values():
        transfer.retry_at, transfer.failing_since = turn.now, turn.now


def note_saved(turn: Turn, job: JobRecord, steps: int) -> None:
    if job.elastic and steps != job.elastic.saved:
        job.elastic.saved, job.elastic.saved_at = steps, turn.now
        if not job.elastic.kept_in:  # those come too often for the timeline
            turn.note(
                "checkpoint", f"Job {job.id} saved a checkpoint of {steps} steps.", job=job.id
            )


def _folder_used(turn: Turn, files: NodeFiles, event: FolderUsed) -> None:
    files.paths[event.folder] = event.path
    if event.path != event.folder:
        if (copy := files.copy_for(NO_JOB, event.folder)) is None:
            files.copies.append(copy := JobCopy(NO_JOB, event.folder))
        copy.has_results, copy.interval = True, SHORTEST_INTERVAL
        copy.fetch_at = turn.now + copy.interval


def _done(turn: Turn, transfer: Transfer, done: TransferDone) -> None:
    task, state = transfer.task, turn.state
    files = state.files.nodes[task.node]
    match task:
        case Deliver():
            files_uploads.delivered(turn, task, done.fingerprint)
        case KeepDisk(keep=keep):
            files.disk_kept, files.disk = keep, done.disk
        case EndProcesses(keep_files=True):
            files.processes_ended = True
            for copy in files.copies:
                copy.problem = None  # it gets one more try
        case EndProcesses():
            del state.files.nodes[task.node]
        case _ if found := files.copy_for(task.job, task.folder):
            _job_task_done(turn, transfer, task, found, done)


def _job_task_done(
    turn: Turn, transfer: Transfer, task: JobTask, copy: JobCopy, done: TransferDone
) -> None:
    files, job = turn.state.files.nodes[task.node], turn.state.job(task.job)
    if job and not job.done and done.saved is not None:
        note_saved(turn, job, done.saved)
    match task:
        case Stage(version=version):
            files.paths[task.folder] = done.path
            copy.staged, copy.refusal = version, None
            copy.collected = max(copy.collected, version)
        case BackUpCheckpoint(steps=steps):
            copy.backed_up = steps
        case RestoreCheckpoint(attempt=attempt):
            copy.restored = attempt
        case Collect():
            _collected(turn, transfer, task, copy, done)


def _collected(
    turn: Turn, transfer: Transfer, task: Collect, copy: JobCopy, done: TransferDone
) -> None:
    files = turn.state.files.nodes[task.node]
    copy.collected = max(copy.collected, task.version)
    if task.final:
        copy.has_results, copy.missing = False, done.missing
    longer = min(1.5 * copy.interval, LONGEST_INTERVAL)
    copy.interval = SHORTEST_INTERVAL if done.files else longer
    rest = min(_REST_PER_SECOND * (turn.now - transfer.started_at), _LONGEST_FILE_PAUSE)
    copy.fetch_at = turn.now + max(copy.interval, rest)
    if files.left_behind and not files.has_results:
        turn.state.files.left_behind.pop(task.node, None)
    if (files.left_behind and not files.has_results) or transfer.cause == "file":
        message = f"The results that were still on {task.node} have now been fetched."
        turn.note("output_recovered", message, task.node, task.job or None)
        job = turn.state.job(task.job)
        if job and not job.done and "could not be fetched" in job.warning:
            job.warning = ""
    copy.problem = None


def _failed(turn: Turn, transfer: Transfer, failure: TransferFailed) -> None:
    task, reason = transfer.task, failure.reason.rstrip(".")
    files, is_news = turn.state.files.nodes[task.node], reason != transfer.reason
    _log.debug("%s failed (%s): %s", key_of(task), failure.cause, reason)
    # A fetch that got on for a while before its link broke is given the whole hold again.
    was_long = isinstance(task, Collect) and turn.now - transfer.started_at > _LONGEST_FILE_PAUSE
    if failure.cause != transfer.cause or (was_long and failure.progressed):
        transfer.failures, transfer.failing_since = 0, turn.now
    longest = _LONGEST_FILE_PAUSE if failure.cause == "file" else _LONGEST_PAUSE
    transfer.retry_at = turn.now + min(_FIRST_PAUSE * 2 ** min(transfer.failures, 10), longest)
    transfer.failures += 1
    transfer.cause, transfer.reason = failure.cause, reason
    if isinstance(task, KeepDisk) and is_news:
        fate = "would not outlive it" if task.keep else "may outlive it; check `clustersession gc`"
        turn.note("disk", f"{task.node}'s disk {fate}: {reason}.", task.node)
    elif failure.cause == "gone" and files.left_behind:
        del turn.state.files.nodes[task.node]
    elif failure.cause == "file" and isinstance(task, Deliver):
        files_uploads.failed(turn.state, task.upload)
    elif failure.cause == "file" and isinstance(task, JobTask):
        copy = files.copy_for(task.job, task.folder)
        if copy:
            _file_failed(turn, task, copy, reason, is_news)


def _file_failed(turn: Turn, task: JobTask, copy: JobCopy, reason: str, is_news: bool) -> None:
    """Nothing waits for a file that cannot be read or written, though a fetch is tried again."""
    files, kind = turn.state.files.nodes[task.node], "checkpoint_at_risk"
    match task:
        case Stage(version=version):
            copy.staged, copy.refusal = version, reason
            return
        case Collect():
            copy.collected = max(copy.collected, task.version)
            is_news |= task.final and copy.problem is None and not task.leaving
            copy.problem = reason if task.final else None
            whose = "The cells'" if task.job == NO_JOB else f"Job {task.job}'s"
            where = f"They are in {files.paths.get(task.folder, task.folder)} there."
            message = f"{whose} files could not be fetched from {task.node}: {reason}. {where}"
            kind = "output_stranded"
        case BackUpCheckpoint():
            message = f"A checkpoint on {task.node} could not be copied to safety: {reason}."
        case RestoreCheckpoint():  # its rank 0 waits, since it would start from an older one
            message = f"The checkpoint could not be copied to {task.node}: {reason}."
    if is_news:
        turn.note(kind, message, task.node, task.job or None)
        if (job := turn.state.job(task.job)) and not job.done:
            job.warning = message
