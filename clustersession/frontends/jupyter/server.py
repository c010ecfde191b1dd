"""The Jupyter server extension: one WebSocket, over which a page sees and steers sessions."""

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

from clustersession.frontends.jupyter.views.page import PageConnection
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ProtocolError

_BACKLOG_BYTES = 16 << 20  # A page this far behind is dropped, and reconnects when it wakes.
_BAD_MESSAGE = 1003


class PageSocket(WebSocketMixin, WebSocketHandler, JupyterHandler):
    auth_resource = "clustersession"
    _page: PageConnection | None = None
    _backlog = 0

    @ws_authenticated
    async def get(self, *args: Any, **keywords: Any) -> None:
        # Starting a session runs commands of the person's choice.
        allowed = self.authorizer.is_authorized(
            self, self.current_user, "execute", self.auth_resource
        )
        if not await ensure_async(allowed):
            raise web.HTTPError(403)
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
    server.web_app.add_handlers(".*$", [(route, PageSocket)])
    server.web_app.settings.setdefault("page_config_data", {})["clustersessionSocket"] = route
