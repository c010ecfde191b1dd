"""The Jupyter server extension: a WebSocket, over which a page sees and steers sessions."""

import json
from pathlib import Path
from typing import Any

from jupyter_core.utils import ensure_async
from jupyter_server.auth.decorator import ws_authenticated
from jupyter_server.base.handlers import JupyterHandler
from jupyter_server.base.websocket import WebSocketMixin
from jupyter_server.serverapp import ServerApp
from jupyter_server.utils import url_path_join
from tornado import web
from tornado.ioloop import IOLoop
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from clustersession.frontends.jupyter.views.job_actions import traces
from clustersession.frontends.jupyter.views.page import PageConnection
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ProtocolError

_BACKLOG_BYTES = 16 << 20  # A page this far behind is dropped, and reconnects when it wakes.
_BAD_MESSAGE = 1003
_PIECE_BYTES = 1 << 20
_RESOURCE = "clustersession"


async def _check_rights(handler: JupyterHandler) -> None:
    """Starting a session runs commands of the person's choice."""
    allowed = handler.authorizer.is_authorized(handler, handler.current_user, "execute", _RESOURCE)
    if not await ensure_async(allowed):
        raise web.HTTPError(403)


class TraceDownload(JupyterHandler):
    """Only traces that were recorded from a page, which names them by a random key."""

    auth_resource = _RESOURCE

    @web.authenticated
    async def get(self, key: str) -> None:
        await _check_rights(self)
        if (path := traces.get(key)) is None or not path.exists():
            raise web.HTTPError(404)
        self.set_header("Content-Type", "application/json")
        self.set_attachment_header(path.name)
        with path.open("rb") as file:
            while piece := file.read(_PIECE_BYTES):
                self.write(piece)
                await self.flush()


class PageSocket(WebSocketMixin, WebSocketHandler, JupyterHandler):
    auth_resource = _RESOURCE
    _page: PageConnection | None = None
    _backlog = 0

    @ws_authenticated
    async def get(self, *args: Any, **keywords: Any) -> None:
        await _check_rights(self)
        await super().get(*args, **keywords)

    def open(self, *args: Any, **keywords: Any) -> None:
        super().open(*args, **keywords)
        loop, root = IOLoop.current(), Path(self.settings["server_root_dir"]).expanduser()
        self.set_nodelay(True)
        self._page = PageConnection(lambda text: loop.add_callback(self._deliver, text), root)

    def on_message(self, message: str | bytes) -> None:
        assert self._page is not None
        try:
            self._page.receive(json.loads(message))
        except (ValueError, ProtocolError):
            self.close(_BAD_MESSAGE, "Reload the page: it is from another version.")

    def on_close(self) -> None:
        if self._page:
            self._page.close()

    async def _deliver(self, text: str) -> None:
        self._backlog += len(text)
        if self._backlog > _BACKLOG_BYTES:
            self.close()
        with log_and_ignore(WebSocketClosedError):
            await self.write_message(text)
        self._backlog -= len(text)


def _load_jupyter_server_extension(server: ServerApp) -> None:
    route = url_path_join(server.base_url, "clustersession", "socket")
    trace = url_path_join(server.base_url, "clustersession", "trace", r"(\w+)")
    server.web_app.add_handlers(".*$", [(route, PageSocket), (trace, TraceDownload)])
    server.web_app.settings.setdefault("page_config_data", {})["clustersessionSocket"] = route
