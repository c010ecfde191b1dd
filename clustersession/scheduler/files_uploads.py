"""Uploads, which every node is owed, those that come later included."""

from collections.abc import Iterator
from dataclasses import replace

from clustersession.scheduler.files_state import Deliver, UploadAsked, UploadRecord, UploadSpec
from clustersession.scheduler.state import State
from clustersession.scheduler.turn import Turn


def add(turn: Turn, asked: UploadAsked) -> None:
    files = turn.state.files
    files.uploads_made += 1
    spec = UploadSpec(
        files.uploads_made, asked.source, asked.target, asked.folder, asked.node, turn.now
    )
    for older in files.uploads:
        if _overwrites(spec, older.spec) and any(
            failure(turn.state, n, older) for n in files.nodes
        ):
            withdraw(turn.state, older.spec.id)
    files.uploads.append(UploadRecord(spec, _ready(turn.state)))


def withdraw(state: State, upload: int) -> None:
    state.files.uploads = [each for each in state.files.uploads if each.spec.id != upload]


def owed_to(state: State, node: str) -> list[UploadRecord]:
    files = state.files.nodes.get(node)
    return [
        each
        for each in state.files.uploads
        if each.spec.node in (None, node) and not (files and each.spec.id in files.uploads)
    ]


def failure(state: State, node: str, upload: UploadRecord) -> str | None:
    """Why the node cannot have it, if that is not just a link that has dropped."""
    transfer = state.files.transfer(Deliver, node)
    if transfer is None or transfer.cause != "file" or transfer.retry_at is None:
        return None
    is_same = isinstance(transfer.task, Deliver) and transfer.task.upload == upload.spec
    return transfer.reason if is_same else None


def refusal(state: State, node: str) -> str | None:
    """Why the node cannot have all that it is owed."""
    reasons = (failure(state, node, upload) for upload in owed_to(state, node))
    return next(filter(None, reasons), None)


def tasks(state: State) -> Iterator[Deliver]:
    """An upload goes to one node first, so that the others find it there if they share its disk."""
    state.files.uploads = [each for each in state.files.uploads if _is_needed(state, each)]
    begun: set[int] = set()
    for name in _ready(state) if state.files.uploads else ():
        if owed := owed_to(state, name):
            upload = _next_of(state, name, owed)
            if upload.fingerprint or upload.spec.id not in begun:
                begun.add(upload.spec.id)
                yield Deliver(name, upload.spec, upload.again and name in upload.first_nodes)


def delivered(turn: Turn, task: Deliver, fingerprint: str) -> None:
    state, files = turn.state, turn.state.files
    upload = next((each for each in files.uploads if each.spec.id == task.upload.id), None)
    if upload is None:
        return
    if upload.fingerprint not in ("", fingerprint) and task.node not in upload.first_nodes:
        # The source has changed since the other nodes got it, and all ranks must see the same.
        files.uploads_made += 1
        upload.spec = replace(upload.spec, id=files.uploads_made)
        upload.first_nodes, upload.again = _ready(state), True
        message = f"{upload.spec.source} has changed since its upload, so every node gets it again."
        turn.note("upload", message)
    upload.fingerprint = fingerprint
    for older in files.uploads[: files.uploads.index(upload)]:
        if older.spec.source == upload.spec.source and _overwrites(upload.spec, older.spec):
            withdraw(state, older.spec.id)
    live = {each.spec.id for each in files.uploads}
    node = files.nodes[task.node]
    node.uploads = [*(number for number in node.uploads if number in live), upload.spec.id]


def _is_needed(state: State, upload: UploadRecord) -> bool:
    """Local nodes share one disk, so the first of them stands for all."""
    if not state.spec.remote and upload.fingerprint:
        return False
    if upload.spec.node is None:
        return True
    node = state.nodes.get(upload.spec.node)
    return node is not None and node.phase != "releasing" and not upload.fingerprint


def failed(state: State, upload: UploadSpec) -> None:
    """A failed upload is given up if a later one has the same target."""
    if any(
        each.spec.id > upload.id and _overwrites(each.spec, upload) for each in state.files.uploads
    ):
        withdraw(state, upload.id)


def _next_of(state: State, node: str, owed: list[UploadRecord]) -> UploadRecord:
    """Uploads go in order, but one that is failing does not hold up one that a user awaits."""
    awaited = (each for each in owed if node in each.first_nodes)
    return next(awaited, owed[0]) if failure(state, node, owed[0]) else owed[0]


def _overwrites(newer: UploadSpec, older: UploadSpec) -> bool:
    return newer.node is None and (newer.folder, newer.target) == (older.folder, older.target)


def _ready(state: State) -> list[str]:
    return [node.name for node in state.nodes.values() if node.phase == "ready" and not node.silent]
