"""Answers clients on the session's Unix socket."""

import asyncio
import contextlib
from dataclasses import replace

from clustersession.controller.controller import Controller
from clustersession.history import reader
from clustersession.history.writer import StorageError
from clustersession.model.errors import BadInput, ClusterError
from clustersession.wire import frames
from clustersession.wire.requests import (
    Accepted,
    LogPage,
    ReadLogs,
    Refused,
    Reply,
    Request,
    Submit,
    Watch,
)


async def serve(
    controller: Controller, source: asyncio.StreamReader, sink: asyncio.StreamWriter
) -> None:
    with contextlib.closing(sink), contextlib.suppress(EOFError, OSError):
        try:
            reply = await _answer(controller, await frames.receive(Request, source))
        except ClusterError as error:
            reply = Refused(str(error), bad_input=isinstance(error, BadInput))
        except StorageError as error:
            reply = Refused(f"Cannot read the session's history: {error}.", bad_input=False)
        if not controller.ended.done():
            sink.write(frames.pack(reply))
            await sink.drain()


async def _answer(controller: Controller, request: Request) -> Reply:
    if isinstance(request, Submit):
        return Accepted(controller.submit(request), controller.snapshot())
    if isinstance(request, Watch):
        if controller.version == request.version:
            changed = controller.until(lambda: _has_news(controller, request))
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(changed, request.seconds)
        return controller.snapshot()
    await controller.caught_up()
    if controller.ended.done():
        raise EOFError
    page = reader.answer(controller.writer.folder, controller.writer.database, request)
    if isinstance(request, ReadLogs) and isinstance(page, LogPage):
        return replace(page, unfinished=controller.recorder.unfinished_lines(request))
    return page


def _has_news(controller: Controller, watch: Watch) -> bool:
    if controller.version != watch.version:
        return True
    step = None if watch.step is None else controller.current_step()
    return step is not None and watch.step is not None and step >= watch.step
