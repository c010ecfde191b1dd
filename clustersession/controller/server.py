"""Answers clients on the session's Unix socket."""

import asyncio
import contextlib
import logging
from dataclasses import replace

from clustersession.controller import node_access, transfers
from clustersession.controller.controller import Controller
from clustersession.history import reader
from clustersession.history.writer import StorageError
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError
from clustersession.model.runtime_data import RuntimeData
from clustersession.protocol import frames
from clustersession.protocol.requests import (
    Checkup,
    Discard,
    Doctor,
    Done,
    Download,
    LogPage,
    NodeRequest,
    OpenShell,
    OpenTunnel,
    Query,
    ReadLogs,
    Refused,
    Reply,
    Request,
    Submit,
    Taken,
    TakeStacks,
    Upload,
    Watch,
)
from clustersession.providers import Link
from clustersession.scheduler.events import Noted
from clustersession.transport.serving import Caller, answer_request, splice

_log = logging.getLogger(__name__)


async def serve(
    controller: Controller, source: asyncio.StreamReader, sink: asyncio.StreamWriter
) -> None:
    caller = Caller(source, sink)
    with contextlib.closing(sink), log_and_ignore(EOFError, OSError):
        while await _serve_one(controller, caller):
            pass


async def _serve_one(controller: Controller, caller: Caller) -> bool:
    """Whether the connection can carry another request."""
    try:
        request = await frames.receive(Request, caller.source)
    except ClusterError as error:
        await caller.tell(Refused(str(error), bad_input=False))
        return False
    # A glance at the session, or a command that does not wait, is no time for a prompt.
    glance = isinstance(request, Submit | Query) or (
        isinstance(request, Watch) and replace(request, known=0) == Watch()
    )
    questions = None if glance else controller.questions
    shells: list[Link] = []
    try:
        reply = await answer_request(caller, lambda: _try(controller, request, shells), questions)
        if not controller.ended.done():
            await caller.tell(reply)
            for link in shells:
                await splice(caller, link.reader, link.write)
    finally:
        if isinstance(request, Submit):  # after the reply, since it costs time for every node
            controller.carry_out()
        for link in shells:
            await link.close()
    return not shells and not controller.ended.done()


async def _try(controller: Controller, request: Request, shells: list[Link]) -> Reply:
    """A client takes a dropped connection for our death, and would ask the same again."""
    try:
        return await _answer(controller, request, shells)
    except (ClusterError, EOFError):
        raise
    except Exception as error:
        _log.exception("A request crashed.")
        raise ClusterError(f"The controller failed at this request: {error!r:.200}.") from None


async def _answer(controller: Controller, request: Request, shells: list[Link]) -> Reply:
    match request:
        case Submit():
            return controller.accept(request)
        case Watch():
            changed = controller.until(lambda: _has_news(controller, request))
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(changed, request.seconds)
            return controller.snapshot(request.known)
        case RuntimeData():
            return await controller.runtimes[request.runtime].answer(request)
        case Discard(blob):
            controller.writer.blob_path(blob).unlink(missing_ok=True)
            return Done()
    if isinstance(request, NodeRequest):
        return await _on_nodes(controller, request, shells)
    return await _read(controller, request)


async def _on_nodes(controller: Controller, request: NodeRequest, shells: list[Link]) -> Reply:
    state, folders = controller.state, controller.folders
    match request:
        case Upload():
            await transfers.upload(controller, request)
        case Download():
            return Done(await transfers.download(controller, request))
        case Doctor():
            reports = await node_access.examine(state, folders)
            for report in reports if request.record else ():
                for problem in report.problems:
                    controller.post(Noted("doctor", problem, report.node))
            return Checkup(reports)
        case TakeStacks(job):
            ranks = [rank for rank in controller.snapshot().ranks if rank.job == job]
            return Taken(await controller.monitor.stacks_of(job, ranks))
        case OpenShell():
            shells.append(await node_access.open_shell(state, folders, controller.dialer, request))
        case OpenTunnel():
            shells.append(await node_access.open_tunnel(state, controller.dialer, request))
    return Done()


async def _read(controller: Controller, query: Query) -> Reply:
    await controller.caught_up()
    if controller.ended.done():
        raise EOFError
    try:
        page = reader.answer(controller.writer.folder, controller.writer.database, query)
    except StorageError as error:
        raise ClusterError(f"Cannot read the session's history: {error}.") from None
    if isinstance(query, ReadLogs) and isinstance(page, LogPage):
        return replace(page, unfinished=controller.recorder.unfinished_lines(query))
    return page


def _has_news(controller: Controller, watch: Watch) -> bool:
    if controller.version != watch.version:
        return True
    latest = controller.progress(watch.job)
    return latest is not None and watch.step is not None and latest.step >= watch.step
